"""Where the host waited for the GPU, whose code that was, and how much idle time it caused."""

import re
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from math import fsum

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.autograd import node_name
from lt_modprof.analysis.gpu import GpuTimeline
from lt_modprof.analysis.intervals import split, start_of, subtract
from lt_modprof.analysis.stacks import Stacks
from lt_modprof.analysis.steps import to_ms
from lt_modprof.schema import Phase, Sync
from lt_modprof.trace import names
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

_BLOCKING = re.compile(
    r"(cuda|hip|cu)((Stream|Event|Device|Ctx)Synchronize|Memcpy(WithStream|[DH]to[DH])?(_v2)?|Free(Host)?)"
)
_TELLING_OPERATORS = ("aten::item", "aten::nonzero")
_AFTER_OVERFLOW_CHECK = ("Optimizer.step#", "aten::_amp_update_scale_")


@dataclass
class _Wait:
    span: Span  # the operator that waited, or the call itself
    start: int
    blocked_ns: int = 0
    library: str | None = None
    idle_ns: float = 0.0  # weighted


def find_syncs(
    attribution: Attribution, stacks: Stacks, runtime: list[Span], timeline: GpuTimeline | None
) -> tuple[Sync, ...]:
    waits = find_waits(attribution, runtime)
    libraries = _Libraries(attribution)
    for wait in waits:
        wait.library = libraries.owner_of(wait.span)
    if timeline:
        _charge_idle(attribution, waits, timeline)
    places: dict[tuple[str | None, Phase, str, str | None, bool], list[_Wait]] = defaultdict(list)
    for wait in waits:
        span = wait.span
        if not _is_timing_fence(span):
            source = wait.library or stacks.source(span.operator or span)
            places[span.owner.module, span.owner.phase, _culprit(span), source, bool(wait.library)].append(
                wait
            )
    weights = attribution.steps.weights
    syncs = []
    for (module, phase, op, source, in_library), found in places.items():
        blocked = fsum(wait.blocked_ns * weights[wait.span.step] for wait in found)
        syncs.append(
            Sync(
                module=module,
                phase=phase,
                op=op,
                source=source,
                count=round(fsum(weights[wait.span.step] for wait in found), 6),
                blocked_ms=to_ms(blocked),
                idle_ms=to_ms(min(fsum(wait.idle_ns for wait in found), blocked)) if timeline else None,
                in_library=in_library,
            )
        )
    return tuple(sorted(syncs, key=lambda sync: -sync.blocked_ms))


def find_waits(attribution: Attribution, runtime: list[Span]) -> list[_Wait]:
    """Only blocking runtime calls count: `aten::item` on a CPU tensor makes none."""
    blocking_names = set(filter(_BLOCKING.fullmatch, {call.name for call in runtime}))
    # Despite its name, an asynchronous copy into pageable memory returns only when it is done.
    pageable = {e.parent for e in attribution.launched if "DtoH" in e.name and "Pageable" in e.name}
    waits: dict[Span, _Wait] = {}
    copying: dict[Span | None, int] = defaultdict(int)
    first_free: Span | None = None  # one `empty_cache()` frees many blocks, and only the first has to wait
    for call in runtime:
        if call.name in blocking_names or call in pageable:
            span = call.parent if call.operator and call.parent else call
            if "Free" in call.name:
                same_run = first_free is not None and first_free.parent is call.parent
                span = first_free = first_free if first_free and same_run else call
            waits.setdefault(span, _Wait(span, call.start)).blocked_ns += call.end - call.start
        elif "Memcpy" in call.name:
            copying[call.parent] += call.end - call.start
        elif "Launch" in call.name:
            first_free = None
    for span, wait in waits.items():
        wait.blocked_ns += copying[span]
    return list(waits.values())


def _charge_idle(attribution: Attribution, waits: list[_Wait], timeline: GpuTimeline) -> None:
    """Without a wait, the host would have been ahead by its length, and that much idle time would go.

    The lead lasts until it is used up, or until a wait that the user cannot remove takes it away.
    """
    starts = [wait.start for wait in waits]
    # The idle time after each wait. Steps repeat, so what precedes the first (index -1) follows the last.
    after: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for gaps, weight in zip(timeline.idle_by_step, attribution.steps.weights, strict=True):
        for gap in subtract(gaps, timeline.stalled) if waits else ():
            for index, ns in split(gap, starts):
                after[index].append((ns, weight))
    if attribution.trace.steps:
        after[len(waits) - 1] += after.pop(-1, [])
    leads: list[tuple[_Wait, int]] = []
    for index, wait in enumerate(waits):
        if wait.library or _is_timing_fence(wait.span):
            leads.clear()
        leads.append((wait, wait.blocked_ns))
        for ns, weight in after[index]:
            while leads and ns:
                cause, lead = leads.pop()
                used = min(lead, ns)
                cause.idle_ns += used * weight
                ns -= used
                if lead > used:
                    leads.append((cause, lead - used))


class _Libraries:
    """Recognises the waits of torch's and Lightning's own code."""

    def __init__(self, attribution: Attribution) -> None:
        self._threads = attribution.trace.threads
        operators = attribution.trace.by_kind[Kind.OPERATOR]
        self._scales_loss = any(span.name == _AFTER_OVERFLOW_CHECK[1] for span in operators)

    def owner_of(self, span: Span) -> str | None:
        around: Span | None = span
        while around is not None and around.kind is not Kind.MODULE:
            if library := names.library_of(around.name):
                return library
            around = around.parent
        if self._is_ddp_timer(span):
            return "DDP's statistics"
        return "GradScaler's overflow check" if self._is_overflow_check(span.operator or span) else None

    def _is_ddp_timer(self, call: Span) -> bool:
        """DDP reads its own events before it calls the model, in the range that holds `training_step` too."""
        if "EventSynchronize" not in call.name or call.parent is None or call.parent.name != names.DDP_RANGE:
            return False
        spans = self._threads[call.thread]
        first, last = (bisect_left(spans, each.start, key=start_of) for each in (call.parent, call))
        return all(span.kind is Kind.RUNTIME or span.start == call.parent.start for span in spans[first:last])

    def _is_overflow_check(self, operator: Span) -> bool:
        """It comes just before the optimizer's step, or before the scale's update if that is skipped."""
        if not self._scales_loss or operator.name != "aten::item" or operator.owner.module is not None:
            return False
        spans = self._threads[operator.thread]
        following = bisect_left(spans, operator.end, key=start_of)
        return following < len(spans) and spans[following].name.startswith(_AFTER_OVERFLOW_CHECK)


def _is_timing_fence(span: Span) -> bool:
    """A device-wide wait outside all operators and modules: the profiler's own, or a benchmark's."""
    device_wide = span.kind is Kind.RUNTIME and ("Device" in span.name or "Ctx" in span.name)
    return device_wide and span.operator is None and span.owner.module is None


def _culprit(span: Span) -> str:
    """The name a user can look for in their code."""
    if span.kind is Kind.RUNTIME:
        return span.name
    outermost = span.operator or span
    current: Span | None = span
    while current is not None and current is not outermost and current.name not in _TELLING_OPERATORS:
        current = current.parent
    return node_name(current or outermost)
