"""One rank arrives late, so it is the one that does not wait in collectives."""

from collections.abc import Iterator
from statistics import median

from lt_modprof.analysis.findings import uneven_stages
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.step.account import profiled_account
from lt_modprof.analysis.step.stages import stage_imbalance
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, RankRow

CODE = "straggler"
MIN_SHARE = 0.15


def slowest_rank(profile: ProfileData) -> int:
    """Of merged ranks, the one that this rule's finding is about."""
    stages = stage_imbalance(profile)
    return stages.slowest.rank if stages else _latest_rank(profile).rank


def _latest_rank(profile: ProfileData) -> RankRow:
    """The others wait for it, so it waits least."""
    return min(profile.ranks, key=lambda row: row.communication_wait_ms)


def find(profile: ProfileData) -> Iterator[Finding]:
    if len(profile.ranks) < 2:
        return
    if stages := stage_imbalance(profile):
        yield from uneven_stages.find_in(profile, stages, CODE)
        return
    late = _latest_rank(profile)
    others = [row for row in profile.ranks if row is not late]
    usual_wait = median(row.communication_wait_ms for row in others)
    # Ranks that began earlier wait once, and their steps are longer by that. It is nobody's fault.
    head_start = median(row.totals.wall_ms for row in others) - late.totals.wall_ms
    cost = usual_wait - late.communication_wait_ms - max(head_start, 0.0)
    if not 0 < MIN_SHARE * profile.totals.wall_ms <= cost:
        return
    extra_data = _excess_ms(late, others, "data_wait")
    extra_preparation = _excess_ms(late, others, "preparation")
    extra_pause = _pauses_ms(late) - median(map(_pauses_ms, others))
    # The mean over ranks includes the late one, which hides part of its excess.
    extra_module = late.slow_module_extra_ms * len(profile.ranks) / len(others)
    module = None
    if extra_data > max(extra_module, extra_preparation, cost / 4):
        advice = f"It waits {figure(extra_data)} ms longer for data: check its shard and its storage."
    elif extra_preparation > max(extra_module, cost / 4):
        advice = f"It takes {figure(extra_preparation)} ms longer to prepare its batches."
    elif extra_module > cost / 4:
        module = late.slow_module
        advice = (
            f"It spends {figure(extra_module)} ms more in {profile.label(module)}: check its input "
            "sizes and its device."
        )
    elif extra_pause > cost / 4:
        advice = (
            f"It spends {figure(extra_pause)} ms more before forward and backward, where it likely loads: "
            "check its shard and its storage."
        )
    else:
        advice = "No module explains it: check what else runs on its host, such as logging."
    if profile.missing_ranks:
        advice += " A rank that was not recorded may be later still."
    yield Finding(
        code=CODE,
        module=module,
        cost_ms=cost * min(profile.wall_ms / profile.totals.wall_ms, 1.0),  # of an unprofiled step
        message=f"Rank {late.rank} holds the others up: it spends {figure(late.communication_wait_ms)} ms a "
        f"profiled step in collectives, and they spend {figure(usual_wait)} ms. {advice}",
    )


def _excess_ms(late: RankRow, others: list[RankRow], part: str) -> float:
    """On the host's clock: the GPU of a late rank may be busy with the last collective meanwhile."""
    times = [profiled_account(row.totals, "cpu").main_parts[part] for row in (late, *others)]
    return times[0] - median(times[1:])


def _pauses_ms(row: RankRow) -> float:
    """Where it may load unseen."""
    return sum(pause.ms for pause in (row.totals.before_forward, row.totals.before_backward) if pause)


RULE = Rule(code=CODE, find=find)
