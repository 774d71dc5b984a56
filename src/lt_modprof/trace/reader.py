"""Sorts a trace's events into threads, GPU work and steps, on a clock of whole nanoseconds."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from math import floor
from typing import Any

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from lt_modprof.errors import InputError, NotATrace
from lt_modprof.profiles.schema import Run
from lt_modprof.trace import metadata, names
from lt_modprof.trace.document import Args, Document, Event, Piece, exact_times
from lt_modprof.trace.names import Kind

NO_ARGS = Args()
# Past this many microseconds a float no longer holds every nanosecond.
_FLOAT_LIMIT_US = 2**43
_NEGLIGIBLE_US = 10.0  # shorter bookkeeping calls stay in their operator's own time
_MODULE_KINDS_BEST_FIRST = (Kind.MODULE, Kind.LIGHTNING_MODULE, Kind.TORCH_MODULE)


class KernelShare(Struct, frozen=True):
    """Marks one owner's piece of a compiled graph's kernel."""

    operator: str
    calls: int  # of that operator: 0 for all but its first kernel
    part: float  # of the kernel
    modules: tuple[str | None, ...]  # that share the kernel, if several do


class Span(Struct, eq=False, gc=False):
    """An event with a duration. The fields from `parent` on are filled in by the analysis.

    Spans form no cycles. Without the collector they are smaller, and their fields much quicker to set.
    """

    start: int
    end: int
    kind: Kind
    name: str
    args: Args = NO_ARGS  # kept only where the analysis reads them, to save memory
    thread: int = -1
    position: int = -1  # in the file's event list
    external_id: int | None = None
    correlation: int | None = None  # equal for a runtime call and the GPU events that it launched
    parent: "Span | None" = None
    self_ns: int = 0
    step: int = 0
    owner: Any = None  # an analysis.owners.Owner
    operator: "Span | None" = None  # the outermost operator or backward node around it, if not itself
    forward: "Span | None" = None  # of a backward node: the operator that made it
    share: KernelShare | None = None
    doubt_ns: int | None = None  # only of a GPU event that stands in for a lost one: how far off it could be


class MemoryEvent(Struct, gc=False, eq=False):
    """An allocation, or with a negative size a free."""

    start: int
    thread: int
    size: int
    address: int | None
    total_allocated: int
    device_type: int | None
    device_index: int | None


class Trace(Struct):
    run: Run
    metadata: metadata.Metadata | None
    origin_us: int = 0  # the file's `ts` at our time zero
    base_ns: int = 0  # the file's `ts` 0, since the Unix epoch
    event_count: int = 0
    by_kind: dict[Kind, list[Span]] = field(default_factory=lambda: defaultdict(list))
    threads: list[list[Span]] = field(default_factory=list)  # the host's events, but for steps and frames
    thread_numbers: dict[str, int] = field(default_factory=dict)  # by the file's `tid`
    memory: list[MemoryEvent] = field(default_factory=list)
    # From a backward node's (thread, start) to the thread of its forward operator.
    flows: dict[tuple[int, int], int] = field(default_factory=dict)
    module_types: dict[str, str] = field(default_factory=dict)
    has_module_paths: bool = False  # as opposed to torch's labels (`Linear_3`), or no modules
    # These three save the analysis from walking all spans to find a few, or none.
    names: set[str] = field(default_factory=set)  # of the spans on `threads`, and maybe others
    numbered: list[Span] = field(default_factory=list)  # those with autograd's numbers, in the file's order
    has_shapes: bool = False

    @property
    def steps(self) -> list[Span]:
        return self.by_kind[Kind.STEP]

    def numbered_of(self, kind: Kind) -> list[Span]:
        return [span for span in self.numbered if span.kind is kind]


def read_trace(pieces: Iterator[Piece]) -> Trace:
    """It empties each piece's list of events."""
    trace = Trace(Run(), None)
    trace.origin_us, pieces = _find_origin(pieces)
    sorter = _Sorter(trace)
    for piece in pieces:
        sorter.add(piece)
    categories, document = sorter.finish(), piece.document
    try:
        trace.metadata = metadata.decode(document.modprof) if document.modprof else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"its modprof metadata is damaged ({error})") from None
    trace.base_ns = document.base_ns
    unread = tuple(sorted(filter(names.is_unknown_category, categories)))
    trace.run = replace(_run(document, trace.metadata), unread_categories=unread)
    if not any(trace.threads):
        if trace.event_count and all(kind is Kind.IGNORED for kind, spans in trace.by_kind.items() if spans):
            named = f": its events are of {', '.join(unread[:3])}" if unread else ""
            raise NotATrace(f"it is a Chrome trace, but not one of torch.profiler's{named}")
        raise InputError("it holds no torch.profiler events from the host; record with ProfilerActivity.CPU")
    _choose_module_ranges(trace)
    _promote_bare_nodes(trace)
    _name_copies(trace)
    stopped = max((span.end for span in trace.by_kind[Kind.RECORDING]), default=None)
    for step in trace.steps:
        # A step still open when the profiler stopped can be given any end at all.
        if stopped is not None and step.start < stopped:
            step.end = min(step.end, stopped)
    trace.steps.sort(key=lambda step: (step.start, step.end))
    return trace


