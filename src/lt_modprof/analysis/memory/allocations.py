"""The blocks of memory in a `profile_memory` trace: who allocated each, and who freed it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.intervals import enclosing, start_of
from lt_modprof.profiles.schema import Phase
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import MemoryEvent, Span

_CPU_DEVICE_TYPE = 0


@dataclass(eq=False, slots=True)
class MemoryBlock:
    size: int
    device: int | None
    phase: Phase = "other"  # in which it was allocated
    born: float = -inf  # if it is older than the recording
    freed: float = inf
    # The innermost spans at those times.
    maker: Span | None = None
    freer: Span | None = None
    saver: Span | None = None  # the backward node that it was kept for


def phase_of(span: Span | None) -> Phase:
    phase: Phase = span.owner.phase if span is not None and span.owner is not None else "other"
    return phase


def memory_events(attribution: Attribution) -> list[MemoryEvent]:
    """On the profile's device, in order. Those between its steps too."""
    on_gpu = attribution.on_gpu
    events = [e for e in attribution.trace.memory if (e.device_type != _CPU_DEVICE_TYPE) == on_gpu]
    # Within one tick of the clock, allocations go first: a free then finds the oldest block at its address.
    events.sort(key=lambda event: (event.start, -event.size, event.address or 0))
    return events


def find_blocks(attribution: Attribution, events: list[MemoryEvent]) -> list[MemoryBlock]:
    """Autograd lets go of a saved tensor at the end of the last backward node that needs it.

    That is the node of the first operator that saved it. So no hook is needed to know the saver.
    """
    blocks: list[MemoryBlock] = []
    live: dict[tuple[int | None, int | None], list[MemoryBlock]] = defaultdict(list)
    for event, span in zip(events, _running_at(attribution, events), strict=True):
        size, device = event.size, event.device_index
        here = live[device, event.address]
        if size > 0:
            block = MemoryBlock(size, device, phase_of(span), event.start, maker=span)
            blocks.append(block)
            here.append(block)
        elif here:
            block = here.pop(0)
            block.freed, block.freer = event.start, span
            if (
                block.phase in ("forward", "data", "preparation")
                and (node := node_around(span))
                and node.owner is not None
            ):
                block.saver = node
        elif size:
            blocks.append(MemoryBlock(-size, device, freed=event.start, freer=span))
    return blocks


def _running_at(attribution: Attribution, events: list[MemoryEvent]) -> Iterator[Span | None]:
    """The innermost span at each event. They are in order, so each thread is walked once."""
    threads = attribution.trace.threads
    starts = [[*map(start_of, spans), inf] for spans in threads]
    begun = [0] * len(threads)
    for event in events:
        time, thread = event.start, event.thread
        index, of_thread = begun[thread], starts[thread]
        while of_thread[index] <= time:
            index += 1
        begun[thread] = index
        span = threads[thread][index - 1] if index else None
        while span is not None and span.end < time:
            span = span.parent
        yield span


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
