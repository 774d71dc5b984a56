"""Gradients are all-reduced one by one, with no compute beside them."""

from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf
from lt_modprof.trace.names import DDP_RANGE, Kind
from lt_modprof.trace.reader import Span

CODE = "unbucketed-all-reduce"
MIN_CALLS = 32
MIN_EXPOSED_SHARE = 0.75
MIN_SHARE = 0.03


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    totals, collectives = profile.totals, evidence.by_kind["communication"]
    if totals.exposed_communication_ms < MIN_EXPOSED_SHARE * totals.communication_ms:
        return
    events = [event for event in collectives if _is_all_reduce(event)]
    count = evidence.count(events)
    if count < MIN_CALLS or any(s.name == DDP_RANGE for s in evidence.attribution.trace.by_kind[Kind.RANGE]):
        return
    # Tensor parallelism and SyncBatchNorm exchange activations, in forward too. No bucket can hold those.
    if evidence.count(filter(_is_in_forward, collectives)) < count / 4:
        what_if = WhatIf(code=CODE, count=count, spent_ms=evidence.ms(events))
        yield what_if, Fix(host=evidence.host.in_phases(["communication"]), events=dict.fromkeys(events, 0.0))


def _is_all_reduce(event: Span) -> bool:
    """Newer NCCLs have one kernel for all collectives."""
    around = event.parent.parent if event.parent else None
    return "AllReduce" in event.name or (around is not None and "all_reduce" in around.name)


def _is_in_forward(event: Span) -> bool:
    span = event.parent
    while span is not None and span.owner is not None and span.owner.phase == "communication":
        span = span.parent
    return span is not None and span.owner is not None and span.owner.phase == "forward"


def find(profile: ProfileData) -> Iterator[Finding]:
    totals = profile.totals
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        hidden = 1 - totals.exposed_communication_ms / (totals.communication_ms or 1)
        overlap = f"{hidden:.0%}" if hidden >= 0.005 else "no"
        yield finding(
            what_if,
            gain,
            f"{what_if.count:.0f} unbucketed all-reduces take {figure(what_if.spent_ms)} ms a step, with "
            f"{overlap} overlap with compute. Let DDP bucket the "
            "gradients and reduce them during backward, or flatten them into a few tensors.",
        )


RULE = Rule(code=CODE, find=find, causes=causes)
