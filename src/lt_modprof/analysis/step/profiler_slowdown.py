"""How much longer the profiler made a step, where nothing else tells its steps from the clock's."""

from collections.abc import Sequence

from lt_modprof.analysis.step.coverage import misses_repeat, untypical_size
from lt_modprof.profiles.schema import ProfileData

_NOISE = 0.05  # of a step
_MAX_OTHER_CAUSES = 0.25  # of the difference, or of a step if that is longer


def slowdown_by_profiler(profile: ProfileData) -> float | None:
    """As a ratio. The profiler lengthens every recorded step alike, and only the host's work in it."""
    clock, totals = profile.clock, profile.totals
    if clock is None or not clock.wall_ms or profile.steps < 2:
        return None
    added_ms = totals.wall_ms - clock.wall_ms
    if added_ms < -_NOISE * clock.wall_ms or misses_repeat(profile) or untypical_size(profile):
        return None
    other_causes = [
        _spread([row.wall_ms for row in profile.step_rows]),  # such as an evaluation in one of them
        _spread(clock.wall_by_block_ms),  # the job's pace changed
    ]
    if totals.gpu_idle is not None:
        other_causes.append(totals.wall_ms - totals.gpu_idle.total_ms - clock.wall_ms)  # it had more to do
    if clock.data_wait_ms is not None and totals.lost_to_fetches_ms is not None:
        other_causes.append(totals.lost_to_fetches_ms - clock.data_wait_ms)
    if max(other_causes) > _MAX_OTHER_CAUSES * max(added_ms, clock.wall_ms):
        return None
    return totals.wall_ms / clock.wall_ms


def _spread(times: Sequence[float]) -> float:
    return max(times, default=0.0) - min(times, default=0.0)
