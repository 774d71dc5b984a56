"""The ranges behind torch-tb-profiler's Module view, in the file's own floating-point microseconds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.owners import Call
from lt_modprof.schema import Phase
from lt_modprof.trace.document import Event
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
    def of(cls, event: Event, module: str = "", phase: Phase = "other") -> "Box":
        start = event.ts or 0.0
        return cls(event.pid, event.tid, start, start + (event.dur or 0.0), module, phase)


def module_boxes(events: list[Event], attribution: Attribution) -> list[Box]:
    """Outer ranges come before inner ones."""
    if not attribution.owners.calls:
        return []
    steps: dict[int, list[Span]] = defaultdict(list)
    for step in attribution.trace.steps:
        steps[step.thread].append(step)
    boxes: list[Box] = []
    for thread, spans in enumerate(attribution.trace.threads):
        wanted = list(_boxes_of_thread(events, [span for span in spans if span.owner is not None]))
        if wanted:
            known = steps[thread] + [span for span in spans if _is_in_plugin_tree(events, span)]
            boxes += _that_nest(wanted, [Box.of(events[span.position]) for span in known])
    return boxes


def _is_in_plugin_tree(events: list[Event], span: Span) -> bool:
    is_operator = (events[span.position].cat or "").lower() in OPERATOR_CATEGORIES and span.kind >= Kind.NODE
    return is_operator or span.kind in (Kind.FETCH, Kind.COMMUNICATION)


def _boxes_of_thread(events: list[Event], spans: list[Span]) -> Iterator[Box]:
    """A box for each module call, and for each run of backward nodes below one module."""
    open_boxes: dict[Span | None, list[tuple[Call, Box]]] = defaultdict(list)  # by the span around the nodes
    steps: dict[Span | None, int] = {}
    for span in spans:
        if span.kind is Kind.MODULE and (span.parent is None or span.parent.owner is not span.owner):
            yield Box.of(events[span.position], span.name, span.owner.phase)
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
            current.append((call, Box.of(events[span.position], call.module, "backward")))
            yield current[-1][1]
        for _, box in current:
            box.end = Box.of(events[span.position]).end


def _callers(call: Call | None) -> list[Call]:
    """Outermost first."""
    chain = []
    while call is not None:
        chain.append(call)
        call = call.caller
    return chain[::-1]


def _that_nest(wanted: list[Box], known: list[Box]) -> Iterator[Box]:
    """Build the plugin's tree as it will. A module that overruns its parent would crash it, so trim that."""
    ours = set(wanted)
    stack: list[Box] = []
    for box in sorted(wanted + known, key=lambda box: (box.start, -box.end)):
        while stack and box.start >= stack[-1].end:
            stack.pop()
        if stack and box.end > stack[-1].end:
            if box not in ours or stack[-1].end - box.start < box.end - stack[-1].end:
                continue
            box.end = stack[-1].end
        stack.append(box)
        if box in ours:
            yield box
