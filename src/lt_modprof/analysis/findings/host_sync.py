"""The host waits for the GPU, and cannot queue work meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from math import fsum

from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.findings.gain import Cause, finding, gains, place
from lt_modprof.analysis.findings.incomplete_trace import has_unrecorded_work
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.findings.same_code import SameCode, places
from lt_modprof.analysis.gpu.allocation_calls import only_fill_the_cache
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.gpu.syncs import NAN_FILTER, Wait
from lt_modprof.analysis.intervals import times_of
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf

CODE = "host-sync"
# Every loop moves a batch and logs a loss, so a wait outside the model must be long to be named.
MIN_SHARE_OUTSIDE_MODULES = 0.02
MIN_SHARE_TOGETHER = 0.02  # more than the best single fix
HARMLESS_SHARE = 0.01
MAX_PLACES = 6
_COPIES = ("aten::to", "aten::copy_", "aten::_to_copy")
_NAN_FILTER_ADVICE = (
    "logging_nan_inf_filter=False in TrainingArguments removes the check, and changes only logs."
)


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    code = SameCode(profile)
    lines: dict[Hashable, list[Wait]] = defaultdict(list)
    fills_cache = only_fill_the_cache(evidence.allocations, profile.steps)  # then a cudaFree is start-up
    for wait in evidence.waits:
        if wait.is_removable and not (fills_cache and "Free" in wait.op):
            lines[_line(code, wait)].append(wait)
    ranked = sorted(lines.values(), key=lambda waits: -_blocked_ms(evidence, waits))
    what_ifs = [_what_if(code, evidence, waits) for waits in ranked[:MAX_PLACES]]
    for what_if, waits in zip(what_ifs, ranked, strict=False):
        yield what_if, _without(evidence, waits)
    if len(ranked) > 1:  # with one of them gone, the host may only wait the longer at the next
        waits = [wait for some in ranked for wait in some]
        named = [_short_name(profile, each) for each in what_ifs[:3]]
        if len(ranked) > 3:
            named.append("...")
        what_if = WhatIf(
            code=CODE,
            count=evidence.count(wait.span for wait in waits),
            spent_ms=_blocked_ms(evidence, waits),
            detail=f"{len(ranked)} places ({', '.join(named)})",
        )
        yield what_if, _without(evidence, waits)


def _short_name(profile: ProfileData, what_if: WhatIf) -> str:
    if what_if.source == NAN_FILTER:
        return NAN_FILTER
    return f"{what_if.op} in {what_if.callback or place(profile, what_if.module, what_if.phase)}"


def _line(code: SameCode, wait: Wait) -> Hashable:
    """Equal for the waits of one line of code. One in a module may wait in recompute and backward too."""
    owner = wait.span.owner
    if owner.module is None:
        return wait.op, wait.source, owner.phase, owner.callback
    return wait.op, wait.source or code.key(owner.module)


def _what_if(code: SameCode, evidence: GpuEvidence, waits: list[Wait]) -> WhatIf:
    first = next((wait for wait in waits if wait.span.owner.phase == "forward"), waits[0])
    owner = first.span.owner
    what_if = WhatIf(
        code=CODE,
        phase=owner.phase,
        op=first.op,
        source=first.source,
        callback=owner.callback and owner.callback[1],
        count=evidence.count(wait.span for wait in waits),
        spent_ms=_blocked_ms(evidence, waits),
        detail=_direction(waits),
    )
    return code.placed(what_if, (wait.span.owner.module for wait in waits))


def _blocked_ms(evidence: GpuEvidence, waits: list[Wait]) -> float:
    weights = evidence.attribution.steps.weights
    return to_ms(fsum(wait.blocked_ns * weights[wait.span.step] for wait in waits))


def _direction(waits: list[Wait]) -> str:
    """Of the copies that blocked the longest: DtoH, HtoD, or empty."""
    blocked = Counter[str]()
    for wait in waits:
        for way in ("DtoH", "HtoD"):
            if any(way in copy.name for copy in wait.copies):
                blocked[way] += wait.blocked_ns
    return blocked.most_common(1)[0][0] if blocked else ""


def _without(evidence: GpuEvidence, waits: list[Wait]) -> Fix:
    calls = [call for wait in waits for call in wait.calls]
    # What `empty_cache()` gives back has to be allocated again.
    refills = evidence.allocations if any("Free" in call.name for call in calls) else []
    copies = {copy: 1.0 for wait in waits for copy in wait.copies}  # they stay, but are not staged first
    return Fix(host=times_of(calls + refills), waits=calls, events=copies)


def find(profile: ProfileData) -> Iterator[Finding]:
    found = list(gains(profile, CODE, up_to=False))
    best = max((gain for what_if, gain in found if what_if.op), default=0.0)
    for what_if, gain in found:
        waits = f"wait for the GPU {figure(what_if.count or 0)}x a step, {figure(what_if.spent_ms)} ms in all"
        if what_if.op is None:
            if gain - best >= MIN_SHARE_TOGETHER * profile.wall_ms:
                message = (
                    f"{what_if.detail} make the host {waits}. Remove them all: alone, the best saves "
                    f"{figure(best)} ms. The profile's `syncs` lists them."
                )
                if NAN_FILTER in what_if.detail:
                    message += f" {_NAN_FILTER_ADVICE}"
                yield finding(what_if, gain, message, up_to=False)
        elif (
            what_if.module is not None
            or what_if.spent_ms >= MIN_SHARE_OUTSIDE_MODULES * profile.totals.wall_ms
        ):
            # The replay takes unrecorded stretches for work. Should they be idle, more could be saved.
            up_to = has_unrecorded_work(profile)
            if up_to and profile.account:
                gain = max(gain, min(_idle_after_ms(profile, what_if), profile.account.spare_ms))
            if gain < HARMLESS_SHARE * profile.wall_ms:
                effect = "Removing only this would save next to nothing."
            else:
                effect = "It costs only the GPU's idle time that follows."
            message = f"{_culprit(profile, what_if)} makes the host {waits}. {effect} {_advice(what_if)}"
            yield finding(what_if, gain, message, up_to)


def _culprit(profile: ProfileData, what_if: WhatIf) -> str:
    if what_if.source == NAN_FILTER:
        return f"{NAN_FILTER} in the loss"
    where = what_if.callback or places(profile, what_if, what_if.phase)
    return f"{what_if.op} in {where}" + (f" at {what_if.source}" if what_if.source else "")


def _idle_after_ms(profile: ProfileData, what_if: WhatIf) -> float:
    code = SameCode(profile)
    keys = {code.key(row.name) for row in profile.modules if row.group == what_if.module}
    return sum(
        sync.idle_ms or 0.0
        for sync in profile.syncs
        if (sync.op, sync.source) == (what_if.op, what_if.source)
        and (code.key(sync.module) in keys if keys else (sync.module, sync.phase) == (None, what_if.phase))
    )


def _advice(what_if: WhatIf) -> str:
    op = what_if.op or ""
    if what_if.source == NAN_FILTER:
        return _NAN_FILTER_ADVICE
    if op in _COPIES and what_if.detail == "DtoH":
        return "The copies go from the device to the host: keep the values on the GPU, or read them later."
    if op in _COPIES and not what_if.detail:  # the trace lacks the copies' records
        return "If it copies to the GPU, pass non_blocking=True. If it copies to the host, do that later."
    if op in _COPIES:
        return "Copy from pinned memory with non_blocking=True, or make the tensor on the GPU."
    if what_if.detail == "HtoD":
        return "An index or other argument is copied from the host: keep it in a tensor on the GPU."
    if op == "aten::repeat_interleave":
        return "The result's size depends on the data: pass output_size."
    if "unique" in op or op == "aten::bincount":
        return "The result's size depends on the data: use scatter_add_ into a tensor of fixed size."
    if op in ("aten::nonzero", "aten::index", "aten::masked_select", "aten::index_put_"):
        return "The result's size depends on the data: use torch.where or multiply by the mask."
    if "Free" in op:
        return "That frees memory. If the code there calls torch.cuda.empty_cache(), remove the call."
    if op.endswith("Synchronize"):
        return "Remove the explicit wait, or let a stream wait for an event instead."
    return "Keep the value in a tensor, and read it only when you log."


RULE = Rule(
    code=CODE,
    find=find,
    causes=causes,
    cause_fields=("module", "phase", "op", "source", "callback"),
    keeps_saved_findings=True,
)