def _find_origin(pieces: Iterator[Piece]) -> tuple[int, Iterator[Piece]]:
    """The first start of an event with a duration, and all the pieces."""
    seen = []
    for piece in pieces:
        seen.append(piece)
        for event in piece.events or ():
            if event.ph == "X" and event.ts:
                return int(event.ts), chain(seen, pieces)
    return 0, iter(seen)


def _run(document: Document[Event], described: metadata.Metadata | None) -> Run:
    run = described.run if described else Run()
    if described is None and document.distributed:
        run = Run(rank=document.distributed.rank, world_size=max(document.distributed.world_size, 1))
    if run.gpu is None and document.gpus:
        run = replace(run, gpu=document.gpus[0].name or None)
    extras = tuple(
        name for name in ("with_stack", "record_shapes", "profile_memory") if getattr(document, name)
    )
    return replace(run, extras=extras)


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


class _Sorter:
    """Turns events into the trace's spans, and keeps nothing that holds on to a piece's text."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._numbers = _ThreadNumbers(trace)
        # By category and name: its kind, one copy of the name, its list, whether it is the host's, and the
        # least duration that counts.
        self._known: dict[str | None, dict[str | None, tuple[Kind, str, list[Span], bool, float]]] = (
            defaultdict(dict)
        )
        self._texts: dict[bytes, Raw] = {}
        self._flow_starts: dict[object, int] = {}
        self._flow_ends: dict[object, tuple[int, int]] = {}

    def add(self, piece: Piece) -> None:
        """The hottest loop of all, hence the look-ups that it keeps between events."""
        trace, known, events = self._trace, self._known, piece.events or []
        origin, is_far, exact = trace.origin_us, trace.origin_us > _FLOAT_LIMIT_US, None
        pid: object = object()
        tid, thread, of_thread = pid, -1, list[Span]()
        for position, event in enumerate(events, trace.event_count):
            category, ts = event.cat, event.ts
            if category == "ac2g" or ts is None:
                continue
            args = event.args or NO_ARGS
            if args.added:
                continue
            if type(ts) is int:
                start = (ts - origin) * 1000
            elif is_far:
                exact = exact or exact_times(piece.text)
                start = floor(float((exact[position - trace.event_count] or 0) - origin) * 1000.0 + 0.5)
            else:
                start = floor((ts - origin) * 1000.0 + 0.5)
            if event.tid != tid or event.pid != pid:
                pid, tid = event.pid, event.tid
                thread = self._numbers[pid, tid]
                of_thread = trace.threads[thread]
            if event.ph != "X":
                self._add_instant(event, args, start, thread)
                continue
            duration = event.dur
            if duration is None or duration < 0.0:
                continue
            kind, name, of_kind, is_hosts, least_us = known[category].get(event.name) or self._learn(event)
            if duration < least_us:
                continue
            end = start + floor(duration * 1000.0 + 0.5)
            span = Span(start, end, kind, name, NO_ARGS, thread, position, args.external_id, args.correlation)
            if args.sequence is not None:
                span.args = args
                trace.numbered.append(span)
            if args.dims:
                span.args = self._with_own_texts(args)
            elif args.copy_kind is not None:
                span.args = args
            of_kind.append(span)
            if is_hosts:
                of_thread.append(span)
        trace.event_count += len(events)
        # Freed now, their memory goes to the next piece's events, and the spans' numbers lie side by side.
        events.clear()

    def finish(self) -> set[str]:
        """Returns the events' categories."""
        self._trace.has_shapes = bool(self._texts)
        starts = self._flow_starts
        self._trace.flows = {end: starts[flow] for flow, end in self._flow_ends.items() if flow in starts}
        return {category or "" for category in self._known}

    def _learn(self, event: Event) -> tuple[Kind, str, list[Span], bool, float]:
        name = event.name or ""
        kind = names.classify(event.cat or "", name)
        least_us = _NEGLIGIBLE_US if kind is Kind.RUNTIME and names.is_bookkeeping(name) else 0.0
        is_hosts = Kind.STEP < kind <= Kind.RUNTIME
        found = kind, name, self._trace.by_kind[kind], is_hosts, least_us
        self._known[event.cat][event.name] = found
        if is_hosts:
            self._trace.names.add(name)
        return found

    def _add_instant(self, event: Event, args: Args, start: int, thread: int) -> None:
        if event.name == "[memory]":
            size, total = args.size or 0, args.total_allocated or 0
            self._trace.memory.append(
                MemoryEvent(start, thread, size, args.address, total, args.device_type, args.device_index)
            )
        elif event.cat == "fwdbwd" and event.ph == "s":
            self._flow_starts[event.id] = thread
        elif event.cat == "fwdbwd":
            self._flow_ends[event.id] = (thread, start)

    def _with_own_texts(self, args: Args) -> Args:
        """A `Raw` is a view of the whole piece."""
        views = args.dims, args.types, args.strides, args.concrete_inputs
        dims, types, strides, values = map(self._shared, views)
        return replace(args, dims=dims, types=types, strides=strides, concrete_inputs=values)

    def _shared(self, view: Raw) -> Raw:
        text = bytes(view)
        if text not in self._texts:
            self._texts[text] = Raw(text)
        return self._texts[text]


