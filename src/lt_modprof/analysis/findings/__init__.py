"""Advice, one rule to a file.

A rule's `causes` picks events out of a GPU trace, and says what a fix would change. The step is replayed
without each cause. Its `find` reads only the finished profile, so it can run again once ranks or the clock
are added.
"""

from collections.abc import Hashable

from msgspec.structs import replace

from lt_modprof.analysis.findings import (
    allocator,
    attention_fallback,
    batch_preparation,
    buffer_broadcast,
    channels_last,
    cold_step,
    double_precision,
    exposed_communication,
    host_sync,
    idle_gpu,
    incomplete_trace,
    input_bound,
    launch_bound,
    mixed_precision,
    needless_copy,
    optimizer_loop,
    outlier_instance,
    outside_model,
    recompiles,
    slow_host,
    straggler,
    unbucketed_all_reduce,
    untypical_window,
)
from lt_modprof.analysis.gpu.dependencies import find_dependencies
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import StepReplay
from lt_modprof.analysis.step.account import step_account
from lt_modprof.analysis.step.bound import find_bound
from lt_modprof.profiles.schema import BudgetRow, Finding, ProfileData, WhatIf
from lt_modprof.trace.names import Kind

_NOTABLE_DIFFERENCE = 0.05
_REPLAYED_RULES = (
    allocator,
    attention_fallback,
    batch_preparation,
    buffer_broadcast,
    channels_last,
    double_precision,
    exposed_communication,
    host_sync,
    input_bound,
    launch_bound,
    mixed_precision,
    needless_copy,
    optimizer_loop,
    outlier_instance,
    slow_host,
    unbucketed_all_reduce,
)
_RULES = (
    *_REPLAYED_RULES,
    cold_step,
    incomplete_trace,
    outside_model,
    recompiles,
    straggler,
    untypical_window,
)


def cause_key(what_if: WhatIf) -> Hashable:
    """Equal for one cause on several ranks. Most rules name only where it costs the most, and that varies."""
    if what_if.code in (host_sync.CODE, needless_copy.CODE):
        return what_if.code, what_if.module, what_if.phase, what_if.op, what_if.source, what_if.callback
    if what_if.code in (outlier_instance.CODE, slow_host.CODE):
        return what_if.code, what_if.module, what_if.phase
    return what_if.code


def with_what_ifs(profile: ProfileData, evidence: GpuEvidence) -> ProfileData:
    """Each rule yields a few causes at most, so the time this takes grows only with the trace's length."""
    attribution, what_ifs = evidence.attribution, []
    rules = () if profile.idle_is_in_doubt else _REPLAYED_RULES
    if causes := [cause for rule in rules for cause in rule.causes(profile, evidence)]:
        replay = StepReplay(attribution, find_dependencies(attribution, evidence.waits), evidence.one_offs)
        what_ifs = [
            replace(
                each,
                kernel_ms=fix.kernel_ms(attribution.steps.weights),
                rank=profile.run.rank if profile.run.world_size > 1 else None,
                before_ms=replay.before_ms,
                after_ms=replay.step_ms(fix),
            )
            for each, fix in causes
        ]
    from_workers = any("MultiProcessing" in span.name for span in attribution.trace.by_kind[Kind.FETCH])
    return replace(profile, what_ifs=tuple(what_ifs), batches_from_workers=from_workers)


def with_findings(profile: ProfileData) -> ProfileData:
    """One list, the largest gain first. Gains do not add up: two fixes may save the same time."""
    rules = (incomplete_trace, outside_model) if profile.idle_is_in_doubt else _RULES
    findings = [_saying_whose_times(profile, finding) for rule in rules for finding in rule.find(profile)]
    if profile.what_ifs is None and not profile.idle_is_in_doubt:  # release 0.1.0's cannot be found again
        findings += [each for each in profile.findings if each.code in (host_sync.CODE, launch_bound.CODE)]
    if not profile.idle_is_in_doubt:
        findings += idle_gpu.find(profile, tuple(findings))
    findings.sort(key=lambda finding: -finding.cost_ms)
    return replace(with_account(profile), findings=tuple(findings))


def with_account(profile: ProfileData) -> ProfileData:
    """All that metrics and alerts need, for a look at a window before it is published."""
    return replace(profile, account=step_account(profile), bound=find_bound(profile))


def with_budget(profile: ProfileData, budget: tuple[BudgetRow, ...], steps: int) -> ProfileData:
    """For a profile that has its findings. Only the rule that reads the budget runs again."""
    profile = replace(profile, budget=budget, budget_steps=steps)
    findings = [each for each in profile.findings if each.code != outside_model.CODE]
    findings += outside_model.find(profile)
    findings.sort(key=lambda finding: -finding.cost_ms)
    return replace(profile, findings=tuple(findings))


def _saying_whose_times(profile: ProfileData, finding: Finding) -> Finding:
    """A cause's times are one rank's, and the profiled step's. The gain is of the ranks' unprofiled step."""
    key = finding.code, finding.module, finding.op, finding.count
    causes = [each for each in profile.what_ifs or () if (each.code, each.module, each.op, each.count) == key]
    if not causes or "profiled step" in finding.message:
        return finding
    words = []
    if abs(profile.totals.wall_ms - profile.wall_ms) > _NOTABLE_DIFFERENCE * profile.wall_ms:
        words.append("in a profiled step")
    if profile.ranks:
        ranks = {each.rank for each in causes}
        words.append("on one rank" if len(ranks) > 1 or None in ranks else f"on rank {causes[0].rank}")
    return replace(finding, message=f"{finding.message} (Measured {' '.join(words)}.)") if words else finding
