"""Where the host waited for the GPU, whose code that was, and how much idle time it caused."""

import re
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property
from itertools import islice
from math import fsum

from msgspec import Struct, field

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.autograd import node_name
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.gpu.timeline import GpuTimeline
from lt_modprof.analysis.intervals import Interval, split, start_of
from lt_modprof.analysis.tables.call_stacks import Stacks
from lt_modprof.profiles.schema import Phase, Sync
from lt_modprof.trace import names
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

_VENDOR_OPERATOR = re.compile(r"aten::(\w*(cudnn|miopen)|convolution_backward)")
_TELLING_OPERATORS = ("aten::item", "aten::nonzero")
_AFTER_OVERFLOW_CHECK = ("Optimizer.step#", "aten::_amp_update_scale_")
_LOOKING_UP = ("aten::select", "aten::item")
_COPYING_GRADIENTS = "torch.distributed.ddp.reducer::"
NAN_FILTER = "Hugging Face's check for NaN"
# It is a line in the Trainer's loop, around which no range can be put. These are its outermost operators.
_NAN_FILTER_OPERATORS = ["aten::isnan", "aten::is_nonzero", "aten::isinf", "aten::is_nonzero", "aten::add"]


class Wait(Struct, eq=False):
    span: Span  # the operator that waited, or the call itself
    calls: list[Span] = field(default_factory=list)  # those that blocked
    blocked_ns: int = 0
    copies: list[Span] = field(default_factory=list)  # on the GPU
    library: str | None = None
    source: str | None = None
    is_closing: bool = False  # the profiler's own, as it stops
    idle: list[Interval] = field(default_factory=list)  # what it caused
    idle_ns: float = 0.0  # weighted

    @property
    def is_removable(self) -> bool:
        """By the user, in their own code or with an argument."""
        return self.library in (None, NAN_FILTER) and not _is_timing_fence(self.span)

    @property
    def op(self) -> str:
        return _culprit(self.span)


def find_waits(attribution: Attribution, stacks: Stacks, timeline: GpuTimeline | None) -> list[Wait]:
    waits = _blocking_calls(attribution)
    libraries = _Libraries(attribution)
    for wait in waits:
        span = wait.span
        wait.library = libraries.owner_of(wait)
        wait.source = wait.library or stacks.source(span.operator or span)
    calls = attribution.launches.runtime
    last = next((call for call in reversed(calls) if "Launch" in call.name or _is_device_wide(call)), None)
    for wait in waits:
        wait.is_closing = wait.span is last and _is_timing_fence(wait.span)
    if timeline and not all(wait.is_closing for wait in waits):
        _charge_idle(attribution, waits, timeline)
    return waits


def sync_rows(attribution: Attribution, waits: list[Wait]) -> tuple[Sync, ...]:
    places: dict[tuple[str | None, Phase, str, str | None, bool], list[Wait]] = defaultdict(list)
    for wait in waits:
        if not _is_timing_fence(wait.span):
            owner = wait.span.owner
            places[owner.module, owner.phase, wait.op, wait.source, bool(wait.library)].append(wait)
    weights = attribution.steps.weights
    syncs = []
    for (module, phase, op, source, in_library), found in places.items():
        blocked = fsum(wait.blocked_ns * weights[wait.span.step] for wait in found)
        idle = min(fsum(wait.idle_ns for wait in found), blocked)
        syncs.append(
            Sync(
                module=module,
                phase=phase,
                op=op,
                source=source,
                count=round(fsum(weights[wait.span.step] for wait in found), 6),
                blocked_ms=to_ms(blocked),
                idle_ms=to_ms(idle) if attribution.on_gpu else None,
                in_library=in_library,
            )
        )
    return tuple(sorted(syncs, key=lambda sync: -sync.blocked_ms))


