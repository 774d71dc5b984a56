"""The step waits for its batch."""

from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import MIN_INPUT_SHARE, Cause, saved_ms
from lt_modprof.analysis.gpu_evidence import GpuEvidence, times_of
from lt_modprof.analysis.what_if import Fix
from lt_modprof.schema import Finding, ProfileData, WhatIf, figure
from lt_modprof.trace.names import WORKER_BATCH, WORKER_ITEMS, Kind

CODE = "input-bound"
MIN_MS = 1.0


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    waited_ms, attribution = profile.totals.data_wait_ms or 0.0, evidence.attribution
    if waited_ms >= MIN_MS:
        fetches = [
            span for span in attribution.of_kind(Kind.FETCH) if span.thread == attribution.steps.main_thread
        ]
        yield WhatIf(code=CODE, spent_ms=waited_ms), Fix(host=times_of(fetches))


def _gain_ms(profile: ProfileData) -> float:
    waited, idle = profile.data_wait_ms or 0.0, profile.totals.gpu_idle
    if idle is None:
        return waited
    # A wait costs nothing while the GPU still has work queued.
    at_most = profile.wall_ms - (profile.totals.wall_ms - idle.total_ms) if profile.clock else idle.total_ms
    replayed = [saved_ms(profile, each) for each in profile.what_ifs or () if each.code == CODE]
    if profile.clock and (profile.batches_from_workers or not replayed):
        return min(
            waited, at_most
        )  # workers get ahead while recording slows the step, so only the clock knows
    return min(waited, idle.data_ms) if profile.what_ifs is None else sum(replayed)


def find(profile: ProfileData) -> Iterator[Finding]:
    waited, cost = profile.data_wait_ms or 0.0, _gain_ms(profile)
    if cost < max(MIN_INPUT_SHARE * profile.wall_ms, MIN_MS):
        return
    ranges = sorted((r for r in profile.loader_ranges if r.name != WORKER_BATCH), key=lambda r: -r.ms)
    # Fetching items contains the user's own ranges, and those say more.
    if len(ranges) > 1 and ranges[0].name == WORKER_ITEMS and ranges[1].ms > ranges[0].ms / 2:
        del ranges[0]
    if ranges:
        advice = (
            f"The slowest range in loading is {ranges[0].name}, at {figure(ranges[0].ms)} ms a batch. "
            "Make it cheaper, or raise num_workers."
        )
    else:
        advice = "Raise num_workers, and pass dataloader_workers=True to see where the workers' time goes."
    loss = f"Each step waits {figure(waited)} ms of its {figure(profile.wall_ms)} ms for data."
    if waited < cost / 2:  # the clock counts only the part of a fetch in which the GPU idles
        fetching_ms = profile.totals.data_wait_ms or 0.0
        loss = f"Fetching takes the host {figure(fetching_ms)} ms a step, so it falls behind the GPU."
    yield Finding(
        code=CODE,
        op=ranges[0].name if ranges else None,
        cost_ms=cost,
        message=f"{loss} {advice}",
    )
