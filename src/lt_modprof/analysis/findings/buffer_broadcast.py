"""DDP broadcasts the model's buffers before each forward, while the GPU has nothing to do."""

from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.intervals import intersect, union
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf

CODE = "buffer-broadcast"
MIN_SHARE = 0.03


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    times = union(evidence.buffer_broadcasts)
    if not times:
        return
    steps = evidence.timeline.steps
    gaps = intersect(times, evidence.timeline.idle)
    idle_ms = steps.mean_ms(steps.spread(gaps))
    if not gaps or idle_ms < MIN_SHARE * profile.totals.wall_ms:
        return
    by_step: list[list[int]] = [[] for _ in steps.bounds]
    for start, end in gaps:
        if end - start > evidence.timeline.long_gap_ns:
            by_step[steps.index(start)].append(end - start)
    detail = ""
    if min(map(len, by_step)) > 2:
        longest_ms = steps.mean_ms([sum(sorted(each)[-2:]) for each in by_step])
        detail = f", {figure(longest_ms)} ms of it in the two largest gaps"
    yield WhatIf(code=CODE, spent_ms=idle_ms, detail=detail), Fix(host=times)


def find(profile: ProfileData) -> Iterator[Finding]:
    for what_if, gain in gains(profile, CODE, MIN_SHARE, up_to=False):
        yield finding(
            what_if,
            gain,
            f"The GPU idles {figure(what_if.spent_ms)} ms a step around DDP's buffer "
            f"broadcast{what_if.detail}. Pass broadcast_buffers=False (forward_sync_buffers in newer torch), "
            "unless the ranks' buffers, such as BatchNorm's statistics, must stay equal.",
            up_to=False,
        )


RULE = Rule(code=CODE, find=find, causes=causes)
