"""Kernels run in float64, which is seldom meant."""

from collections import Counter
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.flops.gpu_peaks import peaks_of
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.kernel_kinds import PRODUCTS, precision_of
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf

CODE = "double-precision"
MIN_SHARE = 0.03


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    names = {part.name for row in profile.operators for part in row.kernels}
    in_double = {name for name in names if precision_of(name) == "fp64"}
    if not in_double:
        return
    in_products = _least_share_in_products(profile.run.gpu)
    # Other kernels move twice the bytes.
    shares = {
        event: in_products if kind in PRODUCTS else 1 / 2
        for kind, events in evidence.by_kind.items()
        for event in events
        if event.name in in_double and kind != "communication"
    }
    ms = evidence.ms(shares)
    if shares and ms >= MIN_SHARE * profile.totals.wall_ms:
        modules = Counter[str | None]()
        for event in shares:
            modules[evidence.groups.get(event.owner.module)] += event.end - event.start
        yield WhatIf(code=CODE, module=modules.most_common(1)[0][0], spent_ms=ms), Fix(events=shares)


def _least_share_in_products(gpu: str | None) -> float:
    """Most GPUs multiply doubles 64 times slower than floats. Those built for doubles are far quicker."""
    peaks = peaks_of(gpu)
    rates = peaks.flops_per_second if peaks else {}
    return rates["fp64"] / max(rates["fp32"], rates.get("tf32", 0.0)) if "fp64" in rates else 1 / 64


def find(profile: ProfileData) -> Iterator[Finding]:
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        where = "" if what_if.module is None else f", most of all in {profile.label(what_if.module)}"
        yield finding(
            what_if,
            gain,
            f"Kernels in float64 take {figure(what_if.spent_ms)} ms a step{where}. One float64 tensor, such "
            "as one from numpy, upcasts all that it meets. Unless you need that, cast it with .float().",
        )


RULE = Rule(code=CODE, find=find, causes=causes, shortens_kernels=True)
