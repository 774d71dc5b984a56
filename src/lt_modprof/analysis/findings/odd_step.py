"""A recorded step that is far longer than the window's others, for no known reason."""

from lt_modprof.analysis.step.coverage import extra_work
from lt_modprof.profiles.schema import ProfileData

MIN_RATIO = 3.0
MIN_MS = 50.0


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
    return place if is_far_above(longest.wall_ms, max(row.wall_ms for row in others) * growth) else None


def is_far_above(odd_ms: float, usual_ms: float) -> bool:
    return odd_ms > MIN_RATIO * usual_ms and odd_ms - usual_ms > MIN_MS
