"""The step waits for its batch."""

from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import MIN_INPUT_SHARE, Cause, host_time, saved_ms
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.step.account import data_wait_ms, step_name
from lt_modprof.analysis.step.odd_step import holds_start_up
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf
from lt_modprof.trace.names import WORKER_BATCH, WORKER_ITEMS

CODE = "input-bound"
MIN_REPLAYED_SHARE = 0.02  # well below what is reported, since recording makes the step longer
# Where loading is not seen it is only a guess, which needs more to go by.
MIN_PAUSE_SHARE, MIN_PAUSE_MS = 0.2, 5.0
UNSEEN_ADVICE = (
    "That is likely loading, which is not seen here. If so, load ahead in a DataLoader's workers. "
    "p.batches(...) times any loader."
)


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    fetching_ms = profile.totals.data_wait_ms or 0.0
    if fetching_ms > MIN_REPLAYED_SHARE * profile.totals.wall_ms:
        yield WhatIf(code=CODE, spent_ms=fetching_ms), Fix(host=evidence.batch.fetching)


def find(profile: ProfileData) -> Iterator[Finding]:
    waited = data_wait_ms(profile)
    if waited is None:
        yield from _likely_loading(profile)
        return
    cost = waited
    replayed = [saved_ms(profile, each) for each in profile.what_ifs or () if each.code == CODE]
    # Workers get ahead while recording slows the step, so of them only the clock knows.
    if replayed and not (profile.clock and profile.batches_from_workers):
        cost = max(sum(replayed), waited)
    if not cost or cost < MIN_INPUT_SHARE * profile.wall_ms:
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
    elif profile.run.framework is None and not profile.batches_from_workers:  # it may be no DataLoader
        advice = (
            "Load in a DataLoader with more num_workers. dataloader_workers=True shows where their time goes."
        )
    else:
        advice = "Raise num_workers, and pass dataloader_workers=True to see where the workers' time goes."
    step = step_name(profile).capitalize()
    loss = f"{step} waits {figure(waited)} ms of its {figure(profile.wall_ms)} ms for data."
    if cost > waited * 1.01:  # the wait is only the part of a fetch in which the GPU idles
        behind = f"Fetching {host_time(profile, CODE)}"
        loss = behind if waited < cost / 2 else f"{loss} {behind}"
    yield Finding(
        code=CODE,
        op=ranges[0].name if ranges else None,
        cost_ms=cost,
        message=f"{loss} {advice}",
    )


def _likely_loading(profile: ProfileData) -> Iterator[Finding]:
    """On a GPU a pause costs only what the replay says, and slow_host tells of it."""
    totals = profile.totals
    if profile.device == "cuda" or profile.has_host_times_only or profile.run.framework:
        return
    if totals.before_forward is None or totals.before_backward is None:
        return
    if profile.run.steps_from or holds_start_up(profile):  # the first step may hold the building of the model
        return
    ms, place = max((totals.before_forward.ms, "forward"), (totals.before_backward.ms, "backward"))
    if ms >= max(MIN_PAUSE_SHARE * totals.wall_ms, MIN_PAUSE_MS):
        yield Finding(
            code=CODE,
            cost_ms=min(ms, profile.wall_ms),
            up_to=True,
            message=f"A profiled step spends {figure(ms)} of its {figure(totals.wall_ms)} ms outside the "
            f"model, before {place}. {UNSEEN_ADVICE}",
        )


RULE = Rule(code=CODE, find=find, causes=causes)
