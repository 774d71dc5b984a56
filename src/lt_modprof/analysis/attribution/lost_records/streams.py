"""A stream runs its events in the order of their launches, so a lost one leaves a gap in a known place."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import pairwise
from math import inf
from typing import NamedTuple

from lt_modprof.analysis.attribution.launches import Launches
from lt_modprof.analysis.attribution.steps import Steps
from lt_modprof.analysis.intervals import start_of
from lt_modprof.trace.names import Kind, is_blocking_call
from lt_modprof.trace.reader import Span, Trace

MAX_LATENCY_NS = 20_000  # from a launch to its kernel on an idle GPU, or between two queued kernels
_USUAL_SHARE = 0.9  # of the pauses between kernels


class Gap(NamedTuple):
    stream: int
    following: int  # the place on the stream of the recorded event that ends it


class Streams:
    def __init__(self, trace: Trace, steps: Steps, launches: Launches) -> None:
        self._launch_of = {event: call for call, events in launches.work.items() for event in events}
        self._events: dict[int, list[Span]] = defaultdict(list)
        self._order: dict[int, list[tuple[float, float]]] = defaultdict(list)  # launch's start, and own
        for event in sorted(trace.by_kind[Kind.GPU], key=start_of):
            order, launch = self._order[event.thread], self._launch_of.get(event)
            launched = max(order[-1][0] if order else -inf, launch.start if launch else -inf)
            order.append((launched, event.start))
            self._events[event.thread].append(event)
        self._ends = sorted(event.end for event in trace.by_kind[Kind.GPU])
        # The GPU's clock can be behind the host's, so that kernels seem to start before their launches.
        self._skew_ns = min([0, *(event.start - call.start for event, call in self._launch_of.items())])
        blocking = set(filter(is_blocking_call, {call.name for call in launches.runtime}))
        # A wait for an event may be one for earlier work.
        self._waits = [
            call for call in launches.runtime if call.name in blocking and "Event" not in call.name
        ]
        self._end = max(steps.bounds[-1][1], launches.runtime[-1].end, self._ends[-1])
        self._pauses: dict[int, int] = {}

    def gap_at(self, stream: int, launch: Span, before: float) -> Gap:
        """For an event of this launch that ran before a time. That matters only among those of a graph."""
        return Gap(stream, bisect_left(self._order[stream], (launch.start, before)))

    def room(self, gap: Gap, launch: Span) -> tuple[int, int]:
        """The earliest that the launch's event can have started there, and the latest it can have ended."""
        events = self._events[gap.stream]
        latest = events[gap.following].start if gap.following < len(events) else self._end
        earliest = launch.start + self._skew_ns
        if gap.following:
            earliest = max(earliest, events[gap.following - 1].end)
        return min(earliest, latest), latest

    def next_wait_ends(self, launch: Span) -> int:
        following = bisect_left(self._waits, launch.end, key=start_of)
        return self._waits[following].end if following < len(self._waits) else self._end

    def was_busy_to_the_end(self, gap: Gap, earliest: int) -> bool:
        """The next event was queued for most of the gap, and nothing that it might wait for ended in it."""
        events = self._events[gap.stream]
        if gap.following in (0, len(events)):  # before the first, earlier steps' work goes unrecorded
            return False
        following = events[gap.following]
        launch = self._launch_of.get(following)
        if launch is None:
            return False
        queued_ns = following.start - launch.end
        if queued_ns <= max(MAX_LATENCY_NS, (following.start - earliest) / 2):
            return False
        return bisect_right(self._ends, earliest) == bisect_right(self._ends, following.start)

    def fills_its_room(self, event: Span) -> bool:
        """Whether this recorded event's duration could have been read off its neighbours."""
        launch = self._launch_of[event]
        before = self.gap_at(event.thread, launch, event.start)
        earliest, _ = self.room(before, launch)
        _, latest = self.room(Gap(event.thread, before.following + 1), launch)
        waited_ns = event.start - max(earliest, launch.end)
        return waited_ns <= MAX_LATENCY_NS and latest - event.end <= MAX_LATENCY_NS

    def pause_ns(self, stream: int) -> int:
        """What seldom is exceeded between two kernels that follow one another at once."""
        if stream not in self._pauses:
            events = self._events[stream]
            pauses = (second.start - first.end for first, second in pairwise(events))
            short = sorted(max(ns, 0) for ns in pauses if ns <= MAX_LATENCY_NS)
            self._pauses[stream] = short[int(len(short) * _USUAL_SHARE)] if short else MAX_LATENCY_NS
        return self._pauses[stream]
