"""Call stacks of a `with_stack` trace: the user's functions and ranges, modules, then the operator."""

import re
import sys
from collections import defaultdict
from functools import cache

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.autograd import node_name
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.intervals import enclosing, innermost, nest, split, subtract, union
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import StackFrame
from lt_modprof.trace.names import Kind, callback_of
from lt_modprof.trace.reader import Span

_FRAMEWORK = re.compile(
    r"(^|/)(torch|lightning|pytorch_lightning|lightning_\w+|lt_modprof)/|^<(?!ipython|stdin)"
)
_NO_FRAME = -1


@cache
def _is_users(frame: str) -> bool:
    package = re.split(r"/|\.py\(", frame, maxsplit=1)[0]
    return not _FRAMEWORK.search(frame) and package not in sys.stdlib_module_names


class Stacks:
    def __init__(self, attribution: Attribution, users_ranges: list[Span]) -> None:
        self._attribution = attribution
        self._nodes: dict[tuple[int, str], int] = {}
        self._threads: list[list[Span]] = [[] for _ in attribution.trace.threads]
        self._places: dict[Span, tuple[int, str | None]] = {}  # the tree node, and the nearest function
        trace = attribution.trace
        self.recorded = bool(trace.by_kind[Kind.FRAME])
        for frame in trace.by_kind[Kind.FRAME]:
            if _is_users(frame.name):
                self._threads[frame.thread].append(frame)
        if self.recorded:
            named = [(call, label(call.name)) for call in trace.by_kind[Kind.MODULE]]
            named += [(span, span.name) for span in users_ranges]
            named += [(span, callback_of(span.name)[1]) for span in trace.by_kind[Kind.CALLBACK]]
            for span, name in named:
                self._threads[span.thread].append(Span(span.start, span.end, span.kind, name))
        for levels in self._threads:
            nest(levels)
            for level in levels:
                parent, source = self._places[level.parent] if level.parent else (_NO_FRAME, None)
                source = level.name if level.kind is Kind.FRAME else source
                self._places[level] = (self._child(parent, level.name), source)

    def source(self, span: Span) -> str | None:
        """The user's function that ran an operator, or the forward operator of a backward node."""
        return self._place(span)[1] if self.recorded else None

    def tree(self) -> tuple[StackFrame, ...]:
        if not self.recorded:
            return ()
        weights = self._attribution.steps.weights
        cpu: dict[int, float] = defaultdict(float)
        cuda: dict[int, float] = defaultdict(float)
        leaves: dict[Span, int] = {}

        def leaf(span: Span) -> int:
            outer = span.operator or span
            if outer not in leaves:
                leaves[outer] = self._leaf(outer)
            return leaves[outer]

        timed = self._attribution.timed
        in_operators = union((s.start, s.end) for s in timed if s.operator is None and s.kind >= Kind.NODE)
        for span in timed:
            # Ranges count here only inside an operator, such as a module that backward runs again.
            if (
                span.operator
                or span.kind >= Kind.NODE
                or not subtract([(span.start, span.end)], in_operators)
            ):
                cpu[leaf(span)] += span.self_ns * weights[span.step]
        times, nodes = self._python_timeline()
        for bounds, weight in zip(self._attribution.steps.bounds, weights, strict=True):
            for gap in subtract([bounds], in_operators):
                for index, ns in split(gap, times):
                    cpu[nodes[index] if index >= 0 else _NO_FRAME] += ns * weight
        for event in self._attribution.launched:
            assert event.parent is not None
            node = self._leaf(event.parent, event) if event.share else leaf(event.parent)
            cuda[node] += (event.end - event.start) * weights[event.step]
        return self._used_nodes(cpu, cuda)

    def _python_timeline(self) -> tuple[list[int], list[int]]:
        """When the main thread passed from one function or module to another."""
        changes = []
        for order, level in enumerate(self._threads[self._attribution.steps.main_thread], 1):
            if level.end > level.start:
                after = self._places[level.parent][0] if level.parent else _NO_FRAME
                changes += [(level.start, order, self._places[level][0]), (level.end, -order, after)]
        changes.sort()
        return [change[0] for change in changes], [change[2] for change in changes]

    def _child(self, parent: int, name: str) -> int:
        return self._nodes.setdefault((parent, name), len(self._nodes))

    def _place(self, span: Span) -> tuple[int, str | None]:
        if span.owner is not None and span.owner.phase == "backward":  # compiled code has operators in a node
            span = span if span.kind is Kind.NODE else enclosing(span, Kind.NODE) or span
        while span.forward is not None:
            span = span.forward.operator or span.forward
        level, _ = innermost(self._threads[span.thread], span.start)
        while level is not None and level.end < span.end and level.parent is not None:
            level = level.parent
        return self._places[level] if level else (_NO_FRAME, None)

    def _leaf(self, span: Span, kernel: Span | None = None) -> int:
        """`kernel` is a piece of a compiled graph's, which has an owner of its own."""
        node, _ = self._place(span)
        if span.kind is Kind.MODULE:
            return node
        owner = (kernel or span).owner
        for module in self._attribution.graphs.modules_around(owner.call):
            node = self._child(node, label(module))
        if owner.phase != "forward":
            node = self._child(node, f"[{owner.phase}]")
        if kernel is not None and kernel.share is not None:
            return self._child(node, kernel.share.operator)
        if span.kind >= Kind.NODE:
            return self._child(node, node_name(span))
        return node if node != _NO_FRAME else self._child(node, "[forward]")

    def _used_nodes(self, cpu: dict[int, float], cuda: dict[int, float]) -> tuple[StackFrame, ...]:
        nodes = list(self._nodes)
        used = {*cpu, *cuda}
        for index in reversed(range(len(nodes))):
            if index in used:
                used.add(nodes[index][0])
        kept = sorted(used - {_NO_FRAME})
        renumbered = {_NO_FRAME: _NO_FRAME} | {old: new for new, old in enumerate(kept)}
        return tuple(
            StackFrame(renumbered[nodes[i][0]], nodes[i][1], to_ms(cpu.get(i, 0)), to_ms(cuda.get(i, 0)))
            for i in kept
        )
