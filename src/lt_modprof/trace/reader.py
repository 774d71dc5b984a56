"""Sorts a trace's events into threads, GPU work and steps, on a clock of whole nanoseconds."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import floor
from typing import Any

import msgspec
from msgspec import Struct

from lt_modprof.errors import InputError, NotATrace
from lt_modprof.schema import Run
from lt_modprof.trace import metadata, names
from lt_modprof.trace.content import Content
from lt_modprof.trace.document import Args, Document, Event, exact_times
from lt_modprof.trace.names import Kind

NO_ARGS = Args()
# Past this many microseconds a float no longer holds every nanosecond.
_FLOAT_LIMIT_US = 2**43
_HOST_KINDS = frozenset(kind for kind in Kind if Kind.STEP < kind <= Kind.RUNTIME)
_NEGLIGIBLE_US = 10.0  # shorter bookkeeping calls stay in their operator's own time
_NO_KIND = Kind.IGNORED
_MODULE_KINDS_BEST_FIRST = (Kind.MODULE, Kind.LIGHTNING_MODULE, Kind.TORCH_MODULE)


class KernelShare(Struct, frozen=True):
    """Marks one owner's piece of a compiled graph's kernel."""

    operator: str
    calls: int  # of that operator: 0 for all but its first kernel
    part: float  # of the kernel
    modules: tuple[str | None, ...]  # that share the kernel, if several do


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
    share: KernelShare | None = None


@dataclass
class Trace:
    run: Run
    metadata: metadata.Metadata | None
    origin_us: int = 0  # the file's `ts` at our time zero
    base_ns: int = 0  # the file's `ts` 0, since the Unix epoch
    by_kind: dict[Kind, list[Span]] = field(default_factory=lambda: defaultdict(list))
    threads: list[list[Span]] = field(default_factory=list)  # the host's events, but for steps and frames
    thread_numbers: dict[str, int] = field(default_factory=dict)  # by the file's `tid`
    memory: list[Span] = field(default_factory=list)
    # From a backward node's (thread, start) to the thread of its forward operator.
    flows: dict[tuple[int, int], int] = field(default_factory=dict)
    module_types: dict[str, str] = field(default_factory=dict)
    has_module_paths: bool = False  # as opposed to torch's labels (`Linear_3`), or no modules

    @property
    def steps(self) -> list[Span]:
        return self.by_kind[Kind.STEP]


def read_trace(document: Document[Event], content: Content) -> Trace:
    events = document.events or []
    try:
        described = metadata.decode(document.modprof) if document.modprof else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"its modprof metadata is damaged ({error})") from None
    trace = Trace(_run(document, described), described, base_ns=document.base_ns)
    trace.origin_us = int(next((event.ts for event in events if event.ph == "X" and event.ts), 0))
    stamps = None
    if trace.origin_us > _FLOAT_LIMIT_US and _has_fractions(events):
        stamps = [float(ts - trace.origin_us) if ts is not None else 0.0 for ts in exact_times(content)]
    categories = _sort_events(trace, events, stamps)
    unread = tuple(sorted(filter(names.is_unknown_category, categories)))
    trace.run = msgspec.structs.replace(trace.run, unread_categories=unread)
    if not any(trace.threads):
        if events and all(kind is Kind.IGNORED for kind, spans in trace.by_kind.items() if spans):
            named = f": its events are of {', '.join(unread[:3])}" if unread else ""
            raise NotATrace(f"it is a Chrome trace, but not one of torch.profiler's{named}")
        raise InputError("it holds no torch.profiler events from the host; record with ProfilerActivity.CPU")
    _choose_module_ranges(trace)
    _promote_bare_nodes(trace)
    stopped = max((span.end for span in trace.by_kind[Kind.RECORDING]), default=None)
    for step in trace.steps:
        # A step still open when the profiler stopped can be given any end at all.
        if stopped is not None and step.start < stopped:
            step.end = min(step.end, stopped)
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
            self._trace.thread_numbers[str(key[1])] = number
        return number


def _has_fractions(events: list[Event]) -> bool:
    """Kineto writes fractions for all events or for none, so a sample tells."""
    return any((event.ts or 0) % 1 or (event.dur or 0) % 1 for event in events[:: len(events) // 1000 + 1])


def _sort_events(trace: Trace, events: list[Event], stamps: list[float] | None) -> set[str]:
    """Returns their categories. The hottest loop of all, hence the look-ups that it keeps between events."""
    numbers = _ThreadNumbers(trace)
    known: dict[tuple[str | None, str | None], tuple[Kind, str, list[Span], float]] = {}
    flow_starts: dict[object, int] = {}
    flow_ends: dict[object, tuple[int, int]] = {}
    origin, threads, host_kinds = float(trace.origin_us), trace.threads, _HOST_KINDS
    pid: object = object()
    tid, thread = pid, -1
    for position, event in enumerate(events):
        category, ts, duration = event.cat, event.ts, event.dur
        if category == "ac2g" or ts is None:
            continue
        args = event.args or NO_ARGS
        if args.added:
            continue
        start = floor((stamps[position] if stamps else ts - origin) * 1000.0 + 0.5)
        if event.tid != tid or event.pid != pid:
            pid, tid = event.pid, event.tid
            thread = numbers[pid, tid]
        if event.ph == "X":
            if duration is None or duration < 0.0:
                continue
            if (found := known.get((category, event.name))) is None:
                kind = names.classify(category or "", event.name or "")
                least_us = (
                    _NEGLIGIBLE_US if kind is Kind.RUNTIME and names.is_bookkeeping(event.name or "") else 0.0
                )
                found = known[category, event.name] = (kind, event.name or "", trace.by_kind[kind], least_us)
            kind, name, of_kind, least_us = found
            if duration < least_us:
                continue
            span = Span(start, start + floor(duration * 1000.0 + 0.5), kind, name, args, thread, position)
            of_kind.append(span)
            if kind in host_kinds:
                threads[thread].append(span)
        elif event.name == "[memory]":
            trace.memory.append(Span(start, start, _NO_KIND, "", args, thread))
        elif category == "fwdbwd" and event.ph == "s":
            flow_starts[event.id] = thread
        elif category == "fwdbwd":
            flow_ends[event.id] = (thread, start)
    trace.flows = {end: flow_starts[flow] for flow, end in flow_ends.items() if flow in flow_starts}
    return {category or "" for category, _ in known}


def _choose_module_ranges(trace: Trace) -> None:
    """Keep one family of module ranges, as `Kind.MODULE` under the modules' names."""
    families = [family for kind in _MODULE_KINDS_BEST_FIRST if (family := trace.by_kind.pop(kind, None))]
    if not families:
        return
    if unwanted := {span for family in families[1:] for span in family}:
        trace.threads = [[span for span in spans if span not in unwanted] for spans in trace.threads]
    trace.has_module_paths = families[0][0].kind is not Kind.TORCH_MODULE
    trace.by_kind[Kind.MODULE] = sorted(families[0], key=lambda span: span.start)
    for span in trace.by_kind[Kind.MODULE]:
        span.name, module_type = names.module_of(span.kind, span.name)
        span.kind = Kind.MODULE
        trace.module_types[span.name] = module_type


def _promote_bare_nodes(trace: Trace) -> None:
    if trace.by_kind[Kind.NODE]:
        return
    operators = trace.by_kind[Kind.OPERATOR]
    bare = set(filter(names.is_bare_node, {span.name for span in operators}))
    trace.by_kind[Kind.NODE] = [span for span in operators if span.name in bare]
    trace.by_kind[Kind.OPERATOR] = [span for span in operators if span.name not in bare]
    for span in trace.by_kind[Kind.NODE]:
        span.kind = Kind.NODE
