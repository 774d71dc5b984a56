"""One-off costs inside a window: compiling, capturing a graph, and first uses of the GPU."""

import re
from collections import Counter, defaultdict

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.autograd import node_name
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.gpu.allocation_calls import allocation_calls, only_fill_the_cache
from lt_modprof.analysis.intervals import Interval, intersect, subtract, union
from lt_modprof.profiles.schema import StartUp
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

_START_UP_CALL = re.compile(r"Launch|Malloc|HostAlloc|ModuleLoad|LibraryLoad|FuncGetAttributes")
_START_UP_NS = 5_000_000


def find_start_ups(
    attribution: Attribution, idle: list[Interval]
) -> tuple[tuple[StartUp, ...], list[Interval]]:
    """Also when they happened."""
    found: list[tuple[int, StartUp, Interval]] = []  # with the step
    compiled_until = attribution.steps.bounds[0][0]
    for span in attribution.of_kind(Kind.COMPILE):
        if span.start >= compiled_until and span.end - span.start >= _START_UP_NS:
            compiled_until = span.end
            duration = to_ms(span.end - span.start)
            compiling = StartUp(module=span.owner.module, op="torch.compile", duration_ms=duration)
            found.append((span.step, compiling, (span.start, span.end)))
    for start, end in attribution.launches.captures:
        if end - start >= _START_UP_NS:
            capture = StartUp(module=None, op="CUDA graph capture", duration_ms=to_ms(end - start))
            found.append((attribution.steps.index(start), capture, (start, end)))
    slow = [call for call in attribution.launches.runtime if call.end - call.start >= _START_UP_NS]
    slow = [call for call in slow if call.owner is not None and _START_UP_CALL.search(call.name)]
    kernel_ns: dict[Span | None, int] = defaultdict(int)
    if slow:
        for event in attribution.launched:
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
            found.append((call.step, start_up, (call.start, call.end)))
    steps_with = Counter(place for _, place in {(step, (each.module, each.op)) for step, each, _ in found})
    most = max(len(attribution.steps) // 2, 1)  # what comes back in most steps is no one-off
    one_offs = [(each, time) for _, each, time in found if steps_with[each.module, each.op] <= most]
    start_ups, times = [each for each, _ in one_offs], [time for _, time in one_offs]
    allocations = allocation_calls(attribution) if idle else []
    if only_fill_the_cache(allocations, len(attribution.steps)):
        filling = subtract(union((call.start, call.end) for call in allocations), union(times))
        # While the GPU is busy, they hold nothing up.
        if idle_ns := sum(end - start for start, end in intersect(filling, idle)):
            name = f"filling the allocator's cache ({len(allocations)} calls)"
            start_ups.append(StartUp(module=None, op=name, duration_ms=to_ms(idle_ns)))
            times += filling
    return tuple(sorted(start_ups, key=lambda each: (-each.duration_ms, each.op))), times
