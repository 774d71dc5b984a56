"""Whether a window's steps stand for those around it, going by the every-step clock."""

from statistics import fmean

from lt_modprof.profiles.periodic_work import extra_work, repeat_of
from lt_modprof.profiles.schema import ProfileData

SIZE_RATIO = 1.25  # between the window's mean batch and the clock's
# Profiled steps are never quicker than others. A CPU's pace is too unsteady to go by.
QUICKER_RATIO, QUICKER_MS = 1.5, 10.0
_SHARE_TOLERANCE = 0.02


def share_with_extra_work(profile: ProfileData) -> float:
    return sum(row.weight for row, extra in zip(profile.step_rows, extra_work(profile), strict=True) if extra)


def misses_repeat(profile: ProfileData) -> bool:
    """Periodic work weighs more or less in the window than it does in training."""
    repeat = repeat_of(profile)
    return repeat is not None and abs(share_with_extra_work(profile) / repeat.share - 1) > _SHARE_TOLERANCE


def untypical_size(profile: ProfileData) -> float | None:
    """The window's mean batch as a multiple of the clock's, if the two are far apart."""
    usual = profile.clock.batch_elements if profile.clock else None
    sizes = [row.batch.elements for row in profile.step_rows if row.batch]
    if not usual or not sizes:
        return None
    ratio = fmean(sizes) / usual
    return None if 1 / SIZE_RATIO <= ratio <= SIZE_RATIO else ratio


def is_too_quick(profile: ProfileData) -> bool:
    """The clock's steps hold work that the window's do not."""
    if profile.clock is None or profile.device != "cuda":
        return False
    clock_ms = profile.clock.wall_ms - (profile.clock.data_wait_ms or 0)
    return clock_ms > max(QUICKER_RATIO * profile.totals.wall_ms, profile.totals.wall_ms + QUICKER_MS)


def is_untypical(profile: ProfileData) -> bool:
    """In a way that periodic work does not explain."""
    return not misses_repeat(profile) and (untypical_size(profile) is not None or is_too_quick(profile))
