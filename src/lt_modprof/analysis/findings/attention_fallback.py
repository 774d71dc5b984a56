"""scaled_dot_product_attention found no fused kernel for its inputs, and builds the whole matrix."""

from collections import Counter
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.kernel_kinds import least_share_in_half
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

CODE = "attention-fallback"
MIN_SHARE = 0.03
_MATH = "aten::_scaled_dot_product_attention_math"


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    trace = evidence.attribution.trace
    if _MATH not in trace.names:
        return
    calls = [span for span in trace.by_kind[Kind.OPERATOR] if span.name == _MATH and span.owner is not None]
    if not calls:
        return
    # A fused kernel keeps only the products, and does not upcast them as the fallback does.
    shares = {
        event: least_share_in_half(event.name, kind) if kind == "matmul" else 0.0
        for kind, events in evidence.by_kind.items()
        for event in events
        if kind != "communication" and _is_in_fallback(event)
    }
    ms = evidence.ms(shares)
    if shares and ms >= MIN_SHARE * profile.totals.wall_ms:
        modules = Counter(evidence.groups.get(call.owner.module) for call in calls)
        module = max(modules, key=modules.__getitem__)
        what_if = WhatIf(code=CODE, module=module, op=_MATH, count=evidence.count(calls), spent_ms=ms)
        yield what_if, Fix(events=shares)


def _is_in_fallback(event: Span) -> bool:
    """Or in the backward of one of its operators."""
    span = event.parent
    # A checkpoint's recompute runs inside whichever node needs it first.
    follows_nodes = event.owner.phase != "recompute"
    while span is not None and span.name != _MATH:
        span = span.forward if span.kind is Kind.NODE and follows_nodes else span.parent
    return span is not None


def find(profile: ProfileData) -> Iterator[Finding]:
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        where = "" if what_if.module is None else f" in {profile.label(what_if.module)}"
        yield finding(
            what_if,
            gain,
            f"Attention{where} runs on the math fallback, for {figure(what_if.spent_ms)} ms a step. Fused "
            "kernels need 4-D inputs and a head size that is a multiple of 8. To see why they refuse, call "
            "it under torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION).",
        )


RULE = Rule(code=CODE, find=find, causes=causes, shortens_kernels=True)
