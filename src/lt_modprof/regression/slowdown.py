"""Says why training has become slower, from a window before and one after."""

from msgspec.structs import replace

from lt_modprof.profiles.job_facts import StepTimeChange
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.regression.alerts import AlertEvent, event
from lt_modprof.regression.changes import Change

_STEP_CULPRITS = ("data_wait", "preparation", "communication", "optimizer")


def explain(good: ProfileData, slow: ProfileData, found: StepTimeChange) -> AlertEvent:
    from lt_modprof.regression.comparison import Comparison  # reports do without numpy

    # The clock has shown the slowdown already, so a suspect need not be significant by itself.
    comparison = Comparison([replace(good, clock=None)], replace(slow, clock=None))
    suspects = comparison.tree.culprits(each for each in comparison.suspects if each.module is not None)
    suspects += [
        each for each in comparison.suspects if each.module is None and each.quantity in _STEP_CULPRITS
    ]
    conditions = [
        f"It began at batch {found.step}.",  # the alert goes by the step of the trackers, which may be lower
        *comparison.conditions.doubts,
        *comparison.conditions.notes,
    ]
    step = Change(module=None, quantity="wall", before_ms=found.before_ms, after_ms=found.after_ms)
    opening = f"steps slowed from {figure(step.before_ms, 4)} to {figure(step.after_ms, 4)} ms"
    culprit = max(suspects, key=lambda change: change.increase_ms, default=None)
    if culprit is None:
        nothing = f"{opening}, but no module, data loading or communication stands out."
        if slow.data_wait_ms is None:
            nothing = f"{opening}, but no module or communication stands out. Loading is not seen."
        return event(slow, step, " ".join([nothing, *conditions]))
    stragglers = [finding.message for finding in slow.findings if finding.code == "straggler"]
    return event(slow, culprit, " ".join([f"{opening}: {culprit}.", *stragglers, *conditions]))
