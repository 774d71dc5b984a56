"""The blocks of memory in a `profile_memory` trace: who allocated each, and who freed it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import inf

from msgspec import Struct

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.intervals import enclosing, sort_by_start
from lt_modprof.profiles.schema import Phase
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import MemoryEvent, Span

_CPU_DEVICE_TYPE = 0


class MemoryBlock(Struct, eq=False, gc=False):
    """The fields from `maker` on are filled in by `locate_blocks`."""

    size: int
    device: int | None
    born: float = -inf  # if it is older than the recording
    born_on: int | None = None  # a thread
    freed: float = inf
    freed_on: int | None = None
    # The innermost spans at those times.
    maker: Span | None = None
    freer: Span | None = None
    phase: Phase = "other"  # in which it was allocated
    saver: Span | None = None  # the backward node that it was kept for


def phase_of(span: Span | None) -> Phase:
    phase: Phase = span.owner.phase if span is not None and span.owner is not None else "other"
    return phase


def memory_events(attribution: Attribution) -> list[MemoryEvent]:
    """On the profile's device, in order. Those between its steps too."""
    on_gpu = attribution.on_gpu
    events = [e for e in attribution.trace.memory if (e.device_type != _CPU_DEVICE_TYPE) == on_gpu]
    # Within one tick of the clock, allocations go first: a free then finds the oldest block at its address.
    sort_by_start(events, lambda event: (-event.size, event.address or 0))
    return events


def find_blocks(events: list[MemoryEvent]) -> list[MemoryBlock]:
    blocks: list[MemoryBlock] = []
    live: dict[tuple[int | None, int | None], list[MemoryBlock]] = defaultdict(list)
    for event in events:
        size, device = event.size, event.device_index
        here = live[device, event.address]
        if size > 0:
            block = MemoryBlock(size, device, event.start, event.thread)
            blocks.append(block)
            here.append(block)
        elif here:
            block = here.pop(0)
            block.freed, block.freed_on = event.start, event.thread
        elif size:
            blocks.append(MemoryBlock(-size, device, freed=event.start, freed_on=event.thread))
    return blocks


def locate_blocks(attribution: Attribution, blocks: Iterable[MemoryBlock]) -> None:
    """Autograd lets go of a saved tensor at the end of the last backward node that needs it.

    That is the node of the first operator that saved it. So no hook is needed to know the saver.
    """
    threads = attribution.trace.threads
    starts = [[span.start for span in spans] for spans in threads]

    def running(thread: int, time: float) -> Span | None:
        begun = bisect_right(starts[thread], time)
        span = threads[thread][begun - 1] if begun else None
        while span is not None and span.end < time:
            span = span.parent
        return span

    for block in blocks:
        if block.born_on is not None:
            block.maker = running(block.born_on, block.born)
            block.phase = phase_of(block.maker)
        if block.freed_on is not None:
            block.freer = running(block.freed_on, block.freed)
        if block.phase in ("forward", "data", "preparation"):
            node = node_around(block.freer)
            if node is not None and node.owner is not None:
                block.saver = node


def node_around(span: Span | None) -> Span | None:
    return span if span is None or span.kind is Kind.NODE else enclosing(span, Kind.NODE)


def forward_calls_around(span: Span | None) -> Iterator[Span]:
    """Innermost first, and each module once."""
    seen: set[str] = set()
    while span is not None and span.owner is not None and span.kind is not Kind.NODE:
        if span.kind is Kind.MODULE and span.owner.phase == "forward" and span.name not in seen:
            seen.add(span.name)
            yield span
        span = span.parent
