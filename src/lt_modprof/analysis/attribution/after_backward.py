"""Tells what follows a backward pass from the next forward pass, where no range marks either."""

from bisect import bisect_right

from lt_modprof.analysis.attribution.steps import Steps
from lt_modprof.analysis.intervals import enclosing, start_of
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span, Trace


class AfterBackward:
    """It lasts until the next fetch or module call, or the first operator that gets a backward.

    A step of ours may end right at the optimizer's, so the next begins with the rest of that iteration.
    Another tool's trace may not show where forward begins, so there each step begins with it.
    """

    def __init__(self, trace: Trace, steps: Steps) -> None:
        nodes = trace.by_kind[Kind.NODE]
        signs = [*trace.by_kind[Kind.FETCH], *trace.by_kind[Kind.MODULE]] if nodes else []
        signs += operators_with_backward(trace) if nodes else []
        self._backward_signs = list(map(start_of, nodes))
        self._forward_signs = list(map(start_of, signs))
        step_starts = [start for start, _ in steps.bounds]
        if nodes and trace.metadata and trace.by_kind[Kind.MODULE]:
            self._backward_signs += [start - 1 for start in step_starts]
        else:
            self._forward_signs += step_starts
        self._backward_signs.sort()
        self._forward_signs.sort()

    def holds(self, time: int) -> bool:
        backward, forward = bisect_right(self._backward_signs, time), bisect_right(self._forward_signs, time)
        if backward == 0:
            return False
        return forward == 0 or self._backward_signs[backward - 1] >= self._forward_signs[forward - 1]


def operators_with_backward(trace: Trace) -> list[Span]:
    """An optimizer's operators carry the next node's number too, but only the last with a number made it."""
    last: dict[tuple[int, int | None], Span] = {}
    wanted = {node.args.sequence for node in trace.by_kind[Kind.NODE]}
    for span in trace.numbered_of(Kind.OPERATOR):
        key = span.thread, span.args.sequence
        if span.args.forward_thread:
            wanted.add(span.args.sequence)
        elif key not in last or span.start > last[key].start:
            last[key] = span
    return [_outermost(span) for (_, number), span in last.items() if number in wanted]


def _outermost(span: Span) -> Span:
    while (outer := enclosing(span, Kind.OPERATOR)) is not None:
        span = outer
    return span
