"""What waited for what: the host's time between calls, launches, stream order and syncs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from msgspec import Struct

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.gpu.syncs import Wait
from lt_modprof.analysis.intervals import enclosing
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

HOST = -1  # in place of a stream: the host waits here, or a step ends
_MAX_LATENCY_NS = 20_000  # from a launch to its kernel. Any longer, and the GPU ran something unrecorded
_CLOCK_SKEW_NS = 5_000
_QUEUE_DEPTH = 1024  # launches that can be pending before the next one blocks
_LONG_QUEUE = 256
_LAUNCH_NS = 10_000  # what a launch behind a long queue takes beyond this, it spent blocked
_LOOK_BACK = 8
_SAMPLE_EVERY = 32
_COLUMNS = 6


class Dependencies(Struct):
    """A node for each GPU event, blocking call and end of a step, in the order in which the host got there.

    The threads form one line, since the training thread waits while autograd's runs. Each list is a column.
    """

    # The host works from the one time to the other, and is then at the node.
    host_from: list[int]
    host_until: list[int]
    stream: list[int]
    latency_ns: list[int]
    busy_ns: list[int]  # for which it holds its stream
    back: list[int]  # it also waits for the node this many before it, unless 0
    index: dict[Span, int]  # of each event and call
    unsure: list[int]  # nodes whose `back` had ended while their own stream was still busy
    step_ends: list[int]  # the index after each step's last node
    queue_depth: int


def find_dependencies(attribution: Attribution, waits: list[Wait]) -> Dependencies:
    return _Builder(attribution, waits).build()


class _Builder:
    """Traces do not say which event a stream or a call waited for. It is taken to be the last to finish."""

    def __init__(self, attribution: Attribution, waits: list[Wait]) -> None:
        self._attribution = attribution
        main_thread = attribution.steps.main_thread
        self._blocking = {
            call: wait
            for wait in waits
            for call in wait.calls
            # A background thread's wait does not hold up the step.
            if call.thread == main_thread or enclosing(call, Kind.NODE, Kind.MODULE)
        }
        self._by_end = sorted(attribution.launched, key=attrgetter("end"))
        self._ends = [event.end for event in self._by_end]
        self._index: dict[Span, int] = {}
        self._stream_free: dict[int, int] = {}
        self._last_event: Span | None = None
        self._nodes: list[int] = []  # row by row
        self._stream_started: dict[int, int] = {}
        self._openers: list[
            int
        ] = []  # the first node of each stream, if it ran after all earlier steps' work
        self._unsure: list[int] = []
        self._waits = 0

    def build(self) -> Dependencies:
        # A call's events come before the call itself, where it waits for them.
        spans = [*self._attribution.launched, *self._blocking]
        calls = [event.parent or event for event in self._attribution.launched] + list(self._blocking)
        starts = [call.start for call in calls]
        order = sorted(range(len(spans)), key=starts.__getitem__)
        step_ends = []
        for step, bounds in enumerate(self._attribution.steps.bounds):
            own = order[slice(*(bisect_left(order, time, key=starts.__getitem__) for time in bounds))]
            pairs = zip(map(calls.__getitem__, own), map(spans.__getitem__, own), strict=True)
            host = self._add_nodes(pairs, bounds[0], self._earlier_work_ends(step))
            self._nodes += host, max(host, bounds[1]), HOST, 0, 0, 0
            step_ends.append(len(self._nodes) // _COLUMNS)
        # A graph is one launch with many events. And the queue is as long as it was seen to be.
        seen = (n - bisect_right(self._ends, starts[order[n]]) for n in range(0, len(order), _SAMPLE_EVERY))
        depth = max(_QUEUE_DEPTH * len(calls) // len(set(calls)), max(seen))
        columns: list[Any] = [self._nodes[column::_COLUMNS] for column in range(_COLUMNS)]
        # When the steps repeat, the earlier work is the last step's.
        last = next((self._index[e] for e in reversed(self._by_end) if e in self._index), 0)
        for node in self._openers:
            columns[-1][node] = columns[-1][node] or node + step_ends[-1] - last
        columns += self._index, self._unsure, step_ends, min(depth, 2 * len(self._index) + _QUEUE_DEPTH)
        return Dependencies(*columns)

    def _earlier_work_ends(self, step: int) -> int:
        """Until then the GPU ran steps that are not replayed, so a late start is no kernel's own doing."""
        steps = self._attribution.steps
        return (steps.gpu_bounds if step == 0 or steps.skipped else steps.bounds)[step][0]

    def _add_nodes(self, pairs: Iterable[tuple[Span, Span]], host: int, floor: int) -> int:
        """From calls, each with one of its events or with itself. Returns when the host left the last."""
        nodes, index, free, blocking = self._nodes, self._index, self._stream_free, self._blocking
        count, started = len(nodes) // _COLUMNS, self._stream_started
        is_first_step = count == 0
        last_stream, others_free = HOST, max([floor, *free.values()])  # no other stream's event ends later
        for call, span in pairs:
            index[span] = count
            count += 1
            if span is call:
                host = self._add_wait(call, host, floor)
                continue
            start, stream = span.start, span.thread
            if stream != last_stream:
                others_free = max(others_free, free.get(last_stream, floor))
                last_stream = stream
            issued = resumed = call.end if call.end < start else start
            if call in blocking:
                issued = resumed = call.start
            elif issued - call.start > _LAUNCH_NS and self._is_queue_long(call.start):
                issued = call.start + _LAUNCH_NS
            if issued < host:
                issued = host
            ready, back, latency = free.get(stream, floor), 0, 0
            # A collective waits for its input. Any event may wait for what ended since the one before began.
            is_collective = span.owner.phase == "communication"
            since = started.get(stream)
            if since is None and is_first_step and start >= floor:
                self._openers.append(count - 1)
            if is_collective or others_free > (floor if since is None else since):
                other = self._last_finished(start, stream)
                if other is not None and (is_collective or since is None or other.end > since):
                    if not is_collective and other.end <= ready:
                        self._unsure.append(count - 1)
                    if other.end > ready:
                        ready = other.end
                    back = count - 1 - index[other]
            started[stream] = start
            if ready < floor <= start:
                ready = floor
            if issued >= ready or issued > start:
                latency = start - issued if start - issued < _MAX_LATENCY_NS else _MAX_LATENCY_NS
                ready = issued + latency
            end = free[stream] = span.end
            nodes += host, issued, stream, latency, end - ready if end > ready else 0, back
            host, self._last_event = resumed if resumed > issued else issued, span
        return host

    def _add_wait(self, call: Span, host: int, floor: int) -> int:
        wait, awaited, reached = self._blocking[call], self._last_event, max(call.start, host)
        launch = awaited.parent if awaited else None
        if launch is not call and not (launch and launch.parent is wait.span and "Memcpy" in launch.name):
            awaited = self._last_finished(call.end + _CLOCK_SKEW_NS)
        # Before any event of ours, it waits for the step before. Node -2 is that step's last but for its end.
        back = self._index[call] - (self._index[awaited] if awaited else -2)
        self._waits += 1
        self._nodes += host, reached, HOST, 0, 0, 0 if wait.is_closing else back
        return max(reached, min(max(awaited.end, floor) if awaited else call.end, call.end))

    def _last_finished(self, time: int, other_than_stream: int | None = None) -> Span | None:
        """Among the events that are launched already."""
        last = bisect_right(self._ends, time)
        for event in reversed(self._by_end[max(last - _LOOK_BACK, 0) : last]):
            if event.thread != other_than_stream and event in self._index:
                return event
        return None

    def _is_queue_long(self, time: int) -> bool:
        return len(self._index) - self._waits - bisect_right(self._ends, time) >= _LONG_QUEUE
