"""Steps of a trace that marks none, told from what repeats in it."""

from bisect import bisect_left
from collections.abc import Iterable

from lt_modprof.analysis.intervals import Interval, start_of, union
from lt_modprof.schema import StepSource
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Trace


def infer_steps(trace: Trace, main_thread: int) -> tuple[list[Interval], StepSource]:
    """They cover the whole trace: what lies before the first step or after the last is a part of it."""
    spans = [span for thread in trace.threads for span in thread]
    begin, end = min(map(start_of, spans)), max(span.end for span in spans)
    fetches = union(
        (span.start, span.end) for span in trace.by_kind[Kind.FETCH] if span.thread == main_thread
    )
    updates = sorted(span.end for span in trace.by_kind[Kind.OPTIMIZER] if "zero_grad" not in span.name)
    # Each step holds some of these, so that two loaders or two optimizers in a row make one step.
    work = sorted(map(start_of, trace.by_kind[Kind.NODE])) or _outside(trace, main_thread, fetches)
    by_loader = _cuts((start for start, _ in fetches), work)
    by_optimizer = _cuts(updates, work)
    source: StepSource
    if fetches and len(by_loader) >= len(by_optimizer):  # else one batch served several steps
        cuts, source = by_loader, "loader"
    else:
        cuts, source = by_optimizer, "optimizer" if updates else "unknown"
    return list(zip([begin, *cuts], [*cuts, end], strict=True)), source


def _outside(trace: Trace, thread: int, fetches: list[Interval]) -> list[int]:
    """When operators began that are no part of loading."""
    starts = sorted(span.start for span in trace.by_kind[Kind.OPERATOR] if span.thread == thread)
    begins = [start for start, _ in fetches]
    return [time for time in starts if (at := bisect_left(begins, time + 1)) and time >= fetches[at - 1][1]]


def _cuts(candidates: Iterable[int], work: list[int]) -> list[int]:
    """Those with work since the last cut, and work after them."""
    cuts, done = [], 0
    for time in candidates:
        if done < (before := bisect_left(work, time)) < len(work):
            cuts.append(time)
            done = before
    return cuts