def _choose_module_ranges(trace: Trace) -> None:
    """Keep one family of module ranges, as `Kind.MODULE` under the modules' names."""
    popped = [trace.by_kind.pop(kind, []) for kind in _MODULE_KINDS_BEST_FIRST]
    families = [family for family in popped if family]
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
    trace.names.update(trace.module_types)


def _name_copies(trace: Trace) -> None:
    """ROCm makes small copies with a kernel, and then calls them DtoD. Their calls tell the direction."""
    if not any(name.startswith("hipMemcpy") for name in trace.names):
        return
    calls = (call for call in trace.by_kind[Kind.RUNTIME] if call.name.startswith("hipMemcpy"))
    true_names = {call.correlation: names.copy_made_by(call.name, call.args.copy_kind) for call in calls}
    true_names.pop(None, None)
    for event in trace.by_kind[Kind.GPU]:
        name = true_names.get(event.correlation)
        if name and event.name.startswith("Memcpy DtoD"):
            event.name = name


def _promote_bare_nodes(trace: Trace) -> None:
    if trace.by_kind[Kind.NODE]:
        return
    operators = trace.by_kind[Kind.OPERATOR]
    bare = set(filter(names.is_bare_node, trace.names))
    trace.by_kind[Kind.NODE] = [span for span in operators if span.name in bare]
    trace.by_kind[Kind.OPERATOR] = [span for span in operators if span.name not in bare]
    for span in trace.by_kind[Kind.NODE]:
        span.kind = Kind.NODE
