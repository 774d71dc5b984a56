"""The part of each phase and of each module that ran while a batch was prepared, on the profile's device."""

from collections import defaultdict

from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.step.batch_stretches import BatchStretches
from lt_modprof.profiles.schema import Breakdown, ProfileData


def with_preparation(attribution: Attribution, batch: BatchStretches, profile: ProfileData) -> ProfileData:
    steps = attribution.steps
    if attribution.on_gpu:
        timed = [(event, event.end - event.start) for event in batch.preparing_events]
    else:
        timed = [(span, span.self_ns) for span in batch.preparing_spans]
    by_step: list[dict[str, float]] = [defaultdict(float) for _ in steps.bounds]
    mean: dict[str, float] = defaultdict(float)
    by_module: dict[str, float] = defaultdict(float)
    for span, ns in timed:
        by_step[span.step][span.owner.phase] += ns
        mean[span.owner.phase] += ns * steps.weights[span.step]
        if span.owner.module is not None and span.owner.phase == "forward":
            by_module[span.owner.module] += ns * steps.weights[span.step]
    return replace(
        profile,
        totals=replace(profile.totals, preparation=_breakdown(mean)),
        preparation_hook=batch.longest_hook,
        step_rows=tuple(
            replace(row, preparation=_breakdown(step))
            for row, step in zip(profile.step_rows, by_step, strict=True)
        ),
        modules=tuple(
            replace(row, preparation_ms=to_ms(by_module[row.name])) if row.name in by_module else row
            for row in profile.modules
        ),
    )


def _breakdown(ns: dict[str, float]) -> Breakdown:
    """A backward pass stays backward, wherever it runs."""
    return Breakdown(
        total_ms=to_ms(ns["forward"] + ns["data"] + ns["preparation"]),
        forward_ms=to_ms(ns["forward"]),
        backward_ms=0.0,
        optimizer_ms=0.0,
        communication_ms=0.0,
        data_ms=to_ms(ns["data"]),
        other_ms=to_ms(ns["preparation"]),
    )
