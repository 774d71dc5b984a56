"""A recorded step that is far longer than the window's others, and start-up work as its cause."""

from lt_modprof.analysis.step.coverage import extra_work
from lt_modprof.profiles.schema import ProfileData

MIN_RATIO = 3.0
MIN_MS = 50.0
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
    """Its place in the window. A larger batch, periodic work and an update after accumulating are reasons."""
    rows = profile.step_rows
    if len(rows) < 2:
        return None
    place = max(range(len(rows)), key=lambda index: rows[index].wall_ms)
    longest, others = rows[place], rows[:place] + rows[place + 1 :]
    updates_alone = longest.phases.optimizer_ms and not any(row.phases.optimizer_ms for row in others)
    if updates_alone or extra_work(profile)[place]:
        return None
    growth = 1.0
    if longest.batch and all(row.batch for row in others):
        largest = max(row.batch.elements for row in others if row.batch)
        growth = max(longest.batch.elements / (largest or 1), 1) ** 2
    return place if _is_far_above(longest.wall_ms, max(row.wall_ms for row in others) * growth) else None


def _is_far_above(odd_ms: float, usual_ms: float) -> bool:
    return odd_ms > MIN_RATIO * usual_ms and odd_ms - usual_ms > MIN_MS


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
    return comes_back or not _is_far_above(first - only_first, max(later))
