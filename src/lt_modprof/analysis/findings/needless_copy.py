"""One module spends much of the step copying or casting tensors on the GPU."""

from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.findings.same_code import SameCode, places
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence, called_operator
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf
from lt_modprof.trace.reader import Span

CODE = "needless-copy"
MIN_SHARE = 0.05
MAX_PLACES = 3
_CAST = "If it upcasts, as .float() does, stay in the narrower dtype, or cast only the part that needs it."
_LAYOUT = "Drop it if the next operator takes strided input, or make the tensor in the layout that it needs."
# Only as outermost operators: autocast's own casts lie inside the operator that needs them.
_ADVICE = {
    "aten::to": _CAST,
    "aten::type_as": _CAST,
    "aten::contiguous": _LAYOUT,
    "aten::reshape": _LAYOUT,
    "aten::flatten": _LAYOUT,
    "aten::clone": "Drop it unless the tensor is then changed in place.",
    "aten::repeat": "Use expand or broadcasting, which copy nothing.",
}


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    code = SameCode(profile)
    lines: dict[tuple[str | None, str], list[Span]] = defaultdict(list)
    copies = evidence.by_kind["copy"]
    least_ms = MIN_SHARE * profile.totals.wall_ms
    if evidence.ms(copies) < least_ms:
        return
    # The copies in torch's own module are not the user's to drop.
    torchs = {row.name for row in profile.modules if row.type == "MultiheadAttention"}
    for event in copies:
        operator, owner = called_operator(event), event.owner
        is_users = owner.phase in ("forward", "backward", "recompute") and owner.module not in torchs
        if operator and operator.name in _ADVICE and is_users and not _crosses_devices(event):
            lines[code.key(owner.module), operator.name].append(event)
    for (_, op), events in sorted(lines.items(), key=lambda item: -evidence.ms(item[1]))[:MAX_PLACES]:
        ms = evidence.ms(events)
        if ms >= least_ms:
            what_if = WhatIf(code=CODE, op=op, count=evidence.count(events), spent_ms=ms)
            what_if = code.placed(what_if, (event.owner.module for event in events))
            yield what_if, Fix(events=dict.fromkeys(events, 0.0))


def _crosses_devices(event: Span) -> bool:
    return event.name.startswith("Memcpy") and "DtoD" not in event.name


def find(profile: ProfileData) -> Iterator[Finding]:
    backward = " with its backward" if profile.phases.backward_ms else ""
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        yield finding(
            what_if,
            gain,
            f"{what_if.op} in {places(profile, what_if, 'forward')} only copies, for "
            f"{figure(what_if.spent_ms)} ms a step{backward}. {_ADVICE.get(what_if.op or '', '')}",
        )


RULE = Rule(
    code=CODE,
    find=find,
    causes=causes,
    cause_fields=("module", "phase", "op", "source", "callback"),
    shortens_kernels=True,
)
