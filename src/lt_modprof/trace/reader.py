"""Sorts a trace's events into threads, GPU work and steps, on a clock of whole nanoseconds."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from lt_modprof.errors import InputError
from lt_modprof.model import Run
from lt_modprof.trace import metadata, names
from lt_modprof.trace.content import Content
from lt_modprof.trace.document import Args, Document, Event, exact_times
from lt_modprof.trace.names import Kind

NO_ARGS = Args()
# Past this many microseconds a float no longer holds every nanosecond.
_FLOAT_LIMIT_US = 2**43
_FRACTIONAL_STAMP = re.compile(rb'"ts"\s*:\s*"?\d{13,}\.\d')
_MODULE_KINDS_BEST_FIRST = (Kind.MODULE, Kind.LIGHTNING_MODULE, Kind.TORCH_MODULE)


class Span(Struct, eq=False):
    """An event with a duration. The fields from `parent` on are filled in by the analysis."""

    start: int
    end: int
    kind: Kind
    name: str
    args: Args = NO_ARGS
    thread: int = -1
    position: int = -1  # in the file's event list
    parent: "Span | None" = None
    self_ns: int = 0
    step: int = 0
    owner: Any = None  # an analysis.owners.Owner
    operator: "Span | None" = None  # the outermost operator or backward node around it, if not itself
    forward: "Span | None" = None  # of a backward node: the operator that made it


@dataclass
class Trace:
    run: Run
    metadata: metadata.Metadata | None
    with_flops: bool
    origin_us: int = 0  # the file's `ts` at our time zero
    end: int | None = None  # when the profiler stopped
    threads: list[list[Span]] = field(default_factory=list)
    frames: list[list[Span]] = field(default_factory=list)  # Python calls, by thread
    steps: list[Span] = field(default_factory=list)
    gpu: list[Span] = field(default_factory=list)
    memory: list[Span] = field(default_factory=list)
    # From a backward node's (thread, start) to the thread of its forward operator.
    flows: dict[tuple[int, int], int] = field(default_factory=dict)
    module_types: dict[str, str] = field(default_factory=dict)
    has_module_paths: bool = False  # as opposed to torch's labels (`Linear_3`), or no modules


def read_trace(document: Document[Event], content: Content) -> Trace:
    events = document.events or []
    try:
        described = metadata.decode(document.modprof) if document.modprof else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"its modprof metadata is damaged ({error})") from None
    trace = Trace(_run(document, described), described, bool(document.with_flops))
    trace.origin_us = int(min((e.ts for e in events if e.ph == "X" and e.ts), default=0))
    stamps = None
    if trace.origin_us > _FLOAT_LIMIT_US and _FRACTIONAL_STAMP.search(content):
        stamps = [float(ts - trace.origin_us) if ts is not None else 0.0 for ts in exact_times(content)]
    _sort_events(trace, events, stamps)
    if not any(trace.threads):
        raise InputError("it holds no torch.profiler events from the host; record with ProfilerActivity.CPU")
    _choose_module_ranges(trace)
    _promote_bare_nodes(trace)
    for step in trace.steps:
        # A step still open when the profiler stopped can be given any end at all.
        if trace.end is not None and step.start < trace.end:
            step.end = min(step.end, trace.end)
    trace.steps.sort(key=lambda step: (step.start, step.end))
    return trace


def _run(document: Document[Event], described: metadata.Metadata | None) -> Run:
    run = described.run if described else Run()
    if described is None and document.distributed:
        run = Run(rank=document.distributed.rank, world_size=max(document.distributed.world_size, 1))
    if run.gpu is None and document.gpus:
        run = msgspec.structs.replace(run, gpu=document.gpus[0].name or None)
    extras = tuple(
        name for name in ("with_stack", "record_shapes", "profile_memory") if getattr(document, name)
    )
    return msgspec.structs.replace(run, extras=extras)


class _ThreadNumbers(dict[tuple[object, object], int]):
    """Numbers threads in order of appearance. One file may write an id both as text and as a number."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_text: dict[str, int] = {}

    def __missing__(self, key: tuple[object, object]) -> int:
        number = self[key] = self._by_text.setdefault(f"{key[0]}/{key[1]}", len(self._by_text))
        if number == len(self._trace.threads):
            self._trace.threads.append([])
            self._trace.frames.append([])
        return number


def _sort_events(trace: Trace, events: list[Event], stamps: list[float] | None) -> None:
    numbers = _ThreadNumbers(trace)
    known: dict[tuple[str | None, str | None], tuple[Kind, str]] = {}
    flow_starts: dict[object, int] = {}
    flow_ends: dict[object, tuple[int, int]] = {}
    origin, threads = float(trace.origin_us), trace.threads
    last_host_kind, step_kind = Kind.RUNTIME, Kind.STEP
    for position, event in enumerate(events):
        complete = event.ph == "X"
        if not (complete or event.cat == "fwdbwd" or event.name == "[memory]") or event.ts is None:
            continue
        args = event.args or NO_ARGS
        if args.added:
            continue
        start = round((stamps[position] if stamps else event.ts - origin) * 1000)
        thread = numbers[event.pid, event.tid]
        if not complete:
            if event.name == "[memory]":
                trace.memory.append(Span(start, start, Kind.IGNORED, "", args, thread))
            elif event.ph == "s":
                flow_starts[event.id] = thread
            else:
                flow_ends[event.id] = (thread, start)
            continue
        if event.dur is None or event.dur < 0:
            continue
        key = (event.cat, event.name)
        if key not in known:
            known[key] = (names.classify(event.cat or "", event.name or ""), event.name or "")
        kind, name = known[key]
        span = Span(start, start + round(event.dur * 1000), kind, name, args, thread, position)
        if kind is step_kind:
            trace.steps.append(span)
        elif kind <= last_host_kind:
            threads[thread].append(span)
        elif kind is Kind.GPU:
            trace.gpu.append(span)
        elif kind is Kind.FRAME:
            trace.frames[thread].append(span)
        elif kind is Kind.RECORDING:
            trace.end = max(span.end, trace.end or span.end)
    trace.flows = {end: flow_starts[flow] for flow, end in flow_ends.items() if flow in flow_starts}


def _choose_module_ranges(trace: Trace) -> None:
    """Keep one family of module ranges, as `Kind.MODULE` under the modules' names."""
    low, high = Kind.MODULE, Kind.TORCH_MODULE
    ranges = [span for spans in trace.threads for span in spans if low <= span.kind <= high]
    present = {span.kind for span in ranges}
    best = next((kind for kind in _MODULE_KINDS_BEST_FIRST if kind in present), None)
    trace.has_module_paths = best in (Kind.MODULE, Kind.LIGHTNING_MODULE)
    if len(present) > 1:
        trace.threads = [
            [span for span in spans if span.kind is best or not low <= span.kind <= high]
            for spans in trace.threads
        ]
    for span in sorted((span for span in ranges if span.kind is best), key=lambda span: span.start):
        span.name, module_type = names.module_of(span.kind, span.name)
        span.kind = Kind.MODULE
        trace.module_types[span.name] = module_type


def _promote_bare_nodes(trace: Trace) -> None:
    node = Kind.NODE
    if any(span.kind is node for spans in trace.threads for span in spans):
        return
    bare = set(filter(names.is_bare_node, {span.name for spans in trace.threads for span in spans}))
    for spans in trace.threads if bare else ():
        for span in spans:
            if span.kind is Kind.OPERATOR and span.name in bare:
                span.kind = node
