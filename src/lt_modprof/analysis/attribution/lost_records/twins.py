"""Finds the same launch in other steps, and what its duration there says of this step's."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice, zip_longest

from lt_modprof.analysis.attribution.launches import Launches, is_launch
from lt_modprof.analysis.attribution.lost_records.durations import Limits, Loss
from lt_modprof.analysis.intervals import start_of
from lt_modprof.trace.names import is_attention_kernel, is_collective_kernel
from lt_modprof.trace.reader import Span, Trace

_REACH = 64  # launches on each side, among which we look for some that show how the two steps compare
_NEIGHBOURS = 6
_COMPARABLE = 0.25  # of the lost kernel's time. Much shorter kernels do not grow with their input


class Twins:
    def __init__(self, trace: Trace, launches: Launches, silent: list[Span]) -> None:
        self.work = launches.work
        self._facts = trace.metadata.step_facts if trace.metadata else ()
        self._calls = sorted((c for c in chain(self.work, silent) if c.owner is not None), key=start_of)
        self._by_site: dict[Hashable, dict[int, list[Span]]] = defaultdict(lambda: defaultdict(list))
        self._places: dict[Span, tuple[int, int]] = {}  # among all calls, and among its site's in its step
        self._streams: dict[Hashable, Counter[int]] = defaultdict(Counter)
        for place, call in enumerate(self._calls):
            site = _site(call)
            alike = self._by_site[site][call.step]
            self._places[call] = place, len(alike)
            alike.append(call)
            for event in self.work.get(call, ())[:1]:
                self._streams[site][event.thread] += 1
                self._streams[_communicates(call)][event.thread] += 1

    def of(self, call: Span) -> list[Span]:
        """The same launch in the other steps, as far as they have its records."""
        found = (self._in_step(call, step) for step in self._by_site[_site(call)] if step != call.step)
        return [twin for twin in found if twin is not None]

    def lost_with(self, call: Span) -> list[Loss]:
        """The events of a call that has none."""
        twins = self.of(call)
        if not twins:
            # An empty copy leaves no record, and nor do some memsets.
            return [Loss(call, self._likely_stream(call))] if is_launch(call.name) else []
        count = max(len(self.work[twin]) for twin in twins)
        fullest = [twin for twin in twins if len(self.work[twin]) == count]
        growths = [self._growths(call, twin) for twin in fullest]
        losses = []
        for events in zip(*(self.work[twin] for twin in fullest), strict=True):
            limits = [scaled(event, each) for event, each in zip(events, growths, strict=True) if each]
            losses.append(Loss(call, events[0].thread, events, limits))
        return losses

    def _in_step(self, call: Span, step: int) -> Span | None:
        """Where a site launches more in one step than in the other, nothing tells which is which."""
        by_step = self._by_site[_site(call)]
        theirs = by_step.get(step, ())
        if len(theirs) != len(by_step[call.step]):
            return None
        twin = theirs[self._places[call][1]]
        return twin if twin in self.work else None

    def _likely_stream(self, call: Span) -> int:
        streams = self._streams[_site(call)] or self._streams[_communicates(call)]
        return streams.most_common(1)[0][0] if streams else -1

    def _growths(self, call: Span, twin: Span) -> list[float]:
        """Factors by which the twin's time might differ in this step. Empty if the steps share nothing."""
        neighbours = self._neighbours(call, twin.step)
        nearest = next(neighbours, None)
        if nearest is None:
            return []
        pairs = chain([nearest], neighbours)
        least_ns = _COMPARABLE * _total_ns(self.work[twin])
        comparable = (ours / theirs for ours, theirs in pairs if theirs and theirs >= least_ns)
        return [*islice(comparable, _NEIGHBOURS), *self._batch_growths(call, twin)] or [1.0]

    def _neighbours(self, call: Span, step: int) -> Iterator[tuple[int, int]]:
        """The times of nearby launches, the nearest first: in the call's step, and in another."""
        place, _ = self._places[call]
        earlier = reversed(self._calls[max(place - _REACH, 0) : place])
        later = self._calls[place + 1 : place + 1 + _REACH]
        for other in chain.from_iterable(zip_longest(earlier, later)):
            if other is None or other.step != call.step or other not in self.work:
                continue
            twin = self._in_step(other, step)
            # A collective's time is mostly its wait for other ranks.
            if twin is not None and not is_collective_kernel(self.work[other][0].name):
                yield _total_ns(self.work[other]), _total_ns(self.work[twin])

    def _batch_growths(self, call: Span, twin: Span) -> Iterator[float]:
        if max(call.step, twin.step) >= len(self._facts):
            return
        ours, theirs = self._facts[call.step].batch, self._facts[twin.step].batch
        if ours and theirs and theirs.elements and theirs.pairs:
            yield ours.elements / theirs.elements
            if is_attention_kernel(self.work[twin][0].name):
                yield ours.pairs / theirs.pairs


def scaled(twin: Span, growths: Iterable[float]) -> Limits:
    """A kernel may also take the same time at any size."""
    factors, ns = [1.0, *growths], twin.end - twin.start
    return ns * min(factors), ns * max(factors)


def _site(call: Span) -> Hashable:
    return call.owner, call.operator and call.operator.name, call.parent and call.parent.name, call.name


def _communicates(call: Span) -> bool:
    return bool(call.owner.phase == "communication")


def _total_ns(events: list[Span]) -> int:
    return sum(event.end - event.start for event in events)
