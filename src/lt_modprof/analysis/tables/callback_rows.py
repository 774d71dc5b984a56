"""One row for each callback and logger that ran in the window's steps."""

from collections import defaultdict

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.owners import Owner
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.gpu.syncs import Wait
from lt_modprof.profiles.folding import costliest_first
from lt_modprof.profiles.schema import CallbackRow
from lt_modprof.trace.names import Kind


def callback_rows(attribution: Attribution, waits: list[Wait]) -> tuple[CallbackRow, ...]:
    steps, on_gpu = attribution.steps, attribution.on_gpu
    calls: dict[Owner, float] = defaultdict(float)
    for span in attribution.of_kind(Kind.CALLBACK):
        if span.parent is None or span.parent.owner is not span.owner:
            calls[span.owner] += steps.weights[span.step]
    waited_ns: dict[Owner, float] = defaultdict(float)
    for wait in waits:
        waited_ns[wait.span.owner] += wait.blocked_ns * steps.weights[wait.span.step]
    return costliest_first(
        CallbackRow(
            kind=owner.callback[0],
            name=owner.callback[1],
            calls=round(count, 6),
            cpu_ms=to_ms(max(steps.mean(owner.cpu_ns) - waited_ns[owner], 0.0)),
            cuda_ms=steps.mean_ms(owner.cuda_ns) if on_gpu else None,
            gpu_idle_ms=steps.mean_ms(owner.idle_ns) if on_gpu else None,
        )
        for owner, count in calls.items()
        if owner.callback
    )
