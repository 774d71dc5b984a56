"""A recorded step that is far longer than the window's others, for no known reason."""

from collections.abc import Sequence

from lt_modprof.profiles.periodic_work import extra_work
from lt_modprof.profiles.schema import ProfileData

MIN_RATIO = 3.0
MIN_MS = 50.0


def long_step(profile: ProfileData, lengths_ms: Sequence[float]) -> int | None:
    """Its place in the window. A larger batch, periodic work and an update after accumulating are reasons."""
    rows = profile.step_rows
    if len(rows) < 2:
        return None
    usual_ms, longest_ms = sorted(lengths_ms)[-2:]
    place = lengths_ms.index(longest_ms)
    longest, others = rows[place], rows[:place] + rows[place + 1 :]
    updates_alone = longest.phases.optimizer_ms and not any(row.phases.optimizer_ms for row in others)
    if updates_alone or extra_work(profile)[place]:
        return None
    if longest.batch and all(row.batch for row in others):
        largest = max(row.batch.elements for row in others if row.batch)
        usual_ms *= max(longest.batch.elements / (largest or 1), 1) ** 2
    return place if is_far_above(longest_ms, usual_ms) else None


def is_far_above(long_ms: float, usual_ms: float) -> bool:
    return long_ms > MIN_RATIO * usual_ms and long_ms - usual_ms > MIN_MS
