"""Which runtime calls should have GPU work in the trace, and which of them lack it."""

from collections.abc import Callable
from functools import cached_property
from math import inf

from lt_modprof.analysis.intervals import Interval, start_of
from lt_modprof.trace.names import Kind, is_graph_launch
from lt_modprof.trace.reader import Span, Trace


class Launches:
    """Of the whole trace, whose threads must be nested already. A call becomes its GPU events' parent."""

    def __init__(self, trace: Trace) -> None:
        self.runtime = sorted(trace.by_kind[Kind.RUNTIME], key=start_of)
        self.by_correlation = {call.correlation: call for call in self.runtime}
        self.by_correlation.pop(None, None)
        self._recorded = list(trace.by_kind[Kind.GPU])
        for event in self._recorded:
            event.parent = self.by_correlation.get(event.correlation)
        self._names = names = {call.name for call in self.runtime}
        launching, queueing = set(filter(is_launch, names)), set(filter(_queues_work, names))
        answered = {event.parent for event in self._recorded}
        silent = [call for call in self.runtime if call.name in queueing and call not in answered]
        if silent:  # a runtime call around the driver's is answered too
            around = {call.parent for call in answered if call}
            silent = [call for call in silent if call not in around]
        self.captures = _captures(self.runtime) if any("Capture" in name for name in names) else []
        # During a capture, a call only adds a node to the graph.
        captured = {call for call in silent if any(a <= call.start < b for a, b in self.captures)}
        # Copies and memsets are among these, though some of them leave no event even in a whole trace.
        self.silent = [call for call in silent if call not in captured and not _is_nested(call)]
        self.made = [call for call in self.runtime if call.name in launching and call not in captured]
        graphs = set(filter(is_graph_launch, launching))
        self.graph_replays = [call for call in self.made if call.name in graphs] if graphs else []
        self.lost = [call for call in self.silent if call.name in launching]

    def named(self, is_wanted: Callable[[str], object]) -> list[Span]:
        """Calls within the steps, in order of start."""
        names = set(filter(is_wanted, self._names))
        if not names:
            return []
        return [call for call in self.runtime if call.name in names and call.owner is not None]

    @cached_property
    def work(self) -> dict[Span, list[Span]]:
        """Each call's recorded events, in order of start. Those of a driver's call go to the runtime's."""
        work: dict[Span, list[Span]] = {}
        for event in sorted(self._recorded, key=start_of):
            if call := event.parent:
                outer = call.parent if call.parent and _is_nested(call) else call
                work.setdefault(outer, []).append(event)
        return work


def is_launch(name: str) -> bool:
    return "Launch" in name and "HostFunc" not in name


def _queues_work(name: str) -> bool:
    return is_launch(name) or "Memcpy" in name or "Memset" in name


def _is_nested(call: Span) -> bool:
    return call.parent is not None and call.parent.kind is Kind.RUNTIME


def _captures(runtime: list[Span]) -> list[Interval]:
    """When a CUDA graph was being captured, on any thread: backward joins from its own."""
    captures: list[Interval] = []
    began = -inf
    for call in runtime:
        if "StreamBeginCapture" in call.name:
            began = call.start
        elif "StreamEndCapture" in call.name:
            captures.append((int(max(began, runtime[0].start)), call.end))
    if began > (captures[-1][1] if captures else -inf):
        captures.append((int(began), runtime[-1].end))
    return captures
