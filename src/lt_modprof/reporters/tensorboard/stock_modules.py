"""The ranges behind torch-tb-profiler's Module view, in the file's own floating-point microseconds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.owners import Call
from lt_modprof.reporters.tensorboard.outline import Outline
from lt_modprof.schema import Phase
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
            label.pid, label.tid, outline.starts[span.position], outline.end(span.position), module, phase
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
        wanted = list(_boxes_of_thread(outline, [span for span in spans if span.owner is not None]))
        if wanted:
            known = steps[thread] + [span for span in spans if _is_in_plugin_tree(outline, span)]
            boxes += _that_nest(wanted, [span.position for span in known], outline)
    return boxes


def _is_in_plugin_tree(outline: Outline, span: Span) -> bool:
    is_operator = (
        outline.labels[span.position].cat or ""
    ).lower() in OPERATOR_CATEGORIES and span.kind >= Kind.NODE
    return is_operator or span.kind in (Kind.FETCH, Kind.COMMUNICATION)


def _boxes_of_thread(outline: Outline, spans: list[Span]) -> Iterator[Box]:
    """A box for each module call, and for each run of backward nodes below one module."""
    open_boxes: dict[Span | None, list[tuple[Call, Box]]] = defaultdict(list)  # by the span around the nodes
    steps: dict[Span | None, int] = {}
    for span in spans:
        if span.kind is Kind.MODULE and (span.parent is None or span.parent.owner is not span.owner):
            yield Box.of(outline, span, span.name, span.owner.phase)
        if span.kind is not Kind.NODE:
            if span.parent in open_boxes:
                open_boxes[span.parent].clear()
            continue
        current = open_boxes[span.parent]
        if steps.setdefault(span.parent, span.step) != span.step:
            steps[span.parent] = span.step
            current.clear()
        # Inside another node (reentrant checkpointing), that node's modules are open already.
        around = (
            set(_callers(span.parent.owner.call))
            if span.parent and span.parent.owner.phase == "backward"
            else ()
        )
        calls = [call for call in _callers(span.owner.call) if call not in around]
        shared = 0
        while shared < min(len(calls), len(current)) and current[shared][0] is calls[shared]:
            shared += 1
        del current[shared:]
        for call in calls[shared:]:
            current.append((call, Box.of(outline, span, call.module, "backward")))
            yield current[-1][1]
        for _, box in current:
            box.end = outline.end(span.position)


def _callers(call: Call | None) -> list[Call]:
    """Outermost first."""
    chain = []
    while call is not None:
        chain.append(call)
        call = call.caller
    return chain[::-1]


def _that_nest(wanted: list[Box], known: list[int], outline: Outline) -> Iterator[Box]:
    """Build the plugin's tree as it will. A module that overruns its parent would crash it, so trim that.

    `known` holds the positions of the events that are in the tree already.
    """
    wanted.sort(key=lambda box: (box.start, -box.end))
    known.sort(key=outline.end, reverse=True)
    known.sort(key=outline.starts.__getitem__)
    ours = ((box.start, box.end, box) for box in wanted)
    others = ((outline.starts[position], outline.end(position), None) for position in known)
    open_ends: list[float] = []
    for start, end, box in merge(ours, others, key=lambda each: (each[0], -each[1])):
        while open_ends and start >= open_ends[-1]:
            open_ends.pop()
        if open_ends and end > open_ends[-1]:
            if box is None or open_ends[-1] - start < end - open_ends[-1]:
                continue
            end = box.end = open_ends[-1]
        open_ends.append(end)
        if box is not None:
            yield box
