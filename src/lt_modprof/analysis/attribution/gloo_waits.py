"""Finds the time that the host waits for gloo, which records no range for that."""

from bisect import bisect_left

from lt_modprof.analysis.intervals import innermost
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span, Trace

_TRANSFERS = ("gloo:send", "gloo:recv")


def trim_to_waits(trace: Trace) -> None:
    """A send's or receive's range lies on the calling thread, over all its work until `wait()` returns.

    So each begins anew where that thread last entered or left a range.
    """
    transfers = [span for span in trace.by_kind[Kind.COMMUNICATION] if span.name.startswith(_TRANSFERS)]
    for thread in {span.thread for span in transfers}:
        edges = sorted(time for span in trace.threads[thread] for time in (span.start, span.end))
        for span in transfers:
            if span.thread == thread and span.end > span.start:
                span.start = edges[bisect_left(edges, span.end) - 1]


def wait_for_collective(main: list[Span], start: int, finish: int) -> tuple[Span | None, int, int]:
    """The span in which the host waited, and from when until when. That may be no time at all.

    It waited if it was between operators, and stayed so until the collective ended. gloo's thread wakes the
    host before it notes that end, and may lose its core in between, so work may follow that is shorter
    than the wait.
    """
    longest: tuple[Span | None, int, int] = None, finish, finish
    until = time = finish
    while finish - until < until - start:
        around, since = innermost(main, time)
        since = start if since is None else max(since, start)
        is_between_operators = around is None or (around.kind < Kind.NODE and around.operator is None)
        is_at_the_end = finish - until < until - since
        if is_between_operators and is_at_the_end and until - since > longest[2] - longest[1]:
            longest = around, since, until
        until, time = since, since - 1
    return longest
