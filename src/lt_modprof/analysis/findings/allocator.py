"""The host sits in the runtime's allocation calls, which torch's cache should make rare."""

from collections import Counter
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains, place
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.allocation_calls import only_fill_the_cache, repeated_frees
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.gpu.syncs import vendor_library
from lt_modprof.analysis.intervals import times_of
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, Phase, ProfileData, WhatIf
from lt_modprof.trace.reader import Span

CODE = "allocator"
MIN_SHARE = 0.03


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    calls = evidence.allocations
    empties_cache = any(wait.is_removable and "Free" in wait.op for wait in evidence.waits)  # see host_sync
    if not calls or empties_cache or evidence.ms(calls) < MIN_SHARE * profile.totals.wall_ms:
        return
    if only_fill_the_cache(calls, profile.steps):  # see start_ups
        return
    places, names = Counter[tuple[str | None, Phase]](), Counter[str]()
    for call in calls:
        places[evidence.groups.get(call.owner.module), call.owner.phase] += call.end - call.start
        names[call.name] += call.end - call.start
    module, phase = max(places, key=places.__getitem__)
    name = max(names, key=names.__getitem__)
    what_if = WhatIf(
        code=CODE,
        module=module,
        phase=phase,
        op=name,
        count=evidence.count(calls),
        spent_ms=evidence.ms(calls),
        detail=_advice(evidence, calls, name),
    )
    yield what_if, Fix(host=times_of(calls), waits=calls)


def _advice(evidence: GpuEvidence, calls: list[Span], slowest: str) -> str:
    if "Host" in slowest:
        return "That is pinned memory: reuse one buffer, or leave pinning to the DataLoader."
    is_expandable = any(call.name.endswith(("MemCreate", "MemMap", "MemUnmap")) for call in calls)
    setting = "" if is_expandable else "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, "
    frees = repeated_frees(calls, len(evidence.attribution.steps))
    if not frees:
        return (
            f"The cache grows in every step. Try {setting}fewer different shapes, or keeping fewer tensors."
        )
    half_ms = evidence.ms(frees) / 2
    if evidence.ms(filter(vendor_library, frees)) > half_ms:
        return (
            "Convolutions give memory back, as they do when they search for an algorithm or lack workspace. "
            "If input shapes vary, turn torch.backends.cudnn.benchmark off. Otherwise use less memory."
        )
    if evidence.ms(filter(_is_in_torchs_allocation, frees)) > half_ms:
        return (
            f"The allocator runs out of memory, empties its cache and retries. Try {setting}fewer different "
            "shapes, or a smaller batch."
        )
    return "Code outside torch's operators frees memory and allocates it again."


def _is_in_torchs_allocation(free: Span) -> bool:
    """torch's operators free nothing, unless the allocator has to make room for them."""
    return free.parent is not None and free.parent.name.startswith("aten::")


def find(profile: ProfileData) -> Iterator[Finding]:
    for what_if, gain in gains(profile, CODE, MIN_SHARE, up_to=False):
        yield finding(
            what_if,
            gain,
            f"Allocating memory takes {figure(what_if.spent_ms)} ms a step in {figure(what_if.count or 0)} "
            f"calls such as {what_if.op}, most of all in {place(profile, what_if.module, what_if.phase)}. "
            f"{what_if.detail}",
            up_to=False,
        )


RULE = Rule(code=CODE, find=find, causes=causes)
