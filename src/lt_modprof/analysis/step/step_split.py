"""Splits the profiled step's wall time into an account, on the host's clock and on the GPU's."""

from collections import defaultdict
from itertools import zip_longest
from operator import add, sub

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.gpu.timeline import GpuTimeline
from lt_modprof.analysis.intervals import Interval, length_within, subtract, times_of, union
from lt_modprof.analysis.step.batch_stretches import BatchStretches
from lt_modprof.profiles.schema import PART_OF_CAUSE, Account, IdleRow, Phase

_PART_OF_PHASE: dict[Phase, str] = {
    "forward": "forward_ms",
    "backward": "backward_ms",
    "recompute": "backward_ms",
    "optimizer": "optimizer_ms",
    "preparation": "preparation_ms",
    "other": "other_ms",
    "communication": "communication_ms",
    "data": "copy_ms",
}
# Where streams overlap, the time goes to the first of these. So only what compute does not hide counts.
_PRECEDENCE = (
    "backward_ms",
    "forward_ms",
    "optimizer_ms",
    "preparation_ms",
    "other_ms",
    "communication_ms",
    "copy_ms",
)


def host_account(attribution: Attribution, batch: BatchStretches) -> Account:
    """Whatever runs while a batch is fetched or prepared counts as that, modules included."""
    steps = attribution.steps
    ns: dict[str, float] = defaultdict(float)
    for owner in attribution.owners.all.values():
        ns[_PART_OF_PHASE[owner.phase]] += steps.mean(owner.cpu_ns)
    for part, spans in (
        ("data_wait_ms", batch.fetching_spans),
        ("preparation_wait_ms", batch.preparing_spans),
    ):
        for span in spans:
            ns[_PART_OF_PHASE[span.owner.phase]] -= span.self_ns * steps.weights[span.step]
            ns[part] += span.self_ns * steps.weights[span.step]
    wall_ns = steps.mean([end - start for start, end in steps.bounds])
    ns["other_ms"] = 0.0
    named_ns = sum(ns.values())
    ns["other_ms"] = max(wall_ns - named_ns, 0.0)
    scale = wall_ns / named_ns if named_ns > wall_ns else 1.0  # a range can outlast its step's mark
    return Account(**{part: to_ms(max(value, 0.0) * scale) for part, value in ns.items()})


def gpu_account(
    attribution: Attribution, batch: BatchStretches, timeline: GpuTimeline, idle: tuple[IdleRow, ...]
) -> Account:
    parts = _busy_ms(attribution, batch, timeline)
    for row in idle:
        parts[PART_OF_CAUSE[row.cause]] += row.ms
    if attribution.collectives:  # with gloo the host communicates, and the GPU's part in that is to wait
        parts["communication_ms"] += parts.pop("communication_wait_ms", 0.0)
    return Account(**{part: round(ms, 6) for part, ms in parts.items()})


def _busy_ms(attribution: Attribution, batch: BatchStretches, timeline: GpuTimeline) -> dict[str, float]:
    steps, preparing, launched = timeline.steps, set(batch.preparing_events), attribution.launched
    ownerless = times_of(event for event in attribution.gpu_events if event.owner is None)
    # Most events overlap no other, and so need no arithmetic on intervals.
    alone_ns = {part: [0] * len(steps) for part in _PRECEDENCE}
    overlapping: dict[str, list[Interval]] = defaultdict(list)
    busy_until = steps.bounds[0][0]
    for event, following in zip_longest(launched, launched[1:]):
        part = "preparation_ms" if event in preparing else _PART_OF_PHASE[event.owner.phase]
        start, end = event.start, event.end
        is_alone = busy_until <= start and (following is None or end <= following.start)
        if is_alone and start >= steps.bounds[event.step][0]:
            alone_ns[part][event.step] += event.self_ns
        else:
            overlapping[part].append((start, end))
        if end > busy_until:
            busy_until = end
    parts: dict[str, float] = defaultdict(float)
    taken, taken_ns = list[Interval](), [0] * len(steps)
    for part in _PRECEDENCE:
        taken = union(taken + overlapping[part])
        before_ns, taken_ns = taken_ns, [length_within(taken, bounds) for bounds in steps.bounds]
        added_ns = map(sub, taken_ns, before_ns)
        parts[part] = steps.mean_ms(list(map(add, added_ns, alone_ns[part])))
    if ownerless:
        left = subtract(union(ownerless), union(times_of(launched)))
        parts["other_ms"] += steps.mean_ms([length_within(left, bounds) for bounds in steps.bounds])
    return parts
