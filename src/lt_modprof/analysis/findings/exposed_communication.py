"""Collectives run while nothing else does."""

from collections.abc import Iterator

from lt_modprof.analysis.findings import straggler, unbucketed_all_reduce
from lt_modprof.analysis.findings.gain import Cause, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.step.stages import stage_imbalance
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ProfileData, WhatIf

CODE = "exposed-communication"
MIN_SHARE = 0.1


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    exposed_ms = profile.totals.exposed_communication_ms
    if exposed_ms > MIN_SHARE * profile.totals.wall_ms:
        on_host = evidence.host.in_phases(["communication"]) if evidence.attribution.collectives else []
        fix = Fix(host=on_host, events=dict.fromkeys(evidence.by_kind["communication"], 0.0))
        yield WhatIf(code=CODE, spent_ms=exposed_ms), fix


def find(profile: ProfileData) -> Iterator[Finding]:
    if profile.run.pipeline_length > 1 or stage_imbalance(profile):
        return  # a stage waits for the others' compute, which no quicker exchange shortens
    totals = profile.totals
    account = profile.account
    gain = account.communication_ms if account else totals.exposed_communication_ms  # on a CPU, all of it
    if profile.what_ifs is not None:
        gain = max((gain for _, gain in gains(profile, CODE)), default=0.0)
    if any(each.cost_ms > gain / 2 for each in unbucketed_all_reduce.find(profile)):
        return
    # The last rank to arrive waits for nobody. No quicker exchange saves more than its time.
    gain = min(
        [
            gain - straggler.waited_for_ms(profile),
            *(row.totals.exposed_communication_ms for row in profile.ranks),
        ]
    )
    if gain > MIN_SHARE * min(totals.wall_ms, profile.wall_ms):
        ways = (
            "gradient accumulation, or a larger batch" if profile.run.stage == "train" else "a larger batch"
        )
        yield Finding(
            code=CODE,
            cost_ms=gain,
            up_to=True,
            message=f"{figure(totals.exposed_communication_ms)} ms of {figure(totals.communication_ms)} ms "
            "of communication a profiled step is not hidden behind compute; waiting for a slower rank counts "
            f"too. Try more work between exchanges: {ways}.",
        )


RULE = Rule(code=CODE, find=find, causes=causes, reads_budget=True)
