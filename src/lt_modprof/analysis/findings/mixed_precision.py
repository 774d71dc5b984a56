"""Matrix products and convolutions run in fp32 or TF32."""

import re
from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.kernel_kinds import PRODUCTS, Precision, least_share_in_half, precision_of
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, Framework, ProfileData, WhatIf
from lt_modprof.trace.reader import Span

CODE = "mixed-precision"
MIN_SPENT_SHARE = 0.2
MIN_SHARE = 0.1
MAX_HALF_SHARE = 0.02  # of the products' time. With more, what is left in fp32 was chosen
_SETTINGS: dict[Framework | None, str] = {
    "lightning": "precision='bf16-mixed'",
    "huggingface": "bf16=True",
    None: "torch.autocast with bfloat16",
}
_WITHOUT_TENSOR_CORES = re.compile(r"GTX|Tesla [KMP]\d|Quadro [KMP]\d|TITAN X")


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    products_ms = sum(row.ms for row in profile.kernel_kinds if row.kind in PRODUCTS)
    if products_ms <= MIN_SPENT_SHARE * profile.totals.wall_ms:
        return
    products: dict[Precision | None, list[Span]] = defaultdict(list)
    for kind in PRODUCTS:
        for event in evidence.by_kind[kind]:
            products[precision_of(event.name)].append(event)
    fp32_ms, tf32_ms = evidence.ms(products["fp32"]), evidence.ms(products["tf32"])
    spent_ms = fp32_ms + tf32_ms
    maybe_half_ms = evidence.ms(products["half"]) + evidence.ms(products[None])
    if (
        spent_ms <= MIN_SPENT_SHARE * profile.totals.wall_ms
        or maybe_half_ms > MAX_HALF_SHARE * spent_ms
        or _WITHOUT_TENSOR_CORES.search(profile.run.gpu or "")
    ):
        return
    shares = {
        event: least_share_in_half(event.name, kind)
        for kind, events in evidence.by_kind.items()
        if kind not in ("communication", "other")
        for event in events
        if event.owner.phase in ("forward", "backward", "recompute")
    }
    detail = "/".join(name for name, ms in (("fp32", fp32_ms), ("TF32", tf32_ms)) if ms)
    # The gain comes from all of these kernels, and not from the products alone.
    shortened_ms = evidence.ms(event for event, share in shares.items() if share < 1)
    detail += f" ({figure(spent_ms)} ms)"
    yield WhatIf(code=CODE, spent_ms=shortened_ms, detail=detail), Fix(events=shares)


def find(profile: ProfileData) -> Iterator[Finding]:
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        yield finding(
            what_if,
            gain,
            f"Kernels that half precision speeds up take {figure(what_if.spent_ms)} ms a step, with the "
            f"matrix products and convolutions in {what_if.detail}. Try mixed precision: "
            f"{_SETTINGS[profile.run.framework]}, or float16 on GPUs before the A100.",
        )


RULE = Rule(code=CODE, find=find, causes=causes, shortens_kernels=True)
