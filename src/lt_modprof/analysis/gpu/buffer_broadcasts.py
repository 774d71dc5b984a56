"""When DDP was copying rank 0's buffers to the other ranks, as it does before each forward."""

from bisect import bisect_left

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.intervals import Interval, start_of
from lt_modprof.trace.names import DDP_RANGE, Kind
from lt_modprof.trace.reader import Span

_BROADCASTS = ("c10d::broadcast_", "nccl:broadcast")
_PARTS = (*_BROADCASTS, "aten::flatten_dense_tensors", "aten::unflatten_dense_tensors", "record_param_comms")


def find_buffer_broadcasts(attribution: Attribution) -> list[Interval]:
    """DDP marks no range: it packs the buffers, broadcasts them, and unpacks and copies each."""
    found = []
    by_kind = attribution.trace.by_kind
    if not any(span.name in _BROADCASTS for span in by_kind[Kind.COMMUNICATION]):
        return []
    ranges = (*by_kind[Kind.RANGE], *by_kind[Kind.OPERATOR])  # older traces give it an operator's category
    for ddp in [span for span in ranges if span.name == DDP_RANGE and span.owner is not None]:
        spans = attribution.trace.threads[ddp.thread]
        first, last = (bisect_left(spans, time, key=start_of) for time in (ddp.start, ddp.end))
        run: list[Span] = []
        # Gathering the buffers comes before the first operator, and freeing their copies after the last.
        start, end = ddp.start, None
        for span in spans[first:last]:
            if span.parent is not ddp:
                continue
            if span.name in _PARTS or (run and (span.name == "aten::copy_" or span.kind is Kind.RUNTIME)):
                run.append(span)
            elif run:
                end = span.start if span.kind is Kind.MODULE else None
                break
            else:
                start = span.end
        if any(span.name in _BROADCASTS for span in run):
            found.append((start, run[-1].end if end is None else end))
    return sorted(found)
