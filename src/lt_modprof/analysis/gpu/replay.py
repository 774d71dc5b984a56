"""Replays the window's dependencies with one cause taken out. Each replay is one pass over the nodes."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from operator import mul, sub

from msgspec import Struct, field

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.gpu.dependencies import HOST, Dependencies
from lt_modprof.analysis.intervals import Interval, union
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

# What recording may have cost the host for each event. Only the step clock can tell, and it comes later.
# So we replay at each of these, from nothing to all of the host's time, and findings/gain.py chooses.
_EVENT_COSTS_NS = (0, 2_000, 5_000, 12_000, 30_000, 10**15)


class Fix(Struct):
    """What would be different."""

    host: Sequence[Interval] = ()  # the host's work in these times is gone
    waits: Collection[Span] = ()  # these calls no longer block
    events: Mapping[Span, float] = field(default_factory=dict)  # on the GPU: the share of its time that stays

    def kernel_ms(self, weights: Sequence[float]) -> float:
        """The GPU's work that it takes away, per step."""
        gone = [event.self_ns * (1 - share) * weights[event.step] for event, share in self.events.items()]
        return to_ms(sum(gone))


class StepReplay:
    def __init__(self, attribution: Attribution, graph: Dependencies, one_offs: list[Interval]) -> None:
        self._graph = graph
        self._weights = attribution.steps.weights
        self._repeats = bool(attribution.trace.steps)
        self._streams = set(graph.stream)
        self._one_offs = one_offs
        self._host_ns = [list(map(sub, graph.host_until, graph.host_from))]
        if attribution.trace.metadata:  # other tools' traces have no clock
            counts = _events_before_nodes(attribution, graph)
            self._host_ns += [
                [max(ns - cost * count, 0) for ns, count in zip(self._host_ns[0], counts, strict=True)]
                for cost in _EVENT_COSTS_NS[1:]
            ]
        self.before_ms = self._replay(Fix())

    def step_ms(self, fix: Fix) -> tuple[float, ...]:
        """The mean step's wall time, for each guess at what recording cost."""
        if not fix.host and self._is_all_host_time:
            return self.before_ms
        after_ms = self._replay(fix)
        if fix.host or fix.waits:
            return after_ms
        # The replay also drops the gaps before shortened kernels. Those were not shown to be their doing.
        most_ms = fix.kernel_ms(self._weights)
        return tuple(
            max(after, before - most_ms) for after, before in zip(after_ms, self.before_ms, strict=True)
        )

    @cached_property
    def _is_all_host_time(self) -> bool:
        """Then nothing that happens on the GPU can shorten the step."""
        ends = self._graph.step_ends
        for host_ns, before_ms in zip(self._host_ns, self.before_ms, strict=True):
            by_step = (sum(host_ns[a:b]) for a, b in zip([0, *ends], ends, strict=False))
            if self._one_offs or to_ms(sum(map(mul, by_step, self._weights))) < before_ms * (1 - 1e-4):
                return False
        return True

    def _replay(self, fix: Fix) -> tuple[float, ...]:
        graph = self._graph
        busy, back = graph.busy_ns.copy(), graph.back.copy()
        for event, share in fix.events.items():
            index, left_ns = graph.index.get(event), int(event.self_ns * share)
            if index is not None and left_ns < busy[index]:
                busy[index] = left_ns
        # A gain from shorter kernels is an upper bound, and any other must not promise too much.
        if any(share < 1 for share in fix.events.values()):
            for unsure in graph.unsure:
                back[unsure] = 0
        for call in fix.waits:
            if (index := graph.index.get(call)) is not None:
                back[index] = 0
        whole, in_part = self._cuts(union([*fix.host, *self._one_offs]))
        times, recorded = [], self._host_ns[0]
        for host_ns in self._host_ns:
            left = host_ns.copy()
            for first, last in whole:
                left[first:last] = [0] * (last - first)
            for index, cut in in_part.items():
                left[index] -= left[index] * cut // recorded[index]
            times.append(to_ms(self._run(left, busy, back)))
        return tuple(times)

    def _cuts(self, gone: list[Interval]) -> tuple[list[tuple[int, int]], dict[int, int]]:
        """Runs of nodes that lose all the host's work before them, and the ns that others lose."""
        starts, ends = self._graph.host_from, self._graph.host_until
        whole, in_part = [], dict[int, int]()
        for start, end in gone:
            first, last = bisect_right(ends, start), bisect_left(starts, end) - 1
            if last < first:
                continue
            if last - first > 1:
                whole.append((first + 1, last))
            for index in (first, last) if first < last else (first,):
                until = ends[index] if ends[index] < end else end
                since = starts[index] if starts[index] > start else start
                if until > since:
                    in_part[index] = in_part.get(index, 0) + until - since
        return whole, in_part

    def _run(self, host_ns: list[int], busy_ns: list[int], backs: list[int]) -> float:
        graph, depth = self._graph, -self._graph.queue_depth - 1
        steps = [slice(a, b) for a, b in zip([0, *graph.step_ends], graph.step_ends, strict=False)]
        # Steps repeat, so the last one also runs first. That gives the host the lead that it would have.
        lead_in = steps[-1:] if self._repeats else []
        ends = [0] * (len(backs) + 2 - depth)
        free = dict.fromkeys(self._streams, 0)
        host, step_ends = 0, [0]
        for step in lead_in + steps:
            columns = host_ns[step], graph.stream[step], graph.latency_ns[step], busy_ns[step], backs[step]
            for work, stream, latency, busy, back in zip(*columns, strict=True):
                host += work
                if stream == HOST:
                    if back and ends[-back] > host:
                        host = ends[-back]
                    ends.append(host)
                    continue
                if ends[depth] > host:
                    host = ends[depth]
                start = free[stream]
                if host + latency > start:
                    start = host + latency
                if back and ends[-back] > start:
                    start = ends[-back]
                free[stream] = start = start + busy
                ends.append(start)
            step_ends.append(max(host, *free.values()))
        counted = step_ends[len(lead_in) :]
        return sum(
            (b - a) * weight for a, b, weight in zip(counted, counted[1:], self._weights, strict=False)
        )


def _events_before_nodes(attribution: Attribution, graph: Dependencies) -> list[int]:
    recorded = (*attribution.spans, *attribution.trace.by_kind[Kind.FRAME])
    starts = sorted(span.start for span in recorded)
    stretches = zip(graph.host_from, graph.host_until, strict=True)
    return [max(bisect_right(starts, b) - bisect_right(starts, a), 1) for a, b in stretches]
