"""Checks the module names in `watch` and in alerts against the model, before training."""

from typing import TYPE_CHECKING

from lt_modprof.analysis.folding import group_names, matches
from lt_modprof.capture import module_tree
from lt_modprof.errors import warn
from lt_modprof.recording.monitor import Monitor

if TYPE_CHECKING:
    from torch import nn


def warn_of_idle_patterns(monitor: Monitor, model: "nn.Module", force_eager: bool) -> None:
    patterns = [("watch", pattern) for pattern in monitor.watch]
    patterns += [("alert", rule.module) for rule in monitor.rules if rule.module is not None]
    if not patterns:
        return
    infos = module_tree.walk(model, force_eager).infos
    groups = group_names(infos)
    compiled: set[str | None] = set()  # with all below them
    for info in infos:
        if info.compiled or info.parent in compiled:
            compiled.add(info.name)
    timed = {name for info in infos if info.parent not in compiled for name in (info.name, groups[info.name])}
    for purpose, pattern in patterns:
        if not any(matches(name, pattern) for name in timed):
            hidden = any(matches(name, pattern) for name in (*groups, *groups.values()))
            reason = "only modules inside a compiled region" if hidden else "no module"
            warn(f"the {purpose} pattern {pattern!r} matches {reason}, so it will have no effect.")
