"""Names the rank that holds the others up, and says so in words."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import groupby

from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.late_rank import Straggler, StragglerCause

_RUNS_NAMED = 4
# For each cause: what is seen, the advice for a fixed rank, and that for one which changes.
_WORDS: dict[StragglerCause, tuple[str, str, str]] = {
    "loading": (
        "longer waits for data",
        "Check its shard, its storage and its loader's workers.",
        "Raise num_workers or prefetch_factor, so that one slow batch stops no rank.",
    ),
    "larger_batches": (
        "larger batches",
        "Shuffle the data before it is split among the ranks.",
        "Give all ranks batches of like size in a step: group samples by length, or pack them.",
    ),
    "garbage_collection": (
        "Python's garbage collection",
        "Call gc.freeze() before training, and see what makes so many objects there.",
        "Call gc.disable(), and gc.collect() on all ranks at the same step.",
    ),
    "slower": (
        "slower steps at equal work",
        "Check its device, and what else runs on its host, such as logging.",
        "Check what else runs on the hosts, and for work that depends on a batch's values.",
    ),
}


def find_straggler(histories: Mapping[int, bytes]) -> Straggler | None:
    """From what `RankHistory.packed` gave on each rank. None also if they have too few steps in common."""
    from lt_modprof.analysis.ranks.common_cycles import common_cycles  # reports do without numpy
    from lt_modprof.analysis.ranks.counterfactuals import costliest

    cycles = common_cycles(histories)
    return costliest(cycles) if cycles else None


def import_straggler_analysis() -> None:
    """All that `find_straggler` would import, also through numpy."""
    for name in ("numpy.ma", f"{__package__}.common_cycles", f"{__package__}.counterfactuals"):
        import_module(name)


def describe_straggler(straggler: Straggler, advice: str | None = None) -> str:
    """A sentence on who, why and how much, and one of advice. `advice` replaces the usual one."""
    seen, for_fixed, for_rotating = _WORDS[straggler.cause]
    if straggler.cause == "slower" and not straggler.knows_batches:
        seen = "slower steps (its batches were not seen, and may be the cause)"
    if straggler.rank is None:
        who = "A rank that changes from step to step holds"
    elif straggler.other_ranks:
        who = f"Ranks {_listed([straggler.rank, *straggler.other_ranks])} hold"
        for_fixed = for_fixed.replace(" its ", " their ")
    else:
        who = f"Rank {straggler.rank} holds"
    cost = f"{figure(straggler.cost_ms)} ms a step"
    if straggler.step_ms:
        cost += f" ({straggler.cost_ms / straggler.step_ms:.0%})"
    advice = advice or (for_rotating if straggler.rank is None else for_fixed)
    text = f"{who} the others up by {cost}, through {seen}. {advice}"
    if straggler.missing_ranks:
        text += f" Ranks that were not compared ({straggler.missing_ranks:,}) may be later still."
    return text


def _listed(ranks: Sequence[int]) -> str:
    """Such as `3, 8-15 and 2 more`."""
    numbered = groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in numbered]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_RUNS_NAMED])
    more = sum(map(len, runs[_RUNS_NAMED:]))
    return f"{text} and {more:,} more" if more else text
