"""The optimizer launches kernels for one parameter after another."""

from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf
from lt_modprof.trace.reader import Span

CODE = "optimizer-loop"
MIN_PARAMETERS = 32
MIN_SHARE = 0.02
# The last three make the optimizer's state, once.
_NOT_LOOPS = ("aten::_foreach_", "aten::_fused_", "aten::zeros", "aten::full", "aten::clone")
_FUSED_UPDATES = ("aten::_fused_", "aten::_foreach_add")  # clipping gradients needs neither
_ADVICE = "Pass foreach=True or fused=True, or use an optimizer that has them."
_ADVICE_IF_FUSED = (
    "One update there is fused already, so the loop is other code, such as clipping or a second optimizer. "
    "torch._foreach_ operators take all parameters at once."
)


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    events = [event for event in evidence.attribution.launched if event.owner.phase == "optimizer"]
    calls: dict[tuple[int, str], set[Span]] = defaultdict(set)
    looped, has_fused_update = [], False
    for event in events:
        operator = event.parent.operator if event.parent else None
        if operator and operator.name.startswith("aten::") and not operator.name.startswith(_NOT_LOOPS):
            calls[event.step, operator.name].add(operator)
            looped.append(event)
        elif operator and operator.name.startswith(_FUSED_UPDATES):
            has_fused_update = True
    counts = {key: len(each) for key, each in calls.items() if len(each) >= MIN_PARAMETERS}
    # Muon and Shampoo multiply matrices for each parameter, which no option fuses.
    if not counts or any(event.owner.phase == "optimizer" for event in evidence.by_kind["matmul"]):
        return
    names, advice = {name for _, name in counts}, []
    if names != {"aten::zero_"}:
        advice.append(_ADVICE_IF_FUSED if has_fused_update else _ADVICE)
    if "aten::zero_" in names:
        advice.append("Call zero_grad(set_to_none=True).")
    what_if = WhatIf(
        code=CODE,
        phase="optimizer",
        count=float(min(counts.values())),  # each operator runs once or more for each parameter
        spent_ms=profile.totals.cpu.optimizer_ms,
        detail=" ".join(advice),
    )
    # One fused kernel reads each value once, which is at least a part of what the loop's kernels move.
    yield what_if, Fix(host=evidence.host.in_phases(["optimizer"]), events=dict.fromkeys(looped, 0.25))


def find(profile: ProfileData) -> Iterator[Finding]:
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        yield finding(
            what_if,
            gain,
            f"The optimizer loops over {what_if.count:.0f} parameters with kernels for each, which takes the "
            f"host {figure(what_if.spent_ms)} ms a step. {what_if.detail}",
        )


RULE = Rule(code=CODE, find=find, causes=causes)
