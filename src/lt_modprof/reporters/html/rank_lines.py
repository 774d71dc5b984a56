"""The page's lines for ranks, and each rank's own view."""

from collections.abc import Sequence

from lt_modprof.analysis.findings.straggler import CODE, latest_rank
from lt_modprof.analysis.step.stages import stage_imbalance
from lt_modprof.profiles.schema import Device, ProfileData, RankRow
from lt_modprof.reporters.html.step import step_bar
from lt_modprof.reporters.html.view import Bar, RankLine, short

_MAX_RANK_VIEWS = 8
_MAX_MODULES_IN_VIEWS = 20_000


def slow_rank(profile: ProfileData) -> int | None:
    holds_up = profile.ranks and any(finding.code == CODE for finding in profile.findings)
    if not holds_up:
        return None
    stages = stage_imbalance(profile)
    return (stages.slowest if stages else latest_rank(profile)).rank


def ranks_to_show(profile: ProfileData) -> list[int]:
    """Each makes the page as large again, so with many ranks only the slow one and the lowest."""
    limit = min(max(_MAX_MODULES_IN_VIEWS // (len(profile.modules) or 1), 2), _MAX_RANK_VIEWS)
    slow = slow_rank(profile)
    return sorted(sorted((row.rank for row in profile.ranks), key=lambda rank: (rank != slow, rank))[:limit])


def rank_lines(profile: ProfileData, devices: Sequence[Device]) -> list[RankLine]:
    slow = slow_rank(profile)
    return [
        RankLine(
            rank=row.rank,
            is_slow=row.rank == slow,
            wall_ms=row.totals.wall_ms,
            bars={device: _own_work(row, device) for device in devices},
            exposed_communication_ms=row.totals.exposed_communication_ms,
            data_wait_ms=row.totals.lost_to_fetches_ms,
            slow_module=row.slow_module if row.slow_module_extra_ms > 0 else None,
            slow_module_extra_ms=row.slow_module_extra_ms,
        )
        for row in profile.ranks
    ]


def _own_work(row: RankRow, device: Device) -> Bar:
    """Without communication, in which a quick rank waits for the slow one."""
    parts = [part for part in step_bar(row.totals, device).segments if part.key != "communication"]
    return Bar(short(sum(part.ms or 0 for part in parts)), parts)
