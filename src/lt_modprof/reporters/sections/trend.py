"""Each module's time over the windows of a run, from the saved profiles alone."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf

from msgspec import Struct

from lt_modprof.analysis.profile_reader import load_window
from lt_modprof.profiles.folding import fold, top
from lt_modprof.profiles.schema import Device, ProfileData
from lt_modprof.reporters.sections.values import DEVICE_NAMES, short
from lt_modprof.storage.layout import StoredWindow
from lt_modprof.trace.document import logged_step

# A run may hold thousands of windows. Whichever limit is reached first decides how many are read.
MAX_WINDOWS = 48
_MAX_FILES = 256
_MAX_VALUES = 120_000
_MIN_WINDOWS = 3
_FEATURED = 7

_READ_AGAIN_S = 60
_logged_steps: dict[str, tuple[int | None, float]] = {}


class Trend(Struct, frozen=True, kw_only=True):
    device: str
    windows: list[str]
    unit: str  # "epoch" or "step"
    ticks: list[int]  # each window's, in that unit
    resumed_at: list[int]  # the first windows after a resume
    current: int | None
    wall_ms: list[float | None]
    unprofiled_ms: list[float | None]
    # Name, self times, and times with children where those differ.
    modules: list[tuple[str, list[float | None], list[float | None] | None]]
    featured: list[str]
    notes: list[str]  # on what it leaves out


@dataclass(frozen=True)
class TrendPoint:
    """The little that a trend keeps of one window."""

    device: Device
    wall_ms: float
    unprofiled_ms: float | None
    modules: dict[str, tuple[float, float]]  # self time and time with children, folded rows too


def point_of(profile: ProfileData) -> TrendPoint:
    rows = (*profile.modules, *fold(profile.modules))
    modules = {row.name: (short(row.times.self_ms), short(row.times.total_ms)) for row in rows}
    return TrendPoint(
        profile.device,
        short(profile.totals.wall_ms),
        short(profile.clock.wall_ms) if profile.clock else None,
        modules,
    )


def read_point(window: StoredWindow) -> TrendPoint:
    return point_of(load_window(window))


def window_label(window: StoredWindow) -> str:
    if window.step is None:
        first, *others = window.recordings
        return f"all {len(others) + 1} traces, as ranks" if others else window.file_name(first.path)
    saved = next((each.profile for each in window.recordings if each.profile), None)
    logged = _logged_step(saved) if saved else None
    facts = [] if window.epoch is None else [f"epoch {window.epoch}"]
    facts.append(f"step {window.step}" if logged is None else f"step {logged} (batch {window.step})")
    if window.resumes:
        facts.append("resumed" if window.resumes == 1 else f"resumed {window.resumes} times")
    if window.is_capture:
        facts.append("on demand")
    return ", ".join(facts)


def _logged_step(path: str) -> int | None:
    """Remembered, since a log folder is listed every few seconds. A profile has none until it is logged."""
    known, read_at = _logged_steps.get(path, (None, -inf))
    if known is None and time.monotonic() - read_at > _READ_AGAIN_S:
        known = logged_step(path)
        _logged_steps[path] = known, time.monotonic()
    return known


def trend(
    profile: ProfileData,
    current: StoredWindow,
    windows: Sequence[StoredWindow],
    read: Callable[[StoredWindow], TrendPoint] = read_point,
) -> tuple[Trend | None, list[str]]:
    """The trend of the run that `current` is in. Where there is none, notes may say why."""
    run = [
        window if _is_same(window, current) else _saved_only(window)
        for window in windows
        if window.run == current.run and window.name
    ]
    captures = [window_label(window) for window in run if window.recordings and window.is_capture]
    run = [window for window in run if window.recordings and not window.is_capture]
    limits = (MAX_WINDOWS, _MAX_FILES // len(current.recordings), _MAX_VALUES // (len(profile.modules) or 1))
    chosen = _spread(run, max(min(limits), _MIN_WINDOWS), current)
    points: dict[StoredWindow, TrendPoint] = {}
    damaged, other_device = [], []
    for window in chosen:
        try:
            point = point_of(profile) if _is_same(window, current) else read(window)
        except (ValueError, LookupError, OSError):
            damaged.append(window_label(window))
            continue
        if point.device == profile.device:
            points[window] = point
        else:
            other_device.append(window_label(window))

    notes = _left_out(damaged, "that could not be read") + _left_out(other_device, "timed on another device")
    if len(points) < 2:
        return None, notes
    notes += _left_out(captures, "whose options or ranks may differ")
    if len(chosen) < len(run):
        notes.append(f"The trend shows {len(chosen)} of the run's {len(run):,} windows, evenly spread.")
    return _assemble(profile, points, current, notes), []


def _is_same(window: StoredWindow, other: StoredWindow) -> bool:
    """Their files may have been listed at different times."""
    return (window.run_folder, window.name) == (other.run_folder, other.name)


def _left_out(labels: Sequence[str], why: str) -> list[str]:
    if not labels:
        return []
    windows = "1 window" if len(labels) == 1 else f"{len(labels)} windows"
    end = "; ..." if len(labels) > 3 else "."
    return [f"The trend leaves out {windows} {why}: {'; '.join(labels[:3])}{end}"]


def _saved_only(window: StoredWindow) -> StoredWindow:
    """Analysing a trace takes seconds; reading its saved profile, milliseconds."""
    return replace(
        window, recordings=tuple(replace(each, trace=None) for each in window.recordings if each.profile)
    )


def _spread(run: list[StoredWindow], limit: int, current: StoredWindow) -> list[StoredWindow]:
    if len(run) <= limit:
        return run
    kept = {round(index * (len(run) - 1) / (limit - 1)) for index in range(limit)}
    return [window for index, window in enumerate(run) if index in kept or _is_same(window, current)]


def _assemble(
    profile: ProfileData, points: dict[StoredWindow, TrendPoint], current: StoredWindow, notes: list[str]
) -> Trend:
    modules = []
    for name in dict.fromkeys(name for row in profile.modules for name in (row.name, row.group)):
        pairs = [point.modules.get(name) for point in points.values()]
        own = [pair[0] if pair else None for pair in pairs]
        total = [pair[1] if pair else None for pair in pairs]
        modules.append((name, own, None if total == own else total))
    windows = list(points)
    by_epoch = len({window.epoch for window in windows}) > 1
    ticks = [window.epoch if by_epoch else window.step for window in windows]
    return Trend(
        device=DEVICE_NAMES[profile.device],
        windows=list(map(window_label, windows)),
        unit="epoch" if by_epoch else "step",
        ticks=[tick or 0 for tick in ticks],
        resumed_at=[at for at in range(1, len(windows)) if windows[at].resumes > windows[at - 1].resumes],
        current=next((at for at, window in enumerate(windows) if _is_same(window, current)), None),
        notes=notes,
        wall_ms=[point.wall_ms for point in points.values()],
        unprofiled_ms=[point.unprofiled_ms for point in points.values()],
        modules=modules,
        featured=[row.name for row in top(profile.modules, _FEATURED)],
    )
