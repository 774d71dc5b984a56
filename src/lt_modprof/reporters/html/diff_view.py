"""The view of two profiles: the same picture, with each module's change."""

from collections.abc import Sequence

from msgspec.structs import astuple, replace

from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.schema import ModuleRow, ProfileData
from lt_modprof.regression.changes import Change
from lt_modprof.regression.diff import ModuleDiff, OperatorDiff, compare_and_adjust
from lt_modprof.reporters.html.profile_view import MEMORY_ROWS_SHOWN
from lt_modprof.reporters.html.tree_nodes import tree_nodes
from lt_modprof.reporters.html.view import (
    Delta,
    Node,
    NodeChange,
    NodeTimes,
    OperatorChange,
    Split,
    StepChange,
    Tone,
    View,
)
from lt_modprof.reporters.sections.diff_report import (
    diff_notes,
    diff_verdict,
    module_outcome,
    named_changes,
    operator_changes,
    step_labels,
    step_lines,
)
from lt_modprof.reporters.sections.headline import model_name, subtitle
from lt_modprof.reporters.sections.memory_use import memory_change_card
from lt_modprof.reporters.sections.notes import NO_MODULES, note_on_ranks
from lt_modprof.reporters.sections.sources import SourceFiles
from lt_modprof.reporters.sections.step_bar import Measure, measure
from lt_modprof.reporters.sections.values import short

_NOTHING = NodeTimes(*[Split.of(0, 0, 0)] * 3)
# A phase takes the colour of its module's change only if it holds this much of that change.
_PHASE_SHARE = 0.2
_OPERATORS_SHOWN = 30


def diff_view(before: ProfileData, after: ProfileData, sources: Sequence[SourceFiles] = ()) -> View:
    measured = before
    diff, before, after = compare_and_adjust(before, after)
    named = (*diff.regressions, *diff.improvements)
    instances = []
    if any(row.name != row.group for row in (*before.modules, *after.modules)):
        instances = _tree(before.modules, after.modules, diff.instances, named)
    culprits = [change.module for change in diff.regressions if change.module is not None]
    labels = step_labels(before, after)
    notes = diff_notes(diff)
    operators = []
    if not before.modules and not after.modules:
        notes.append(NO_MODULES)
        operators = operator_changes(before, after, _OPERATORS_SHOWN)
    return View(
        kind="diff",
        title=f"{model_name(after)}: what changed",
        subtitles=[f"Before: {subtitle(before)}", f"After: {subtitle(after)}"],
        notes=notes,
        operator_remark=note_on_ranks(after) if after.ranks else "",
        measures=[
            measure(after, diff.device, "after", "After"),
            _scaled_like_modules(measure(before, diff.device, "before", "Before"), measured, before),
        ],
        advice=named_changes(diff),
        verdict=diff_verdict(diff) or None,
        folded=_tree(fold(before.modules), fold(after.modules), diff.modules, named, instances),
        instances=instances or None,
        first_choice=next(iter([*culprits, *(row.name for row in diff.modules)]), None),
        memory=memory_change_card(diff.memory, MEMORY_ROWS_SHOWN),
        sources=list(sources),
        operator_changes=list(map(_operator_change, operators)),
        step_changes=[
            StepChange(labels.get(label, label), old, new, _delta(old, new), outcome)
            for label, old, new, outcome in step_lines(diff)
        ],
    )


def _scaled_like_modules(side: Measure, measured: ProfileData, adjusted: ProfileData) -> Measure:
    """Or the modules' shares would be of another step than their times."""
    old, new = (sum(row.mean_rank_ms for row in each.modules) for each in (measured, adjusted))
    return replace(side, busy_ms=short(side.busy_ms * new / old)) if old else side


def _operator_change(op: OperatorDiff) -> OperatorChange:
    return op.name, op.phase, short(op.before_ms), short(op.after_ms), _delta(op.before_ms, op.after_ms)


def _delta(before: float, after: float) -> Delta:
    return Delta(short(after - before), short(100 * (after / before - 1)) if before else None)


def _tree(
    before: Sequence[ModuleRow],
    after: Sequence[ModuleRow],
    diffs: Sequence[ModuleDiff],
    named: Sequence[Change],
    instances: Sequence[Node] = (),
) -> list[Node]:
    old, new = ({row.name: row.times for row in rows} for rows in (before, after))
    nodes = tree_nodes(
        [*after, *(row for row in before if row.name not in new)], {"after": new, "before": old}
    )
    by_name: dict[str | None, ModuleDiff] = {diff.name: diff for diff in diffs}
    changed_with_children = {change.module for change in named if change.with_children}
    # For each node and phase, the sum of the significant changes in and below it.
    held = [[0.0] * 4 for _ in nodes]
    # One instance's change can drown in the noise of its group, which must still lead the reader to it.
    places = {node.name: index for index, node in enumerate(nodes)}
    for instance in instances:
        if instance.group is not None and not by_name[instance.group].significant:
            held[places[instance.group]] = _plus(held[places[instance.group]], _marked(instance))
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        was, now = (node.times.get(key, _NOTHING) for key in ("before", "after"))
        diff = by_name.get(node.name)
        together = node.name in changed_with_children
        moved = _significant(was.area, now.area) if together else [0.0] * 4
        if diff and not together and (diff.significant or _came_or_went(diff)):
            moved = _significant(was.own, now.own)
        areas = tuple(map(_delta, astuple(was.area), astuple(now.area)))
        outcome = module_outcome(diff) if diff else "same"
        operators = diff.operators if diff else ()
        change = NodeChange(
            own=_delta(was.own.all, now.own.all),
            total=_delta(was.total.all, now.total.all),
            own_tone=outcome,
            areas=areas,
            tones=tuple(
                _tone(outcome, area.ms, ms, below)
                for area, ms, below in zip(areas, moved, held[index], strict=True)
            ),
            operators=tuple(map(_operator_change, operators)),
        )
        nodes[index] = replace(node, change=change)
        if node.parent >= 0:
            held[node.parent] = _plus(held[node.parent], held[index], moved)
    return nodes


def _came_or_went(diff: ModuleDiff) -> bool:
    return not (diff.before and diff.after) and diff.verdict != "moved"


def _plus(*rows: list[float]) -> list[float]:
    return [sum(column) for column in zip(*rows, strict=True)]


def _marked(node: Node) -> list[float]:
    """A finished node's change in the phases that are coloured for it."""
    assert node.change is not None
    pairs = zip(node.change.areas, node.change.tones, strict=True)
    return [delta.ms if tone in ("slower", "faster") else 0.0 for delta, tone in pairs]


def _significant(before: Split, after: Split) -> list[float]:
    changes = [new - old for old, new in zip(astuple(before), astuple(after), strict=True)]
    whole = changes[-1]
    return [ms if whole and ms / whole >= _PHASE_SHARE else 0.0 for ms in changes]


def _tone(outcome: Tone, shown_ms: float, own_ms: float, below_ms: float) -> Tone:
    """For the figure with children, whose direction it must never contradict."""
    if outcome in ("added", "removed"):
        return outcome
    if own_ms * shown_ms > 0:
        return "slower" if own_ms > 0 else "faster"
    if below_ms * shown_ms > 0:
        return "holds-slower" if below_ms > 0 else "holds-faster"
    if outcome == "moved" or (outcome == "unclear" and shown_ms > 0):
        return outcome
    return "mixed" if own_ms or below_ms else "same"
