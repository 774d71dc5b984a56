"""Checks the module names in `watch` and in alerts against the model."""

from lt_modprof.capture.module_names import ModuleNames
from lt_modprof.capture.target import Target
from lt_modprof.errors import warn_on_failure
from lt_modprof.options import Options
from lt_modprof.profiles.folding import group_names, matches
from lt_modprof.recording.monitor import Monitor
from lt_modprof.recording.protocols import Loop
from lt_modprof.recording.run_state import RunState


def check_patterns(state: RunState, loop: Loop, options: Options) -> None:
    """The warnings come with the first profile."""
    with warn_on_failure("check the module names"):
        monitor = state.monitors["train"]
        if monitor.watch or monitor.rules:
            state.pattern_warnings = _unsure_patterns(monitor, loop.target(), options.force_eager)


def _unsure_patterns(monitor: Monitor, target: Target, force_eager: bool) -> list[tuple[str, str]]:
    """Each with the warning for if it has no row.

    Only a profile tells whether we see into a compiled region, and what runs outside the model.
    """
    patterns = [("watch", pattern) for pattern in monitor.watch]
    patterns += [("alert", rule.module) for rule in monitor.rules if rule.module is not None]
    if not patterns:
        return []
    infos = ModuleNames(target.model, None, target.holders, target.marks_root, force_eager).infos.values()
    groups = group_names(infos)
    compiled: set[str | None] = set()  # with all below them
    for info in infos:
        if info.compiled or info.parent in compiled:
            compiled.add(info.name)
    outer = {name for info in infos if info.parent not in compiled for name in (info.name, groups[info.name])}
    unsure = []
    for purpose, pattern in patterns:
        if any(matches(name, pattern) for name in outer):
            continue
        found = "no module"
        if any(matches(name, pattern) for name in (*groups, *groups.values())):
            found = "only modules inside a compiled region, and none of them has a row in the profile"
        warning = f"the {purpose} pattern {pattern!r} matches {found}, so it has no effect."
        unsure.append((pattern, warning))
    return unsure
