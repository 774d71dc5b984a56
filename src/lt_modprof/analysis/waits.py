"""Where the host was held up: waits for the GPU, and one-off start-up costs."""

import re
from collections import Counter, defaultdict

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.autograd import node_name
from lt_modprof.analysis.intervals import Interval, subtract
from lt_modprof.analysis.stacks import Stacks
from lt_modprof.analysis.steps import to_ms
from lt_modprof.schema import Phase, StartUp, Sync
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

_BLOCKING = re.compile(
    r"(cuda|hip|cu)((Stream|Event|Device|Ctx)Synchronize|Memcpy(WithStream|[DH]to[DH])?(_v2)?)"
)
_TELLING_OPERATORS = ("aten::item", "aten::nonzero")
_START_UP_CALL = re.compile(r"Launch|Malloc|HostAlloc|ModuleLoad|LibraryLoad|FuncGetAttributes")
_START_UP_NS = 5_000_000


def find_syncs(attribution: Attribution, stacks: Stacks, runtime: list[Span]) -> tuple[Sync, ...]:
    """Only blocking runtime calls count: `aten::item` on a CPU tensor makes none."""
    blocking_names = set(filter(_BLOCKING.fullmatch, {call.name for call in runtime}))
    # Despite its name, an asynchronous copy into pageable memory returns only when it is done.
    pageable = {e.parent for e in attribution.launched if "DtoH" in e.name and "Pageable" in e.name}
    blocked: dict[Span, int] = defaultdict(int)  # by the operator that waited
    copying: dict[Span | None, int] = defaultdict(int)
    for call in runtime:
        if call.name in blocking_names or call in pageable:
            if not _is_timing_fence(call):
                blocked[call.parent if call.operator and call.parent else call] += call.end - call.start
        elif "Memcpy" in call.name:
            copying[call.parent] += call.end - call.start
    places: dict[tuple[str | None, Phase, str, str | None], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for span, ns in blocked.items():
        weight = attribution.steps.weights[span.step]
        place = places[
            span.owner.module, span.owner.phase, _culprit(span), stacks.source(span.operator or span)
        ]
        place[0] += weight
        place[1] += (ns + copying[span]) * weight
    syncs = [
        Sync(module=module, phase=phase, op=op, source=source, count=round(count, 6), blocked_ms=to_ms(ns))
        for (module, phase, op, source), (count, ns) in places.items()
    ]
    return tuple(sorted(syncs, key=lambda sync: -sync.blocked_ms))


def _is_timing_fence(call: Span) -> bool:
    """A device-wide wait outside all operators and modules: the profiler's own, or a benchmark's."""
    device_wide = "Device" in call.name or "Ctx" in call.name
    return device_wide and call.operator is None and call.owner.module is None


def _culprit(span: Span) -> str:
    """The name a user can look for in their code."""
    outermost = span.operator or span
    current: Span | None = span
    while current is not None and current is not outermost and current.name not in _TELLING_OPERATORS:
        current = current.parent
    return node_name(current or outermost)


def find_start_ups(
    attribution: Attribution, runtime: list[Span], idle: list[Interval]
) -> tuple[StartUp, ...]:
    found: list[tuple[int, StartUp]] = []  # with the step
    compiled_until = attribution.steps.bounds[0][0]
    for span in attribution.of_kind(Kind.COMPILE):
        if span.start >= compiled_until and span.end - span.start >= _START_UP_NS:
            compiled_until = span.end
            duration = to_ms(span.end - span.start)
            found.append(
                (span.step, StartUp(module=span.owner.module, op="torch.compile", duration_ms=duration))
            )
    slow = {
        call for call in runtime if call.end - call.start >= _START_UP_NS and _START_UP_CALL.search(call.name)
    }
    kernel_ns: dict[Span | None, int] = defaultdict(int)
    for event in attribution.launched if slow else ():
        kernel_ns[event.parent] += event.end - event.start
    for call in slow:
        # A launch also blocks when the queue is full, but then the GPU is busy.
        busy = sum(end - start for start, end in subtract([(call.start, call.end)], idle))
        if busy < (call.end - call.start) / 2:
            start_up = StartUp(
                module=call.owner.module,
                op=f"{call.name} in {node_name(call.operator)}" if call.operator else call.name,
                duration_ms=to_ms(call.end - call.start),
                kernel_ms=to_ms(kernel_ns[call]) or None,
            )
            found.append((call.step, start_up))
    steps_with = Counter(place for _, place in {(step, (each.module, each.op)) for step, each in found})
    most = max(len(attribution.steps) // 2, 1)  # what comes back in most steps is no one-off
    one_offs = [each for _, each in found if steps_with[each.module, each.op] <= most]
    return tuple(sorted(one_offs, key=lambda start_up: (-start_up.duration_ms, start_up.op)))
