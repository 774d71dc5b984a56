"""Tells what follows a backward pass from the next forward pass, where no range marks either."""

from bisect import bisect_right

from lt_modprof.analysis.attribution.steps import Steps
from lt_modprof.analysis.intervals import enclosing, start_of
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span, Trace


class AfterBackward:
    """It lasts until the next step, fetch or module call, or the first operator that gets a backward."""

    def __init__(self, trace: Trace, steps: Steps) -> None:
        nodes = trace.by_kind[Kind.NODE]
        self._nodes = sorted(map(start_of, nodes))
        signs = [*trace.by_kind[Kind.FETCH], *trace.by_kind[Kind.MODULE]] if nodes else []
        signs += _operators_with_backward(trace) if nodes else []
        self._forward_signs = sorted([*map(start_of, signs), *(start for start, _ in steps.bounds)])

    def holds(self, time: int) -> bool:
        node, sign = bisect_right(self._nodes, time), bisect_right(self._forward_signs, time)
        return node > 0 and (sign == 0 or self._nodes[node - 1] >= self._forward_signs[sign - 1])


def _operators_with_backward(trace: Trace) -> list[Span]:
    """An optimizer's operators carry the next node's number too, but only the last with a number made it."""
    last: dict[tuple[int, int | None], Span] = {}
    wanted = {node.args.sequence for node in trace.by_kind[Kind.NODE]}
    for span in trace.by_kind[Kind.OPERATOR]:
        key = span.thread, span.args.sequence
        if span.args.forward_thread:
            wanted.add(span.args.sequence)
        elif key[1] is not None and (key not in last or span.start > last[key].start):
            last[key] = span
    return [_outermost(span) for (_, number), span in last.items() if number in wanted]


def _outermost(span: Span) -> Span:
    while (outer := enclosing(span, Kind.OPERATOR)) is not None:
        span = outer
    return span
