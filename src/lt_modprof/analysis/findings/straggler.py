"""One rank arrives late, so it is the one that does not wait in collectives.

The ranks' histories cover many steps, and need no window. Windows on several ranks add the module.
"""

from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

from lt_modprof.analysis.findings import uneven_stages
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.ranks.stragglers import describe_straggler
from lt_modprof.analysis.step.account import profiled_account
from lt_modprof.analysis.step.stages import stage_imbalance
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.late_rank import Straggler
from lt_modprof.profiles.schema import Finding, ProfileData, RankRow

CODE = "straggler"
MIN_SHARE = 0.15


class _Reason(NamedTuple):
    advice: str
    module: str | None = None


def slowest_rank(profile: ProfileData) -> int | None:
    """The one that this rule's finding is about. None if it rotates."""
    if stages := stage_imbalance(profile):
        return stages.slowest.rank
    if straggler := _from_histories(profile):
        return straggler.rank
    return _latest_rank(profile).rank if profile.ranks else None


def waited_for_ms(profile: ProfileData) -> float:
    """How much of a step's communication is a wait for a late rank that recorded no window."""
    straggler = _from_histories(profile)
    if straggler is None:
        return 0.0
    recorded = {row.rank for row in profile.ranks} or {profile.run.rank}
    has_the_late = recorded & {straggler.rank, *straggler.other_ranks}
    return 0.0 if has_the_late or len(recorded) == profile.run.world_size else straggler.cost_ms


def find(profile: ProfileData) -> Iterator[Finding]:
    has_windows = len(profile.ranks) > 1 and not profile.idle_is_in_doubt
    if has_windows and (stages := stage_imbalance(profile)):
        yield from uneven_stages.find_in(profile, stages, CODE)
    elif straggler := _from_histories(profile):
        yield _of_histories(profile, straggler, has_windows)
    elif has_windows and not any(row.has_stall for row in profile.ranks):
        yield from _of_windows(profile)


def _from_histories(profile: ProfileData) -> Straggler | None:
    """They are of training's steps."""
    return profile.job.straggler if profile.job and profile.run.stage in ("train", None) else None


def _latest_rank(profile: ProfileData) -> RankRow:
    """The others wait for it, so it waits least."""
    return min(profile.ranks, key=lambda row: row.communication_wait_ms)


def _of_histories(profile: ProfileData, straggler: Straggler, has_windows: bool) -> Finding:
    late = next((row for row in profile.ranks if row.rank == straggler.rank), None)
    reason = None
    if has_windows and late and straggler.cause == "slower":
        reason = _reason(profile, late, straggler.cost_ms)
    return Finding(
        code=CODE,
        module=reason.module if reason else None,
        cost_ms=straggler.cost_ms,
        message=describe_straggler(straggler, reason.advice if reason else None),
    )


def _of_windows(profile: ProfileData) -> Iterator[Finding]:
    late = _latest_rank(profile)
    others = [row for row in profile.ranks if row is not late]
    usual_wait = median(row.communication_wait_ms for row in others)
    # Ranks that began earlier wait once, and their steps are longer by that. It is nobody's fault.
    head_start = median(row.totals.wall_ms for row in others) - late.totals.wall_ms
    cost = usual_wait - late.communication_wait_ms - max(head_start, 0.0)
    if not 0 < MIN_SHARE * profile.totals.wall_ms <= cost:
        return
    unexplained = _Reason("No module explains it: check what else runs on its host, such as logging.")
    advice, module = _reason(profile, late, cost) or unexplained
    if profile.missing_ranks:
        advice += " A rank that was not recorded may be later still."
    yield Finding(
        code=CODE,
        module=module,
        cost_ms=cost * min(profile.wall_ms / profile.totals.wall_ms, 1.0),  # of an unprofiled step
        message=f"Rank {late.rank} holds the others up: it spends {figure(late.communication_wait_ms)} ms a "
        f"profiled step in collectives, and they spend {figure(usual_wait)} ms. {advice}",
    )


def _reason(profile: ProfileData, late: RankRow, cost: float) -> _Reason | None:
    """The part of its profiled steps that explains a good share of the cost."""
    others = [row for row in profile.ranks if row is not late]
    extra_data = _excess_ms(late, others, lambda row: _host_ms(row, "data_wait"))
    extra_preparation = _excess_ms(late, others, lambda row: _host_ms(row, "preparation"))
    extra_pause = _excess_ms(late, others, _pauses_ms)
    # The mean over ranks includes the late one, which hides part of its excess.
    extra_module = late.slow_module_extra_ms * len(profile.ranks) / len(others)
    if extra_data > max(extra_module, extra_preparation, cost / 4):
        return _Reason(f"It waits {figure(extra_data)} ms longer for data: check its shard and its storage.")
    if extra_preparation > max(extra_module, cost / 4):
        return _Reason(f"It takes {figure(extra_preparation)} ms longer to prepare its batches.")
    if extra_module > cost / 4:
        advice = (
            f"It spends {figure(extra_module)} ms more in {profile.label(late.slow_module)}: check its input "
            "sizes and its device."
        )
        return _Reason(advice, late.slow_module)
    if extra_pause > cost / 4:
        return _Reason(
            f"It spends {figure(extra_pause)} ms more before forward and backward, where it likely loads: "
            "check its shard and its storage."
        )
    return None


def _excess_ms(late: RankRow, others: list[RankRow], part_ms: Callable[[RankRow], float]) -> float:
    """As far as it is known. These parts are kept only as means, from which no stall can be taken out."""
    usual = [part_ms(row) for row in others if not row.has_stall]
    return part_ms(late) - median(usual) if usual and not late.has_stall else 0.0


def _host_ms(row: RankRow, part: str) -> float:
    """The GPU of a late rank may be busy with the last collective meanwhile."""
    return profiled_account(row.totals, "cpu").main_parts[part]


def _pauses_ms(row: RankRow) -> float:
    """Where it may load unseen."""
    return sum(pause.ms for pause in (row.totals.before_forward, row.totals.before_backward) if pause)


RULE = Rule(code=CODE, find=find, reads_budget=True, survives_lost_records=True)
