"""Steps of a trace that marks none, told from what repeats in it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from statistics import median_low

from lt_modprof.analysis.intervals import Interval, start_of, union
from lt_modprof.profiles.schema import StepSource
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Trace

_MAX_TURNS = 3  # optimizers that take turns, as in a GAN
_MAX_UPDATES_PER_BATCH = 4  # beyond that the loader is not what drives the loop


def infer_steps(trace: Trace, main_thread: int) -> tuple[list[Interval], StepSource]:
    """What lies before the first step or after the last is a part of it, unless it is validation."""
    spans = [span for thread in trace.threads for span in thread]
    begin, end = min(map(start_of, spans)), max(span.end for span in spans)
    fetches = union(
        (span.start, span.end) for span in trace.by_kind[Kind.FETCH] if span.thread == main_thread
    )
    updates = {span.end: span.name for span in trace.by_kind[Kind.OPTIMIZER] if "zero_grad" not in span.name}
    # Each step holds some of these, so that two loaders or two optimizers in a row make one step.
    nodes = sorted(map(start_of, trace.by_kind[Kind.NODE]))
    work = nodes or _outside(trace, main_thread, fetches)
    by_loader = _cuts((start for start, _ in fetches), work)
    by_optimizer = _whole_rounds(updates, work)
    if not by_loader or len(by_optimizer) + 1 > _MAX_UPDATES_PER_BATCH * (len(by_loader) + 1):
        return list(pairwise([begin, *by_optimizer, end])), "optimizer" if updates else "unknown"
    bounds = list(pairwise([begin, *by_loader, end]))
    training = _without_evaluation(bounds, fetches, nodes) if nodes else bounds
    return training, "loader" if training == bounds else "training_batches"


def _whole_rounds(updates: dict[int, str], work: list[int]) -> list[int]:
    """Cuts after updates. Where unlike updates take turns, each with its own backward, after each round."""
    times = sorted(updates)
    cuts = _cuts(times, work)
    ends = [*cuts, *(time for time in times if work and time > work[-1])][: len(cuts) + 1]
    done = [0, *(bisect_left(work, time) for time in ends)]
    turns = [
        (updates[time], after - before) for time, (before, after) in zip(ends, pairwise(done), strict=True)
    ]
    count = len(set(turns))
    is_round = (
        1 < count <= _MAX_TURNS and len(turns) > count and turns == turns[:count] * (len(turns) // count)
    )
    return cuts[count - 1 :: count] if is_round else cuts


def _without_evaluation(bounds: list[Interval], fetches: list[Interval], nodes: list[int]) -> list[Interval]:
    """Leave out long runs of batches with no backward. One fetch more than usual is only an epoch's end."""
    runs: dict[int, list[int]] = defaultdict(list)  # by the number of nodes before them
    for start, _ in fetches:
        runs[bisect_left(nodes, start)].append(start)
    last = runs.pop(len(nodes), [])
    usual = median_low(map(len, runs.values()))
    kept = []
    for start, end in bounds:
        run = runs.get(bisect_left(nodes, start), [])
        kept.append((run[-usual] if len(run) > usual + 1 else start, end))
    if len(last) > usual + 1:
        kept[-1] = kept[-1][0], last[0]
    return kept


def _outside(trace: Trace, thread: int, fetches: list[Interval]) -> list[int]:
    """When operators began that are no part of loading."""
    starts = sorted(span.start for span in trace.by_kind[Kind.OPERATOR] if span.thread == thread)
    begins = [start for start, _ in fetches]
    outside = []
    for time in starts:
        begun = bisect_left(begins, time + 1)
        if begun and time >= fetches[begun - 1][1]:
            outside.append(time)
    return outside


def _cuts(candidates: Iterable[int], work: list[int]) -> list[int]:
    """Those with work since the last cut, and work after them."""
    cuts, done = [], 0
    for time in candidates:
        if done < (before := bisect_left(work, time)) < len(work):
            cuts.append(time)
            done = before
    return cuts
