"""A recorded step that is far longer than the window's others, and start-up work as its cause."""

from lt_modprof.profiles.long_step import is_far_above, long_step
from lt_modprof.profiles.schema import ProfileData

MIN_START_UP_SHARE = 0.1
_COMES_BACK_RATIO = 1.5


def holds_start_up(profile: ProfileData) -> bool:
    return has_long_start_ups(profile) or has_slow_first_step(profile)


def has_long_start_ups(profile: ProfileData) -> bool:
    start_up_ms = sum(each.duration_ms for each in profile.start_ups) / profile.steps
    return bool(profile.start_ups) and start_up_ms >= MIN_START_UP_SHARE * profile.totals.wall_ms


def has_slow_first_step(profile: ProfileData) -> bool:
    return odd_step(profile) == 0 and not _is_periodic_work(profile)


def odd_step(profile: ProfileData) -> int | None:
    """Its place in the window."""
    return long_step(profile, [row.wall_ms for row in profile.step_rows])


def _is_periodic_work(profile: ProfileData) -> bool:
    """Whether the first step's extra time lies in modules of its own, or shows on the clock too."""
    first, *later = (row.wall_ms for row in profile.step_rows)
    only_first = sum(
        row.forward_by_step_ms[0] + row.backward_by_step_ms[0]
        for row in profile.modules
        if not any(row.forward_by_step_ms[1:])
    )
    # Recording makes no step quicker, so a longer mean on the clock shows that such steps come back.
    comes_back = profile.clock is not None and profile.clock.wall_ms > _COMES_BACK_RATIO * max(later)
    return comes_back or not is_far_above(first - only_first, max(later))
