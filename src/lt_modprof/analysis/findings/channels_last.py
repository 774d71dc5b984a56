"""Convolutions transpose their tensors to the layout that tensor cores need, and back."""

from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.gpu_evidence import GpuEvidence
from lt_modprof.analysis.what_if import Fix
from lt_modprof.schema import Finding, ProfileData, WhatIf, figure

CODE = "channels-last"
MIN_SHARE = 0.03


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    events = evidence.by_kind["layout"]
    if (ms := evidence.ms(events)) >= MIN_SHARE * profile.totals.wall_ms and events:
        what_if = WhatIf(code=CODE, count=evidence.count(events), spent_ms=ms)
        yield what_if, Fix(events=dict.fromkeys(events, 0.0))


def find(profile: ProfileData) -> Iterator[Finding]:
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        yield finding(
            what_if,
            gain,
            f"Layout transposes around convolutions take {figure(what_if.spent_ms)} of the GPU's "
            f"{figure(profile.phases.total_ms)} ms a step. Convert the model and its inputs with "
            ".to(memory_format=torch.channels_last), or channels_last_3d.",
        )
