"""How many operations a window may record before it would use too much memory.

An operation is a differentiable operator or a module call: both can be counted without a profiler. While
recording, the events that torch stores are counted too, each as the part of an operation that it takes.
"""

import re
from contextlib import suppress
from math import ceil, inf
from pathlib import Path

from lt_modprof.capture.native import recorded_events
from lt_modprof.errors import InputError, warn
from lt_modprof.options import MEMORY_VARIABLE, Options, max_window_mib

# A bound on the peaks of the trainer and the worker together, which benchmarks/window_memory.py measures.
_BYTES_PER_OPERATION = 42_000
_EVENT_BYTES_PER_OPERATION = 15_000  # of those, what the heap grows by until the profiler stops
_BYTES_PER_EVENT, _BYTES_PER_EVENT_ON_GPU = 2_200, 7_000  # there it may bring a launch and a kernel
_FACTORS = {"with_stack": 2.0, "record_shapes": 1.7, "with_flops": 1.7, "profile_memory": 1.5}
_QUICK_OPERATIONS = 8_000  # torch takes about a second to export these
_MAX_RANKS_ON_A_HOST = 8
_OVERRUN = 1.25  # before a step is given up in its middle, and the window with it
_MIB = 1 << 20
_CGROUPS = Path("/sys/fs/cgroup")
_PROC = Path("/proc")


class SizeLimit:
    """Judges each step by the one before. `count` is a running count of operations."""

    def __init__(self) -> None:
        self._operation_bytes: float = _BYTES_PER_OPERATION
        self._event_bytes: float = _EVENT_BYTES_PER_OPERATION
        self._stated = self._at_hand = max_window_mib() * _MIB
        self._count_at_step_start = self._events_at_step_start = self._last_step = self._recorded = 0
        self._events_at_window_start = 0
        self._operations_per_event = 0.0
        self._uncounted = 0  # what only the events of the last recorded step showed
        self._has_warned = False

    @property
    def most_events(self) -> int:
        """Beyond these, `check_running_step` raises."""
        operations = _OVERRUN * min(self._stated, self._at_hand) / self._operation_bytes
        return ceil(operations / self._operations_per_event)

    def refresh(self, options: Options, recording_ranks: int, on_gpu: bool) -> None:
        """A new window begins."""
        extra = sum(factor - 1 for option, factor in _FACTORS.items() if getattr(options, option))
        self._operation_bytes = _BYTES_PER_OPERATION * (1 + extra)
        self._event_bytes = _EVENT_BYTES_PER_OPERATION * (1 + extra)
        sharers = min(recording_ranks, _MAX_RANKS_ON_A_HOST)
        event_bytes = _BYTES_PER_EVENT_ON_GPU if on_gpu else _BYTES_PER_EVENT
        self._operations_per_event = event_bytes / _BYTES_PER_OPERATION
        self._at_hand, self._recorded = available_bytes() / 2 / sharers, 0
        self._events_at_window_start = recorded_events()

    def begin_step(self, count: int) -> None:
        self._count_at_step_start, self._events_at_step_start = count, recorded_events()

    def end_step(self, count: int, is_recorded: bool) -> None:
        counted = max(count - self._count_at_step_start, 0)
        if is_recorded:
            self._uncounted = self._running_step(count) - counted
        self._last_step = counted + self._uncounted
        self._recorded += self._last_step * is_recorded

    def allows(self, steps: int) -> bool:
        """Whether so many more steps fit. Raises if not even the first does."""
        wanted = self._recorded + steps * self._last_step
        if self._fits(wanted):
            return True
        if not self._recorded and not self._fits(self._last_step):
            raise InputError(self._explain(self._last_step, "one step"))
        if not self._has_warned:
            self._has_warned = True
            warn(f"windows are shortened: {self._explain(wanted, 'a whole one')}.")
        return False

    def event_bytes(self, steps: int) -> int:
        """What the trainer will hold after recording so many steps."""
        return int(steps * self._last_step * self._event_bytes)

    def check_running_step(self, count: int) -> None:
        """Raises for a step that turns out far larger than the one before."""
        # Muting goes by all events, also those outside steps. A muted window must not pass for a whole one.
        so_far = max(
            self._recorded + self._running_step(count), self._stored_since(self._events_at_window_start)
        )
        if not self._fits(so_far / _OVERRUN):
            raise InputError(self._explain(so_far, "the part so far"))

    def is_quick_to_export(self, count: int) -> bool:
        """With the step that is running."""
        so_far = self._recorded + self._running_step(count)
        return so_far * self._operation_bytes <= _QUICK_OPERATIONS * _BYTES_PER_OPERATION

    def _running_step(self, count: int) -> int:
        return max(count - self._count_at_step_start, self._stored_since(self._events_at_step_start))

    def _stored_since(self, events: int) -> int:
        """In operations."""
        return ceil((recorded_events() - events) * self._operations_per_event)

    def _fits(self, operations: float) -> bool:
        return operations * self._operation_bytes <= min(self._stated, self._at_hand)

    def _explain(self, operations: int, what: str) -> str:
        limit = (
            f"the limit is {self._stated / _MIB:,.0f} MiB, which {MEMORY_VARIABLE} raises"
            if self._stated <= self._at_hand
            else f"only {self._at_hand / _MIB:,.0f} MiB can be spared"
        )
        mib = operations * self._operation_bytes / _MIB
        return f"recording {what} takes about {mib:,.0f} MiB; {limit}"


def available_bytes() -> float:
    """The least of what the machine, the container and the process's limits leave. Known on Linux only."""
    free = [_number(_PROC / "meminfo", "MemAvailable:", inf) * 1024]
    for limit, used in (("Max address space", "VmSize:"), ("Max data size", "VmData:")):
        free.append(_number(_PROC / "self/limits", limit, inf) - _number(_PROC / "self/status", used) * 1024)
    for group in _control_groups():
        for limit, used, cached in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            in_use = _number(group / used) - _number(group / "memory.stat", cached)
            free.append(_number(group / limit, missing=inf) - in_use)
    return max(min(free), 0)


def _control_groups() -> list[Path]:
    """This process's own and those above it, in either version of the interface."""
    groups: list[Path] = []
    with suppress(OSError):
        for controller, name in re.findall(
            r"^\d+:(|memory):/(.*)", (_PROC / "self/cgroup").read_text(), re.M
        ):
            groups += [_CGROUPS / controller / path for path in (Path(name), *Path(name).parents)]
    return groups


def _number(file: Path, label: str = "", missing: float = 0) -> float:
    with suppress(OSError):
        if match := re.search(rf"^{label}\s*(\d+)\b", file.read_text(), re.M):
            return int(match[1])
    return missing
