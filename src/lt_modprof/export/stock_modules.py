"""The ranges behind torch-tb-profiler's Module view, in the file's own floating-point microseconds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import repeat
from operator import neg

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.owners import Call, call_chain
from lt_modprof.export.outline import Outline
from lt_modprof.profiles.schema import Phase
from lt_modprof.trace.names import OPERATOR_CATEGORIES, Kind
from lt_modprof.trace.reader import Span


@dataclass(eq=False, slots=True)
class Box:
    pid: object
    tid: object
    start: float
    end: float
    module: str = ""
    phase: Phase = "other"

    @classmethod
    def of(cls, outline: Outline, span: Span, module: str = "", phase: Phase = "other") -> "Box":
        label = outline.labels[span.position]
        return cls(
            label.pid, label.tid, outline.starts[span.position], outline.ends[span.position], module, phase
        )


def module_boxes(outline: Outline, attribution: Attribution) -> list[Box]:
    """Outer ranges come before inner ones."""
    if not attribution.owners.calls:
        return []
    steps: dict[int, list[Span]] = defaultdict(list)
    for step in attribution.trace.steps:
        steps[step.thread].append(step)
    boxes: list[Box] = []
    for thread, spans in enumerate(attribution.trace.threads):
        in_file = [span for span in spans if span.owner is not None and span not in attribution.continuations]
        wanted = list(_boxes_of_thread(outline, in_file))
        if wanted:
            known = [step.position for step in steps[thread]] + _in_plugin_tree(outline, spans)
            boxes += _that_nest(wanted, known, outline)
    return boxes


def _in_plugin_tree(outline: Outline, spans: list[Span]) -> list[int]:
    """Their positions."""
    labels, first_operator_kind, always = outline.labels, Kind.NODE, (Kind.FETCH, Kind.COMMUNICATION)
    return [
        span.position
        for span in spans
        if span.kind in always
        or (
            span.kind >= first_operator_kind
            and (labels[span.position].cat or "").lower() in OPERATOR_CATEGORIES
        )
    ]


def _boxes_of_thread(outline: Outline, spans: list[Span]) -> Iterator[Box]:
    """A box for each module call, and for each run of backward nodes below one module."""
    open_boxes: dict[Span | None, list[tuple[Call, Box]]] = defaultdict(list)  # by the span around the nodes
    steps: dict[Span | None, int] = {}
    module_kind, node_kind = Kind.MODULE, Kind.NODE
    for span in spans:
        if span.kind is module_kind and (span.parent is None or span.parent.owner is not span.owner):
            yield Box.of(outline, span, span.name, span.owner.phase)
        if span.kind is not node_kind:
            if span.parent in open_boxes:
                open_boxes[span.parent].clear()
            continue
        current = open_boxes[span.parent]
        if steps.setdefault(span.parent, span.step) != span.step:
            steps[span.parent] = span.step
            current.clear()
        # Inside another node (reentrant checkpointing), that node's modules are open already.
        around: set[Call] = set()
        if span.parent and span.parent.owner and span.parent.owner.phase == "backward":
            around = set(call_chain(span.parent.owner.call))
        calls = [call for call in reversed(call_chain(span.owner.call)) if call not in around]
        shared = 0
        while shared < min(len(calls), len(current)) and current[shared][0] is calls[shared]:
            shared += 1
        del current[shared:]
        for call in calls[shared:]:
            current.append((call, Box.of(outline, span, call.module, "backward")))
            yield current[-1][1]
        for _, box in current:
            box.end = outline.ends[span.position]


def _that_nest(wanted: list[Box], known: list[int], outline: Outline) -> Iterator[Box]:
    """Build the plugin's tree as it will. A module that overruns its parent would crash it, so trim that.

    `known` holds the positions of the events that are in the tree already.
    """
    start_at, end_at = outline.starts.__getitem__, outline.ends.__getitem__
    known.sort(key=end_at, reverse=True)
    known.sort(key=start_at)
    # Outermost first, and of equals ours. The others' triples are made one by one, since they are many.
    ours = sorted((box.start, -box.end, index) for index, box in enumerate(wanted))
    others = zip(map(start_at, known), map(neg, map(end_at, known)), repeat(len(wanted)))
    open_ends: list[float] = []
    for start, minus_end, index in merge(ours, others):
        end = -minus_end
        box = wanted[index] if index < len(wanted) else None
        while open_ends and start >= open_ends[-1]:
            open_ends.pop()
        if open_ends and end > open_ends[-1]:
            if box is None or open_ends[-1] - start < end - open_ends[-1]:
                continue
            end = box.end = open_ends[-1]
        open_ends.append(end)
        if box is not None:
            yield box
