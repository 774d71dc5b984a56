"""Host times that say little of the code, since they hold waits for a core that were not placed."""

from lt_modprof.profiles.schema import ProfileData, StepRow

BUSY_SHARE = 0.1  # of a step


def was_busy(profile: ProfileData) -> bool:
    return profile.device == "cpu" and unplaced_wait_ms(profile) > BUSY_SHARE * profile.totals.wall_ms


def unplaced_wait_ms(profile: ProfileData) -> float:
    return sum(row.weight * _of_step(row) for row in profile.step_rows)


def _of_step(row: StepRow) -> float:
    if row.host is None:
        return 0.0
    if row.host.queued_ms is None:  # not Linux: queueing cannot be told from sleeping
        return max(row.wall_ms - row.host.cpu_ms - row.phases.data_ms - row.phases.communication_ms, 0)
    placed = row.queued.total_ms if row.queued else 0.0
    return max(row.host.queued_ms - placed, 0) + (row.host.others_queued_ms or 0)
