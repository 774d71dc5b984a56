"""Allocations by module, from a `profile_memory` trace."""

from collections import defaultdict
from math import inf

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.intervals import innermost
from lt_modprof.schema import MemoryPeak
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

_CPU_DEVICE_TYPE = 0


def measure_memory(attribution: Attribution) -> tuple[dict[str, list[float]], MemoryPeak | None]:
    """For each module, the bytes its forward allocated and the bytes still held when it returned."""
    steps, threads = attribution.steps, attribution.trace.threads
    events = [
        e for e in attribution.trace.memory if (e.args.device_type != _CPU_DEVICE_TYPE) == attribution.on_gpu
    ]
    # Within one tick of the clock, allocations go first: a free then finds the oldest block at its address.
    events.sort(key=lambda event: (event.start, -(event.args.size or 0), event.args.address or 0))
    events = steps.counted(events)
    if not events:
        return {}, None
    forwards = [span for span in attribution.of_kind(Kind.MODULE) if span.owner.phase == "forward"]
    by_module = {span.name: [0.0, 0.0] for span in forwards}
    for allocation, freed in _lifetimes(events) if forwards else ():
        size = (allocation.args.size or 0) * steps.weights[steps.index(allocation.start)]
        span, _ = innermost(threads[allocation.thread], allocation.start)
        charged: set[str] = set()
        while span is not None and span.owner is not None and span.kind is not Kind.NODE:
            if span.kind is Kind.MODULE and span.owner.phase == "forward" and span.name not in charged:
                charged.add(span.name)
                by_module[span.name][0] += size
                by_module[span.name][1] += size if freed > span.end else 0
            span = span.parent

    highest = max(events, key=lambda event: event.args.total_allocated or 0)
    running, _ = innermost(threads[highest.thread], highest.start)
    owner = running.owner if running and running.owner else attribution.owners.get(None, "other")
    peak = highest.args.total_allocated
    return by_module, MemoryPeak(bytes=peak, module=owner.module, phase=owner.phase) if peak else None


def _lifetimes(events: list[Span]) -> list[tuple[Span, float]]:
    freed_at: dict[Span, float] = {}
    live: dict[int | None, list[Span]] = defaultdict(list)
    for event in events:
        if (event.args.size or 0) > 0:
            freed_at[event] = inf
            live[event.args.address].append(event)
        elif live[event.args.address]:
            freed_at[live[event.args.address].pop(0)] = event.start
    return list(freed_at.items())
