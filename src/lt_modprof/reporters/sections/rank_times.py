"""The ranks side by side."""

from collections.abc import Sequence

from msgspec import Struct

from lt_modprof.profiles.schema import Device, ProfileData, RankRow
from lt_modprof.reporters.sections.blocks import Table, table_of, without_empty_columns
from lt_modprof.reporters.sections.step_bar import Bar, step_bar
from lt_modprof.reporters.sections.values import ms, short
from lt_modprof.reporters.sections.verdict import slow_rank


class RankLine(Struct, frozen=True, kw_only=True):
    rank: int
    is_slow: bool
    wall_ms: float
    bars: dict[str, Bar]  # without communication
    exposed_communication_ms: float
    data_wait_ms: float | None
    slow_module: str | None
    slow_module_extra_ms: float


def rank_table(profile: ProfileData) -> Table:
    rows = []
    for row in profile.ranks:
        totals = row.totals
        phases = totals.cuda or totals.cpu
        times = (totals.wall_ms, phases.forward_ms, phases.backward_ms, phases.optimizer_ms)
        waits = (totals.communication_ms, totals.exposed_communication_ms, totals.lost_to_fetches_ms)
        rows.append([str(row.rank), *map(ms, times + waits)])
    columns = ["rank", "wall", "forward", "backward", "optimizer", "communication", "exposed", "data wait"]
    return without_empty_columns(table_of(columns, rows))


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
    parts = tuple(part for part in step_bar(row.totals, device).segments if part.key != "communication")
    return Bar(short(sum(part.ms or 0 for part in parts)), parts)
