"""The blocks of memory in a `profile_memory` trace: who allocated each, and who freed it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.intervals import enclosing, innermost
from lt_modprof.schema import Phase
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import MemoryEvent, Span

_CPU_DEVICE_TYPE = 0


@dataclass(eq=False, slots=True)
class Block:
    size: int
    device: int | None
    born: float = -inf  # if it is older than the recording
    freed: float = inf
    # The innermost spans at those times.
    maker: Span | None = None
    freer: Span | None = None
    saver: Span | None = None  # the backward node that it was kept for

    @property
    def phase(self) -> Phase:
        return phase_of(self.maker)


def phase_of(span: Span | None) -> Phase:
    phase: Phase = span.owner.phase if span is not None and span.owner is not None else "other"
    return phase


def memory_events(attribution: Attribution) -> list[MemoryEvent]:
    """On the profile's device, in order. Those between its steps too."""
    events = [
        e for e in attribution.trace.memory if (e.device_type != _CPU_DEVICE_TYPE) == attribution.on_gpu
    ]
    # Within one tick of the clock, allocations go first: a free then finds the oldest block at its address.
    events.sort(key=lambda event: (event.start, -event.size, event.address or 0))
    return events


def find_blocks(attribution: Attribution, events: list[MemoryEvent]) -> list[Block]:
    """Autograd lets go of a saved tensor at the end of the last backward node that needs it.

    That is the node of the first operator that saved it. So no hook is needed to know the saver.
    """
    blocks: list[Block] = []
    live: dict[tuple[int | None, int | None], list[Block]] = defaultdict(list)
    for event in events:
        size, device = event.size, event.device_index
        span, _ = innermost(attribution.trace.threads[event.thread], event.start)
        here = live[device, event.address]
        if size > 0:
            blocks.append(Block(size, device, born=event.start, maker=span))
            here.append(blocks[-1])
        elif here:
            block = here.pop(0)
            block.freed, block.freer = event.start, span
            if block.phase in ("forward", "data") and (node := node_around(span)) and node.owner is not None:
                block.saver = node
        elif size:
            blocks.append(Block(-size, device, freed=event.start, freer=span))
    return blocks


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
