"""Nesting of spans, and arithmetic on sets of time intervals."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import compress, count, starmap
from operator import attrgetter, eq, itemgetter, sub

from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

Interval = tuple[int, int]
start_of = attrgetter("start")
_start, _end = itemgetter(0), itemgetter(1)


def _outermost_first(span: Span) -> tuple[int, int, int, str]:
    return -span.end, span.kind, span.external_id or 0, span.name


def nest(spans: list[Span]) -> None:
    """Sort one thread's spans outermost first, and set their parents and self times.

    Ranges do not nest strictly. One that straddles the end of another becomes its child if it lies
    mostly inside, and its successor otherwise; either way one of the two loses the overlap.
    """
    spans.sort(key=start_of)
    starts, last = list(map(start_of, spans)), 0
    for first in compress(count(), map(eq, starts, starts[1:])):  # a full key for all would be slow and large
        if first >= last:
            last = bisect_right(starts, starts[first], first)
            spans[first:last] = sorted(spans[first:last], key=_outermost_first)
    parent: Span | None = None
    for span in spans:
        start, end = span.start, span.end
        while parent is not None and end > parent.end:
            inside = parent.end - start
            if inside > end - parent.end:
                end = span.end = parent.end
                break
            if inside > 0:
                parent.end = start
                parent.self_ns -= inside
                if parent.parent is not None:
                    parent.parent.self_ns += inside
            parent = parent.parent
        span.self_ns = end - start
        if parent is not None:
            span.parent = parent
            parent.self_ns -= end - start
        parent = span


def enclosing(span: Span, *kinds: Kind) -> Span | None:
    parent = span.parent
    while parent is not None and parent.kind not in kinds:
        parent = parent.parent
    return parent


def innermost(nested: list[Span], time: int) -> tuple[Span | None, int | None]:
    """The innermost span open at a time, and when the thread last entered or left a span before it."""
    index = bisect_right(nested, time, key=start_of)
    if index == 0:
        return None, None
    span: Span | None = nested[index - 1]
    since = nested[index - 1].start
    while span is not None and span.end < time:
        since, span = span.end, span.parent
    return span, since


def union(intervals: Iterable[Interval]) -> list[Interval]:
    ordered = sorted(intervals, key=_start)
    if not ordered:
        return []
    merged: list[Interval] = []
    first, last = ordered[0]
    for start, end in ordered:
        if start > last:
            merged.append((first, last))
            first, last = start, end
        elif end > last:
            last = end
    return [*merged, (first, last)]


def length(intervals: Iterable[Interval]) -> int:
    return -sum(starmap(sub, intervals))


def length_within(intervals: list[Interval], bounds: Interval) -> int:
    """Of a union."""
    start, end = bounds
    inside = intervals[bisect_right(intervals, start, key=_end) : bisect_left(intervals, end, key=_start)]
    if not inside:
        return 0
    return length(inside) - max(start - inside[0][0], 0) - max(inside[-1][1] - end, 0)


def subtract(intervals: list[Interval], holes: list[Interval]) -> list[Interval]:
    """Both arguments are unions."""
    left: list[Interval] = []
    hole_count = len(holes)
    index = max(bisect_right(holes, intervals[0]) - 2, 0) if intervals else 0
    for start, end in intervals:
        while index < hole_count:
            hole_start, hole_end = holes[index]
            if hole_start >= end:
                break
            if hole_start > start:
                left.append((start, hole_start))
            if hole_end > start:
                start = hole_end
            if hole_end > end:
                break
            index += 1
        if start < end:
            left.append((start, end))
    return left


def intersect(intervals: list[Interval], others: list[Interval]) -> list[Interval]:
    """Both arguments are unions."""
    return subtract(intervals, subtract(intervals, others))


def split(interval: Interval, times: list[int]) -> Iterator[tuple[int, int]]:
    """Cut at sorted times. Yields for each piece the index of the time before it, and its length."""
    start, end = interval
    index = bisect_right(times, start)
    while start < end:
        until = times[index] if index < len(times) and times[index] < end else end
        yield index - 1, until - start
        start, index = until, index + 1
