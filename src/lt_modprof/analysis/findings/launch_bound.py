"""The GPU finishes small kernels faster than the host launches them."""

from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.intervals import subtract, times_of, union
from lt_modprof.profiles.schema import Finding, Phase, ProfileData, WhatIf
from lt_modprof.trace.names import is_compiled_shell

CODE = "launch-bound"
MIN_SHARE = 0.2
MIN_KERNELS = 8  # fewer gaps than that tell nothing of what a launch costs
_PHASES: tuple[Phase, ...] = ("forward", "backward", "recompute", "optimizer")


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    # All idle time in the model but that of slow code. After a sync, fewer launches would close the gaps too.
    places: dict[tuple[str | None, Phase], float] = defaultdict(float)
    for row in profile.idle:
        if row.cause in ("launches", "host", "sync") and row.phase in _PHASES:
            places[row.module, row.phase] += row.ms
    for start, end, step, owner, _ in evidence.slow_code:
        if owner.phase in _PHASES:
            places[owner.module, owner.phase] -= to_ms(
                (end - start) * evidence.attribution.steps.weights[step]
            )
    idle_ms, launches = sum(places.values()), profile.totals.launches or 0
    most_ms = to_ms(launches * evidence.timeline.long_gap_ns)
    if launches < MIN_KERNELS or not MIN_SHARE * profile.totals.wall_ms < idle_ms < most_ms:
        return
    by_module: dict[str | None, float] = defaultdict(float)
    for (name, _), ms in places.items():
        if name is not None:
            by_module[evidence.groups[name]] += ms
    module = max(by_module, key=by_module.__getitem__, default=None)
    in_optimizer = places[None, "optimizer"]
    if in_optimizer > max(idle_ms / 2, by_module[module]):
        module = None
        detail = f"{in_optimizer / idle_ms:.0%} of that is in the optimizer. Try its fused=True."
    elif module is None:
        detail = _advice(profile, evidence)
    else:
        where = f"The largest part ({by_module[module] / idle_ms:.0%}) is in {profile.label(module)}. "
        detail = where + _advice(profile, evidence)
    other_causes = [
        *((piece.start, piece.end) for piece in evidence.slow_code),
        *times_of(evidence.allocations),
        *evidence.buffer_broadcasts,
        *evidence.batch.fetching,
        *evidence.batch.preparing,
    ]
    what_if = WhatIf(code=CODE, module=module, count=profile.totals.launches, spent_ms=idle_ms, detail=detail)
    yield what_if, Fix(host=subtract(evidence.host.in_phases(_PHASES), union(other_causes)))


def _advice(profile: ProfileData, evidence: GpuEvidence) -> str:
    if evidence.attribution.launches.graph_replays:
        return "Capture more of the step in CUDA graphs, or try a larger batch."
    if profile.run.eager:
        return "Compiled code ran eagerly in this window, so go by one in which it does not."
    is_compiled = (
        any(row.compiled for row in profile.modules)
        or any(evidence.attribution.named(is_compiled_shell))
        or any(part.name.startswith("triton_") for row in profile.operators for part in row.kernels)
    )
    if is_compiled:
        return "The code is compiled already: try CUDA graphs (mode='reduce-overhead'), or a larger batch."
    return "Try torch.compile, CUDA graphs or a larger batch."


def find(profile: ProfileData) -> Iterator[Finding]:
    phases = profile.phases
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        kernel_us = (phases.total_ms - phases.communication_ms) / (what_if.count or 1) * 1e3
        yield finding(
            what_if,
            gain,
            f"The GPU idles while the host makes {what_if.count:.0f} launches a step, of {kernel_us:.0f} us "
            f"on average. {what_if.detail}",
        )


RULE = Rule(code=CODE, find=find, causes=causes, keeps_saved_findings=True)
