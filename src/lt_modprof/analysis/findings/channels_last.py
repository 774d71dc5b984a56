"""Convolutions transpose their tensors to the layout that tensor cores need, and back."""

import re
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence, called_operator
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf

CODE = "channels-last"
MIN_SHARE = 0.03
_TO_LAST, _TO_FIRST = re.compile(r"ToN[dh]+wc", re.I), re.compile(r"ToNc[dh]+w", re.I)
_ONE_DIMENSIONAL = ("aten::conv1d", "aten::conv_transpose1d")  # their tensors have no such format


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    events = []
    for event in evidence.by_kind["layout"]:
        operator = called_operator(event)
        if operator is None or operator.name not in _ONE_DIMENSIONAL:
            events.append(event)
    to_first = [event for event in events if _TO_FIRST.search(event.name)]
    to_last = [event for event in events if _TO_LAST.search(event.name)]
    # Two inputs are transposed for each output. So this model is channels-last, and its kernels are not.
    if len(to_first) > len(to_last):
        return
    ms = evidence.ms(events)
    if events and ms >= MIN_SHARE * profile.totals.wall_ms:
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


RULE = Rule(code=CODE, find=find, causes=causes, shortens_kernels=True)
