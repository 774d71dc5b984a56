"""Nesting of spans, and arithmetic on sets of time intervals."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count, starmap
from operator import attrgetter, eq, itemgetter, sub
from typing import Any, TypeVar

from lt_modprof.errors import InputError
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import MemoryEvent, Span

Interval = tuple[int, int]
Timed = TypeVar("Timed", Span, MemoryEvent)
start_of = attrgetter("start")
_start, _end = itemgetter(0), itemgetter(1)
_MAX_DEPTH = 20_000


def _outermost_first(span: Span) -> tuple[int, int, int, str]:
    return -span.end, span.kind, span.external_id or 0, span.name


def sort_by_start(spans: list[Timed], among_equals: Callable[[Timed], Any]) -> None:
    """A full key for each span would be slow and large."""
    spans.sort(key=start_of)
    starts, last = [span.start for span in spans], 0
    for first in compress(count(), map(eq, starts, starts[1:])):
        if first >= last:
            last = bisect_right(starts, starts[first], first)
            spans[first:last] = sorted(spans[first:last], key=among_equals)


def nest(spans: list[Span]) -> None:
    """Sort one thread's spans outermost first, and set their parents and self times.

    Ranges do not nest strictly. One that straddles the end of another becomes its child if it lies
    mostly inside, and its successor otherwise; either way one of the two loses the overlap.
    """
    sort_by_start(spans, _outermost_first)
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
        span.self_ns = ns = end - start
        if parent is not None:
            span.parent = parent
            parent.self_ns -= ns
        parent = span
    _check_depth(spans)


def _check_depth(nested: list[Span]) -> None:
    """Freeing a span frees its parent by recursion in C, so a far deeper chain would crash the process."""
    for sample in nested[_MAX_DEPTH::_MAX_DEPTH]:  # a chain of twice the limit cannot miss them all
        if len(_open_around(sample)) > _MAX_DEPTH:
            for span in nested:
                span.parent = None
            raise InputError(f"its events lie more than {_MAX_DEPTH:,} deep inside one another")


def _open_around(span: Span | None) -> list[Span]:
    """Itself first."""
    chain = []
    while span is not None:
        chain.append(span)
        span = span.parent
    return chain


def during(nested: list[Span], interval: Interval) -> list[Span]:
    """All spans that touch an interval, and maybe a few that ended before it."""
    first = bisect_left(nested, interval[0], key=start_of)
    last = bisect_right(nested, interval[1], key=start_of)
    return _open_around(nested[first - 1] if first else None) + nested[first:last]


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


def times_of(spans: Iterable[Span]) -> list[Interval]:
    return [(span.start, span.end) for span in spans]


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


def within(intervals: list[Interval], bounds: Interval) -> list[Interval]:
    """The parts of a union that lie inside the bounds."""
    start, end = bounds
    inside = intervals[bisect_right(intervals, start, key=_end) : bisect_left(intervals, end, key=_start)]
    if not inside or start >= end:
        return []
    inside[0] = max(inside[0][0], start), inside[0][1]
    inside[-1] = inside[-1][0], min(inside[-1][1], end)
    return inside


def length_within(intervals: list[Interval], bounds: Interval) -> int:
    return length(within(intervals, bounds))


def subtract(intervals: list[Interval], holes: list[Interval]) -> list[Interval]:
    """Both arguments are unions."""
    left: list[Interval] = []
    hole_count = len(holes)
    index = 0
    for start, end in intervals:
        if index < hole_count and holes[index][1] < start:
            index = bisect_left(holes, start, index, key=_end)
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
