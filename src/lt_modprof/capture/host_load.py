"""Measures what the machine does to steps that run on the CPU, to tell a busy machine from slower code.

Other work harms a step in three ways. It takes the core away, which Linux counts as run-queue wait. It
slows the core down (a busy sibling thread, a lower clock), which only a fixed computation shows. Or it takes
the shared cache and the memory's bandwidth, which shows in reading data that has lain unused for a step.
"""

import os
import threading
import time
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import torch

from lt_modprof.profiles.schema import HostLoad

Stretch = tuple[int, int, int]  # start and end since the Unix epoch, and the wait between them, in ns

_BUSY_SHARE = 0.05  # of the time spent queueing, from which on it is worth knowing where
_SAMPLE_EVERY_S = 0.002
_WAIT_PER_SAMPLER_NS = 1.5  # on a core that they share, the sampler costs its own time and the switches
_CALM_NS = 50_000_000  # after which it stops: a short step can fall between two waits
_LEAST_WAIT_NS = 20_000
_PROBE_LENGTH = 4000  # about 70 us
_MEMORY_PROBE_BYTES = 1 << 20  # about 60 us


def _queued_ns(thread: int | str) -> int | None:
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
            running, queued = map(int, file.read(100).split()[:2])
    except (OSError, ValueError):
        return None
    return queued if running else None  # some kernels and sandboxes give zeros


def _probe_ms() -> float:
    def once() -> int:
        began = time.perf_counter_ns()  # CPU time is too coarse on Windows; the median drops a wait
        sum(range(_PROBE_LENGTH))
        return time.perf_counter_ns() - began

    return median(once() for _ in range(3)) / 1e6


def _memory_probe_ms(unused: bytes) -> float:
    began = time.perf_counter_ns()
    unused.find(0)
    return (time.perf_counter_ns() - began) / 1e6


class _Reading(NamedTuple):
    wall_ns: int
    cpu_ns: int
    queued_ns: int | None
    others_queued_ns: dict[str, int]
    probe_ms: float


class HostWatch:
    """Made on the training thread when a window's warm-up begins."""

    def __init__(self) -> None:
        self._thread = threading.get_native_id()
        self._sampler: _WaitSampler | None = None
        self._waits: list[Stretch] = []
        self._sampler_cpu_ns = self._calm_ns = 0
        self._unused = b"\x01" * _MEMORY_PROBE_BYTES  # zeros might all be one page
        self._began = self._read()

    def begin_step(self) -> None:
        now = self._read()
        if not self._was_busy(now):
            self.close()
        elif self._sampler is None:
            with suppress(OSError, RuntimeError):  # no more threads or files: the waits stay unplaced
                self._sampler, self._sampler_cpu_ns = _WaitSampler(self._thread, self._waits), 0
        self._began = self._read()

    def end_step(self) -> tuple[HostLoad, tuple[int, int]]:
        """The step's load, and its start and end for `waits`."""
        began, now = self._began, self._read()
        others = [ns - began.others_queued_ns.get(name, ns) for name, ns in now.others_queued_ns.items()]
        known = now.queued_ns is not None and began.queued_ns is not None
        load = HostLoad(
            cpu_ms=(now.cpu_ns - began.cpu_ns) / 1e6,
            queued_ms=((now.queued_ns or 0) - (began.queued_ns or 0)) / 1e6 if known else None,
            others_queued_ms=sum(others) / 1e6 if others else None,
            probe_ms=(began.probe_ms + now.probe_ms) / 2,
            memory_probe_ms=_memory_probe_ms(self._unused),
        )
        return load, (began.wall_ns, now.wall_ns)

    def waits(self, start_ns: int, end_ns: int) -> tuple[Stretch, ...]:
        return tuple(each for each in self._waits if each[1] > start_ns and each[0] < end_ns)

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()
            self._sampler = None

    def _was_busy(self, now: _Reading) -> bool:
        """Since the last step began. Waits for the sampler itself are no reason to keep it."""
        queued: float = (now.queued_ns or 0) - (self._began.queued_ns or 0)
        if self._sampler is not None:
            earlier, self._sampler_cpu_ns = self._sampler_cpu_ns, self._sampler.cpu_ns
            queued -= _WAIT_PER_SAMPLER_NS * (self._sampler_cpu_ns - earlier)
        span = now.wall_ns - self._began.wall_ns
        is_busy = queued > _BUSY_SHARE * span
        self._calm_ns = 0 if is_busy else self._calm_ns + span
        return is_busy or (self._sampler is not None and self._calm_ns < _CALM_NS)

    def _read(self) -> _Reading:
        others: dict[str, int] = {}
        if torch.get_num_threads() > 1:  # an operator waits for the last of its threads
            ours = {str(self._thread), str(self._sampler and self._sampler.native_id)}
            with suppress(OSError):
                others = {name: _queued_ns(name) or 0 for name in set(os.listdir("/proc/self/task")) - ours}
        return _Reading(time.time_ns(), time.thread_time_ns(), _queued_ns(self._thread), others, _probe_ms())


class _WaitSampler(threading.Thread):
    """Finds out when the thread that starts it queues for a core, so that no module is charged for that."""

    def __init__(self, thread: int, waits: list[Stretch]) -> None:
        super().__init__(name="modprof-waits", daemon=True)
        self.waits, self.cpu_ns = waits, 0
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._path = f"/proc/self/task/{thread}/schedstat"
        self._stopping = False
        self._unexplained: list[Stretch] = []  # off the core: queueing, or asleep
        self.start()

    def stop(self) -> None:
        self._stopping = True
        self.join(0.1)

    def run(self) -> None:
        with suppress(OSError, ValueError), open(self._path, "rb", buffering=0) as file:
            last = None
            for_last_time = False
            while not for_last_time:
                for_last_time = self._stopping
                queued = int(os.pread(file.fileno(), 100, 0).split()[1])
                now = (time.time_ns(), time.clock_gettime_ns(self._cpu_clock), queued)
                if last is not None:
                    self._note(last[0], now[0], now[0] - last[0] - (now[1] - last[1]), now[2] - last[2])
                last, self.cpu_ns = now, time.thread_time_ns()
                time.sleep(_SAMPLE_EVERY_S)

    def _note(self, start: int, end: int, off_core_ns: int, queued_ns: int) -> None:
        """Linux counts a wait when it is over, so it explains the latest time off the core."""
        if off_core_ns >= _LEAST_WAIT_NS:
            self._unexplained.append((start, end, off_core_ns))
        while queued_ns > 0 and self._unexplained:
            start, end, ns = self._unexplained.pop()
            self.waits.append((start, end, min(ns, queued_ns)))
            if ns - queued_ns >= _LEAST_WAIT_NS:
                self._unexplained.append((start, end, ns - queued_ns))
            queued_ns -= ns
        if off_core_ns < _LEAST_WAIT_NS:  # it runs, so what is left was sleep
            self._unexplained.clear()
