"""Each module's time over the windows of a run, from the saved profiles alone."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf

from lt_modprof.analysis.profile_reader import load_window
from lt_modprof.profiles.folding import fold, top
from lt_modprof.profiles.schema import Device, ProfileData
from lt_modprof.reporters.html.step import DEVICE_NAMES
from lt_modprof.reporters.html.view import Trend, short
from lt_modprof.storage.layout import Window
from lt_modprof.trace.document import logged_step

# A run may hold thousands of windows. Whichever limit is reached first decides how many are read.
MAX_WINDOWS = 48
_MAX_FILES = 256
_MAX_VALUES = 120_000
_MIN_WINDOWS = 3
_FEATURED = 7

_NAME = re.compile(r"(?:epoch(?P<epoch>\d+)-)?step(?P<step>\d+)(?:-v\d+)?")
_READ_AGAIN_S = 60
_logged_steps: dict[str, tuple[int | None, float]] = {}


@dataclass(frozen=True)
class Point:
    """The little that a trend keeps of one window."""

    device: Device
    wall_ms: float
    unprofiled_ms: float | None
    modules: dict[str, tuple[float, float]]  # self time and time with children, folded rows too


def point_of(profile: ProfileData) -> Point:
    rows = (*profile.modules, *fold(profile.modules))
    modules = {row.name: (short(row.times.self_ms), short(row.times.total_ms)) for row in rows}
    return Point(
        profile.device,
        short(profile.totals.wall_ms),
        short(profile.clock.wall_ms) if profile.clock else None,
        modules,
    )


def read_point(window: Window) -> Point:
    return point_of(load_window(window))


def window_label(window: Window) -> str:
    match = _NAME.fullmatch(window.name)
    if not match:
        first, *others = window.recordings
        return f"all {len(others) + 1} traces, as ranks" if others else window.file_name(first.path)
    epoch = f"epoch {int(match['epoch'])}, " if match["epoch"] else ""
    saved = next((each.profile for each in window.recordings if each.profile), None)
    logged = _logged_step(saved) if saved else None
    return f"{epoch}step {window.step}" if logged is None else f"{epoch}step {logged} (batch {window.step})"


def _logged_step(path: str) -> int | None:
    """Remembered, since a log folder is listed every few seconds. A profile has none until it is logged."""
    known, read_at = _logged_steps.get(path, (None, -inf))
    if known is None and time.monotonic() - read_at > _READ_AGAIN_S:
        known = logged_step(path)
        _logged_steps[path] = known, time.monotonic()
    return known


def trend(
    profile: ProfileData,
    current: Window,
    windows: Sequence[Window],
    read: Callable[[Window], Point] = read_point,
) -> tuple[Trend | None, list[str]]:
    """The trend of the run that `current` is in, and notes on what it leaves out."""
    run = [
        window if window.name == current.name else _saved_only(window)
        for window in windows
        if window.run == current.run and window.name
    ]
    run = [window for window in run if window.recordings]
    limits = (MAX_WINDOWS, _MAX_FILES // len(current.recordings), _MAX_VALUES // (len(profile.modules) or 1))
    chosen = _spread(run, max(min(limits), _MIN_WINDOWS), current)
    points: dict[str, Point] = {}
    damaged, other_device = [], []
    for window in chosen:
        try:
            point = point_of(profile) if window.name == current.name else read(window)
        except (ValueError, LookupError, OSError):
            damaged.append(window_label(window))
            continue
        if point.device == profile.device:
            points[window_label(window)] = point
        else:
            other_device.append(window_label(window))

    notes = [
        f"The trend leaves out {len(labels)} {'window' if len(labels) == 1 else 'windows'} {why}: "
        + "; ".join(labels[:3])
        + ("; ..." if labels[3:] else ".")
        for labels, why in ((damaged, "that could not be read"), (other_device, "timed on another device"))
        if labels
    ]
    if len(chosen) < len(run):
        notes.append(f"The trend shows {len(chosen)} of the run's {len(run):,} windows, evenly spread.")
    return (_assemble(profile, points, window_label(current)) if len(points) > 1 else None), notes


def _saved_only(window: Window) -> Window:
    """Analysing a trace takes seconds; reading its saved profile, milliseconds."""
    return replace(
        window, recordings=tuple(replace(each, trace=None) for each in window.recordings if each.profile)
    )


def _spread(run: list[Window], limit: int, current: Window) -> list[Window]:
    if len(run) <= limit:
        return run
    kept = {round(index * (len(run) - 1) / (limit - 1)) for index in range(limit)}
    return [window for index, window in enumerate(run) if index in kept or window.name == current.name]


def _assemble(profile: ProfileData, points: dict[str, Point], current: str) -> Trend:
    modules = []
    for name in dict.fromkeys(name for row in profile.modules for name in (row.name, row.group)):
        pairs = [point.modules.get(name) for point in points.values()]
        own, total = ([pair[column] if pair else None for pair in pairs] for column in (0, 1))
        modules.append((name, own, None if total == own else total))
    labels = list(points)
    return Trend(
        device=DEVICE_NAMES[profile.device],
        windows=labels,
        current=labels.index(current) if current in points else None,
        wall_ms=[point.wall_ms for point in points.values()],
        unprofiled_ms=[point.unprofiled_ms for point in points.values()],
        modules=modules,
        featured=[row.name for row in top(profile.modules, _FEATURED)],
    )
