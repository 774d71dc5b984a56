"""Advice. Each finding has one file, which ends in its `Rule`."""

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
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.dependencies import find_dependencies
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import StepReplay
from lt_modprof.analysis.step.account import step_account
from lt_modprof.analysis.step.bound import find_bound
from lt_modprof.profiles.schema import BudgetRow, Finding, ProfileData, WhatIf
from lt_modprof.trace.names import Kind

_NOTABLE_DIFFERENCE = 0.05
# Findings with equal gains come in this order.
RULES = (
    allocator.RULE,
    attention_fallback.RULE,
    batch_preparation.RULE,
    buffer_broadcast.RULE,
    channels_last.RULE,
    double_precision.RULE,
    exposed_communication.RULE,
    host_sync.RULE,
    input_bound.RULE,
    launch_bound.RULE,
    mixed_precision.RULE,
    needless_copy.RULE,
    optimizer_loop.RULE,
    outlier_instance.RULE,
    slow_host.RULE,
    unbucketed_all_reduce.RULE,
    cold_step.RULE,
    incomplete_trace.RULE,
    outside_model.RULE,
    recompiles.RULE,
    straggler.RULE,
    untypical_window.RULE,
    idle_gpu.RULE,
)
_BY_CODE = {rule.code: rule for rule in RULES}


def is_caveat(finding: Finding) -> bool:
    rule = _BY_CODE.get(finding.code)  # a later release may have saved it
    return rule is not None and rule.is_caveat


def _with_one_row_per_cause(profile: ProfileData) -> ProfileData:
    """Merging keeps a row for each place, and ranks may find one cause in different places."""
    what_ifs: dict[Hashable, WhatIf] = {}
    for what_if in profile.what_ifs or ():
        key = _cause_key(what_if)
        what_ifs[key] = max(what_if, what_ifs.get(key, what_if), key=lambda each: each.size)
    by_cost = sorted(profile.findings, key=lambda finding: finding.cost_ms)
    findings = {_finding_key(finding): finding for finding in by_cost}
    profile = replace(profile, findings=tuple(findings.values()))
    return replace(profile, what_ifs=tuple(what_ifs.values())) if what_ifs else profile


def _cause_key(what_if: WhatIf) -> Hashable:
    """Equal for one cause on several ranks."""
    rule = _BY_CODE.get(what_if.code)
    fields = rule.cause_fields if rule else ()
    return what_if.code, *(getattr(what_if, field) for field in fields)


def _finding_key(finding: Finding) -> Hashable:
    """Equal for one finding on several ranks."""
    rule = _BY_CODE.get(finding.code)
    if rule and rule.cause_fields:
        return finding.code, finding.module, finding.op
    return finding.code


def with_what_ifs(profile: ProfileData, evidence: GpuEvidence) -> ProfileData:
    """Each rule yields a few causes at most, so the time this takes grows only with the trace's length."""
    attribution = evidence.attribution
    causes = []
    for rule in _rules_for(profile):
        if rule.causes:
            causes += list(rule.causes(profile, evidence))
    what_ifs = []
    if causes:
        replay = StepReplay(attribution, find_dependencies(attribution, evidence.waits), evidence.one_offs)
        for what_if, fix in causes:
            replayed = replace(
                what_if,
                kernel_ms=fix.kernel_ms(attribution.steps.weights),
                rank=profile.run.rank if profile.run.world_size > 1 else None,
                before_ms=replay.before_ms,
                after_ms=replay.step_ms(fix),
            )
            what_ifs.append(replayed)
    from_workers = any("MultiProcessing" in span.name for span in attribution.trace.by_kind[Kind.FETCH])
    return replace(profile, what_ifs=tuple(what_ifs), batches_from_workers=from_workers)


def with_account(profile: ProfileData) -> ProfileData:
    """All that metrics and alerts need, for a look at a window before it is published."""
    profile = replace(profile, account=step_account(profile))
    return replace(profile, bound=find_bound(profile))


def with_findings(profile: ProfileData) -> ProfileData:
    """One list, the largest gain first. Gains do not add up: two fixes may save the same time."""
    if profile.ranks:
        profile = _with_one_row_per_cause(profile)
    # The budget is of the whole run, so it must not count as explaining the idle time of these steps.
    window = with_account(replace(profile, budget=(), budget_steps=0))
    rules = _rules_for(window)
    findings: list[Finding] = []
    for rule in rules:
        if not rule.is_last_resort:
            findings += _find(rule, window)
    of_idle_time = tuple(each for each in findings if not _BY_CODE[each.code].shortens_kernels)
    for rule in rules:
        if rule.is_last_resort:
            findings += _find(rule, replace(window, findings=of_idle_time))
    return with_budget(replace(window, findings=tuple(findings)), profile.budget, profile.budget_steps)


def with_budget(profile: ProfileData, budget: tuple[BudgetRow, ...], steps: int) -> ProfileData:
    """For a profile that has its findings. Only the rules that read the budget run again."""
    profile = replace(profile, budget=budget, budget_steps=steps)
    findings: list[Finding] = []
    for rule in _rules_for(profile):
        if rule.reads_budget:
            findings += _find(rule, profile)
        else:
            findings += _found_earlier(rule, profile)
    findings.sort(key=lambda finding: -finding.cost_ms)
    return replace(profile, findings=tuple(findings))


def _rules_for(profile: ProfileData) -> list[Rule]:
    return [rule for rule in RULES if rule.survives_lost_records or not profile.idle_is_in_doubt]


def _find(rule: Rule, profile: ProfileData) -> list[Finding]:
    if rule.keeps_saved_findings and profile.what_ifs is None:
        return _found_earlier(rule, profile)
    return [_saying_whose_times(profile, finding) for finding in rule.find(profile)]


def _found_earlier(rule: Rule, profile: ProfileData) -> list[Finding]:
    return [finding for finding in profile.findings if finding.code == rule.code]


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
        if len(ranks) > 1 or None in ranks:
            words.append("on one rank")
        else:
            words.append(f"on rank {causes[0].rank}")
    if not words:
        return finding
    return replace(finding, message=f"{finding.message} (Measured {' '.join(words)}.)")