def _blocking_calls(attribution: Attribution) -> list[Wait]:
    """Only blocking runtime calls count: `aten::item` on a CPU tensor makes none."""
    blocking = set(attribution.launches.named(names.is_blocking_call))
    # Despite its name, an asynchronous copy into pageable memory returns only when it is done.
    copies = [event for event in attribution.launched if event.name.startswith("Memcpy")]
    blocking.update(e.parent for e in copies if e.parent and "Pageable" in e.name and "DtoH" in e.name)
    waits: dict[Span, Wait] = {}
    copying: dict[Span | None, list[Span]] = defaultdict(list)
    first_free: Span | None = None  # one `empty_cache()` frees many blocks, and only the first has to wait
    for call in attribution.launches.runtime:
        if call.owner is None:
            continue
        if call in blocking:
            span = call.parent if call.operator and call.parent else call
            if "Free" in call.name:
                same_run = first_free is not None and first_free.parent is call.parent
                span = first_free = first_free if first_free and same_run else call
            wait = waits.setdefault(span, Wait(span))
            wait.calls.append(call)
            wait.blocked_ns += call.end - call.start
        elif "Memcpy" in call.name:
            copying[call.parent].append(call)
        elif "Launch" in call.name:
            first_free = None
    for span, wait in waits.items():
        wait.blocked_ns += sum(call.end - call.start for call in copying.get(span, ()))
    for copy in copies:
        launch = copy.parent
        if launch and (own := waits.get(launch) or waits.get(launch.parent or launch)):
            own.copies.append(copy)
            # A large copy from pageable memory blocks in the call that seems only to queue it.
            if "Pageable" in copy.name and copy.start < launch.end and launch not in own.calls[-1:]:
                own.calls = sorted({*own.calls, launch}, key=start_of)
    return list(waits.values())


def _charge_idle(attribution: Attribution, waits: list[Wait], timeline: GpuTimeline) -> None:
    """Without a wait, the host would have been ahead by its length, and that much idle time would go.

    The lead lasts until it is used up, or until a wait that the user cannot remove takes it away.
    """
    starts = sorted(wait.calls[0].start for wait in waits)
    # The idle time after each wait. Steps repeat, so what precedes the first (index -1) follows the last.
    after: dict[int, list[tuple[int, int, float]]] = defaultdict(list)
    for step, weight in enumerate(attribution.steps.weights):
        for (start, _), queued in zip(
            timeline.idle_by_step[step], timeline.queued_by_step[step], strict=True
        ):
            for index, ns in split((start, queued), starts):
                after[index].append((start, ns, weight))
                start += ns
    if attribution.trace.steps:
        after[len(waits) - 1] += after.pop(-1, [])
    leads: list[tuple[Wait, int]] = []
    for index, wait in enumerate(waits):
        if not wait.is_removable:
            leads.clear()
        if not wait.is_closing:
            leads.append((wait, wait.blocked_ns))
        for start, ns, weight in after[index]:
            while leads and ns:
                cause, lead = leads.pop()
                used = min(lead, ns)
                cause.idle_ns += used * weight
                cause.idle.append((start, start + used))
                start, ns = start + used, ns - used
                if lead > used:
                    leads.append((cause, lead - used))


