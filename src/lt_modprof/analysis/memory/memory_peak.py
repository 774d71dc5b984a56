"""The moment at which a window's memory was fullest, and what it consisted of."""

from collections import Counter
from collections.abc import Sequence
from math import inf
from operator import attrgetter

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.intervals import innermost
from lt_modprof.analysis.memory.allocations import MemoryBlock, node_around, phase_of
from lt_modprof.profiles.schema import MemoryKind, MemoryPart, MemoryPeak
from lt_modprof.trace.metadata import ModelState
from lt_modprof.trace.reader import MemoryEvent, Span


def highest_event(events: Sequence[MemoryEvent]) -> MemoryEvent:
    """The last of equals, since more is known of the blocks in a later step."""
    return max(reversed(events), key=attrgetter("total_allocated"))


def blocks_that_bear_on(highest: MemoryEvent, blocks: Sequence[MemoryBlock]) -> list[MemoryBlock]:
    """Those in use at the peak, and those that outlast the window."""
    return [block for block in blocks if block.born <= highest.start < block.freed or block.freed == inf]


def find_peak(
    attribution: Attribution, highest: MemoryEvent, blocks: Sequence[MemoryBlock], state: ModelState | None
) -> MemoryPeak | None:
    if not (total := highest.total_allocated):
        return None
    running, _ = innermost(attribution.trace.threads[highest.thread], highest.start)
    owner = running.owner if running and running.owner else attribution.owners.get(None, "other")
    device, now = highest.device_index, highest.start
    unfreed = [block for block in blocks_that_bear_on(highest, blocks) if block.device == device]
    parts = Counter[MemoryKind]()
    for block in unfreed:
        if block.born <= now and (kind := _kind(block)) != "earlier":
            parts[kind] += block.size
    if state and attribution.on_gpu:  # on a CPU, torch counts only what it allocated while recording
        rows = [row for row in state.modules if row.device == device]
        lasting = Counter[MemoryKind]()
        for block in unfreed:
            if block.freed == inf:
                lasting[_kind(block)] += block.size
        # Of the state at the window's end, what we did not see being allocated was there all along.
        older: dict[MemoryKind, int] = {
            "parameters": sum(row.parameter_bytes + row.buffer_bytes for row in rows),
            "optimizer": sum(row.optimizer_bytes for row in rows) - lasting["optimizer"],
        }
        if not state.gradients_estimated:
            older["gradients"] = sum(row.gradient_bytes for row in rows) - lasting["gradients"]
        for kind, size in older.items():
            parts[kind] += max(min(size, total - parts.total()), 0)
    parts["earlier"] = total - parts.total()
    largest_first = tuple(MemoryPart(kind, size) for kind, size in parts.most_common() if size > 0)
    # Less than nothing is left only if the trace has lost frees.
    is_sound = parts["earlier"] >= 0
    return MemoryPeak(
        bytes=total, module=owner.module, phase=owner.phase, parts=largest_first if is_sound else ()
    )


def _kind(block: MemoryBlock) -> MemoryKind:
    if block.born == -inf:
        return "gradients" if _is_zero_grad(block.freer) else "earlier"
    phase = block.phase
    if block.saver is not None or (phase == "recompute" and phase_of(block.freer) != "recompute"):
        return "activations"
    outlives_backward = node_around(block.maker) and not node_around(block.freer)
    if outlives_backward and phase_of(block.freer) != "communication":
        return "gradients"
    if phase == "optimizer" and block.freed == inf:
        return "optimizer"
    if phase in ("data", "preparation"):
        return "batch"
    return "communication" if phase == "communication" else "temporaries"


def _is_zero_grad(span: Span | None) -> bool:
    while span is not None and "zero_grad" not in span.name:
        span = span.parent
    return span is not None
