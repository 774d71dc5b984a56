"""The little that a history keeps of a run: the windows that stand for it, as arrays."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from math import log, nan
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lt_modprof.analysis.step.coverage import misses_repeat
from lt_modprof.analysis.step.step_quantities import phase_quantities
from lt_modprof.errors import InputError
from lt_modprof.profiles.merging import without_details
from lt_modprof.profiles.origin import Origin
from lt_modprof.profiles.periodic_work import extra_work
from lt_modprof.profiles.schema import Device, ProfileData, StepRow
from lt_modprof.regression.ancova import Array
from lt_modprof.regression.changes import CLOCKED, StepQuantity
from lt_modprof.regression.comparison import MIN_CLOCK_STEPS
from lt_modprof.regression.history.stored_runs import ReadWindow, StoredRun, origin_of
from lt_modprof.regression.setting import setting_of

RECORDED: tuple[StepQuantity, ...] = ("wall", "data_wait", "cuda", "optimizer", "communication", "other")
HOST_TIMES: tuple[StepQuantity, ...] = ("wall", "data_wait", "communication")  # the host has a part in them
_IDENTITY = attrgetter("name", "type", "group", "parameters")
_BY_STEP = attrgetter("forward_by_step_ms", "backward_by_step_ms")


class Measuring(NamedTuple):
    """Times that were measured in different ways cannot be compared."""

    device: Device
    gpu: str | None
    eager: bool
    cold: bool
    extras: tuple[str, ...]  # on a GPU they leave the kernels as they are, and so do not count


@dataclass(frozen=True)
class WindowSample:
    """NaN is unknown. The last axis of each array has the steps."""

    outline: ProfileData  # some window with the same modules
    self_ms: Array  # by module and phase
    step_ms: Array  # for each of RECORDED
    weights: Array
    sizes: Array  # the logarithms of a batch's elements, and of its length
    has_periodic_work: Array
    is_special: Array  # it has that, or the optimizer's step under accumulation
    misses_repeat: bool
    clock_ms: list[float]  # for each of CLOCKED
    clock_size: float
    wait_ms: float  # for a core, if that disturbed the window
    wall_ms: float
    load_whole: Callable[[], ProfileData]


@dataclass(frozen=True)
class RunSample:
    path: str
    time_ns: int
    origin: Origin
    setting: dict[str, str]
    measuring: Measuring
    windows: list[WindowSample]


class RunSampler:
    def __init__(self) -> None:
        self._outlines: dict[object, ProfileData] = {}

    def sample(self, run: StoredRun) -> RunSample:
        """Raises InputError if none of its windows has times to go by."""
        windows = _typical_windows(run.windows)
        newest = windows[-1].profile
        # The newest first, since git may have answered late.
        origins = (origin_of(window.profile) for window in reversed(run.windows))
        origin = next(filter(None, origins), newest.origin or Origin())
        setting = setting_of(newest)
        if newest.run.batch_shape and not newest.step_rows[0].batch:
            setting["batch shape"] = newest.run.batch_shape
        return RunSample(
            path=run.path,
            time_ns=_start_ns(origin) or run.windows[0].stamp,
            origin=origin,
            setting=setting,
            measuring=_measuring(newest),
            windows=[self._window_sample(window) for window in windows],
        )

    def _window_sample(self, window: ReadWindow) -> WindowSample:
        profile, rows = window.profile, window.profile.step_rows
        tree = tuple(map(_IDENTITY, profile.modules))
        outline = self._outlines.get(tree) or self._outlines.setdefault(tree, without_details(profile))
        times = chain.from_iterable(chain.from_iterable(map(_BY_STEP, profile.modules)))
        self_ms = np.fromiter(times, float).reshape(len(profile.modules), 2, profile.steps)
        if profile.totals.doubt:
            self_ms[[row.is_in_doubt for row in profile.modules]] = nan
        step_ms = np.array([_step_times(row, profile) for row in rows], float).T
        if profile.device == "cuda" and profile.run.extras:
            step_ms[list(map(RECORDED.index, HOST_TIMES))] = nan
        periodic = np.array(extra_work(profile))
        optimizes = np.array([row.phases.optimizer_ms > 0 for row in rows])
        clock = profile.clock if profile.clock and profile.clock.steps >= MIN_CLOCK_STEPS else None
        clocked = [getattr(clock, f"{name}_ms", None) for name in CLOCKED]
        return WindowSample(
            outline=outline,
            self_ms=self_ms,
            step_ms=step_ms,
            weights=np.maximum([row.weight for row in rows], 1e-9),
            sizes=np.array([_log_sizes(row) for row in rows]).T,
            has_periodic_work=periodic,
            is_special=periodic | (optimizes & ~optimizes.all()),
            misses_repeat=misses_repeat(profile),
            clock_ms=[nan if ms is None else ms for ms in clocked],
            clock_size=log(clock.batch_elements) if clock and clock.batch_elements else nan,
            wait_ms=profile.disturbance_ms,
            wall_ms=profile.totals.wall_ms,
            load_whole=window.load_whole,
        )


def _typical_windows(windows: Sequence[ReadWindow]) -> list[ReadWindow]:
    usable = [window for window in windows if not _why_unusable(window.profile)]
    if not usable:
        raise InputError(_why_unusable(windows[-1].profile))
    # A window that was asked for shows a chosen moment, and may have options of its own.
    preferences: list[Callable[[ProfileData], bool]] = [
        lambda profile: profile.run.reason in (None, "schedule"),
        lambda profile: not profile.run.cold,
        lambda profile: not profile.missing_ranks,
        lambda profile: not profile.was_disturbed,
        lambda profile: not misses_repeat(profile),
    ]
    for is_better in preferences:
        usable = [window for window in usable if is_better(window.profile)] or usable
    ((usual, _),) = Counter(_measuring(window.profile) for window in usable).most_common(1)
    return [window for window in usable if _measuring(window.profile) == usual]


def _why_unusable(profile: ProfileData) -> str:
    if profile.lacks_kernels:
        return "its windows lost some of the GPU's records"
    if profile.has_host_times_only:
        return "the work ran on a GPU, but only the host's times were recorded"
    if profile.run.steps_from == "unknown":
        return "its trace marks no steps"
    if not profile.phases.total_ms > 0:
        return "its steps took no time"
    return ""


def _measuring(profile: ProfileData) -> Measuring:
    run = profile.run
    if profile.device == "cuda":
        return Measuring("cuda", run.gpu, run.eager, run.cold, ())
    return Measuring("cpu", None, run.eager, run.cold, run.extras)


def _start_ns(origin: Origin) -> int | None:
    with suppress(ValueError, OverflowError):
        return round(datetime.fromisoformat(origin.started or "").timestamp() * 1e9)
    return None


def _step_times(row: StepRow, profile: ProfileData) -> list[float | None]:
    known: dict[str, float | None] = {"wall": row.wall_ms, "data_wait": row.data_wait_ms}
    known |= phase_quantities(row.phases, row.preparation, profile.device == "cuda")
    if profile.lacks_optimizer or profile.run.unmarked_optimizer or profile.totals.graph_cuda_ms:
        known["optimizer"] = known["other"] = None
    return [known.get(name) for name in RECORDED]


def _log_sizes(row: StepRow) -> tuple[float, float]:
    batch = row.batch
    if batch is None or min(batch.elements, batch.pairs) <= 0:
        return nan, nan
    return log(batch.elements), log(batch.pairs / batch.elements)