class _Libraries:
    """Recognises the waits of torch's, Lightning's and Hugging Face's own code."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution = attribution
        self._is_training = attribution.trace.run.stage == "train"
        self._threads = attribution.trace.threads
        self._operators = attribution.trace.by_kind[Kind.OPERATOR]

    @cached_property
    def _scales_loss(self) -> bool:
        return any(span.name == _AFTER_OVERFLOW_CHECK[1] for span in self._operators)

    @cached_property
    def _nan_filters(self) -> set[Span]:
        outermost = [span for span in self._threads[self._attribution.steps.main_thread] if _is_bare(span)]
        called = [span.name.removesuffix("_") for span in outermost]
        length = len(_NAN_FILTER_OPERATORS)
        firsts = [at for at in range(len(called)) if called[at : at + length] == _NAN_FILTER_OPERATORS]
        return {span for first in firsts for span in outermost[first : first + length]}

    @cached_property
    def _first_fetches(self) -> dict[int, int]:
        """When each step began to load."""
        return {span.step: span.start for span in reversed(self._attribution.of_kind(Kind.FETCH))}

    def owner_of(self, wait: Wait) -> str | None:
        span = wait.span
        if library := vendor_library(span):
            return library
        if "Free" in span.name and span.parent is not None and span.parent.name.startswith("aten::"):
            return "torch's allocator"  # it ran out of memory, and gives back its cache
        around: Span | None = span
        while around is not None and around.kind is not Kind.MODULE:
            if library := names.library_of(around.name):
                return library
            around = around.parent
        if library := self._of_hugging_face(span.operator or span):
            return library
        if self._is_ddp_timer(span):
            return "DDP's statistics"
        if self._is_ddps_map_of_use(span):
            return "DDP's find_unused_parameters"
        return "GradScaler's overflow check" if self._is_overflow_check(span.operator or span) else None

    def _of_hugging_face(self, operator: Span) -> str | None:
        if self._attribution.trace.run.framework != "huggingface" or not _is_bare(operator):
            return None
        if operator in self._nan_filters:
            return NAN_FILTER
        # Between the end of a step and the next fetch, the user's code runs only in callbacks.
        is_before_fetch = operator.start < self._first_fetches.get(operator.step, operator.start)
        return "Hugging Face's logging" if is_before_fetch and self._is_training else None

    def _is_ddp_timer(self, call: Span) -> bool:
        """DDP reads its own events before it calls the model, in the range that holds `training_step` too."""
        if "EventSynchronize" not in call.name or call.parent is None or call.parent.name != names.DDP_RANGE:
            return False
        spans = self._threads[call.thread]
        first, last = (bisect_left(spans, each.start, key=start_of) for each in (call.parent, call))
        return all(span.kind is Kind.RUNTIME or span.start == call.parent.start for span in spans[first:last])

    def _is_ddps_map_of_use(self, operator: Span) -> bool:
        """DDP copies it to the host, looks a parameter up in it, and goes on to copy gradients."""
        if operator.name != "aten::copy_" or operator.owner.module is not None:
            return False
        spans = self._threads[operator.thread]
        for span in islice(spans, bisect_left(spans, operator.end, key=start_of), None):
            if span.kind is not Kind.RUNTIME and (span.operator or span).name not in _LOOKING_UP:
                return span.name.startswith(_COPYING_GRADIENTS)
        return False

    def _is_overflow_check(self, operator: Span) -> bool:
        """It comes just before the optimizer's step, or before the scale's update if that is skipped."""
        if operator.name != "aten::item" or operator.owner.module is not None or not self._scales_loss:
            return False
        spans = self._threads[operator.thread]
        following = bisect_left(spans, operator.end, key=start_of)
        return following < len(spans) and spans[following].name.startswith(_AFTER_OVERFLOW_CHECK)


def vendor_library(span: Span) -> str | None:
    """cuDNN and MIOpen wait for the GPU and free memory while they try out their algorithms."""
    around: Span | None = span
    while around is not None and around.kind >= Kind.OPERATOR:
        if _VENDOR_OPERATOR.match(around.name):
            return "MIOpen" if "miopen" in around.name else "cuDNN"
        around = around.parent
    return None


def _is_bare(span: Span) -> bool:
    """An outermost operator that is in no module, phase or callback."""
    if span.kind is not Kind.OPERATOR or span.operator is not None or span.owner is None:
        return False
    return span.owner.phase == "other" and span.owner.callback is None


def _is_device_wide(span: Span) -> bool:
    return span.kind is Kind.RUNTIME and span.name.endswith(("DeviceSynchronize", "CtxSynchronize"))


def _is_timing_fence(span: Span) -> bool:
    """A device-wide wait outside all operators and modules: the profiler's own, or a benchmark's."""
    return _is_device_wide(span) and span.operator is None and span.owner.module is None


def _culprit(span: Span) -> str:
    """The name a user can look for in their code."""
    if span.kind is Kind.RUNTIME:
        return span.name
    outermost = span.operator or span
    current: Span | None = span
    while current is not None and current is not outermost and current.name not in _TELLING_OPERATORS:
        current = current.parent
    return node_name(current or outermost)
