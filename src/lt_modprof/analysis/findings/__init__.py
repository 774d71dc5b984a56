"""Advice. Each rule reads a finished profile, so it can run again once ranks or the clock are added."""

from msgspec.structs import replace

from lt_modprof.analysis.findings import (
    cold_step,
    exposed_communication,
    host_sync,
    incomplete_trace,
    input_bound,
    launch_bound,
    outlier_instance,
    outside_model,
    recompiles,
    straggler,
    untypical_window,
)
from lt_modprof.schema import ProfileData

_RULES = (
    cold_step,
    exposed_communication,
    host_sync,
    incomplete_trace,
    input_bound,
    launch_bound,
    outlier_instance,
    outside_model,
    recompiles,
    straggler,
    untypical_window,
)


def with_findings(profile: ProfileData) -> ProfileData:
    # Lost kernels look like idle time.
    rules = (incomplete_trace, outside_model) if profile.lacks_kernels else _RULES
    findings = [finding for rule in rules for finding in rule.find(profile)]
    return replace(profile, findings=tuple(sorted(findings, key=lambda finding: -finding.cost_ms)))
