"""The view of two profiles: the same picture, with each module's change."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import astuple, replace

from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.schema import ModuleRow, ProfileData
from lt_modprof.regression.changes import Change
from lt_modprof.regression.diff import DiffData, ModuleDiff, compare_and_adjust
from lt_modprof.reporters.diff_text import remarks, with_cause, without_regressions
from lt_modprof.reporters.html import memory_card, tree
from lt_modprof.reporters.html.report import model_name, subtitle
from lt_modprof.reporters.html.step import has_recompute, measure
from lt_modprof.reporters.html.view import (
    Advice,
    Delta,
    Node,
    NodeChange,
    NodeTimes,
    OperatorChange,
    Source,
    Split,
    StepChange,
    Tone,
    View,
    short,
)
from lt_modprof.reporters.notes import NO_MODULES

_NOTHING = NodeTimes(*[Split.of(0, 0, 0)] * 3)
# A phase takes the colour of its module's change only if it holds this much of that change.
_PHASE_SHARE = 0.2
_OPERATORS_SHOWN = 30


def diff_view(before: ProfileData, after: ProfileData, sources: Sequence[Source] = ()) -> View:
    diff, before, after = compare_and_adjust(before, after)
    named = (*diff.regressions, *diff.improvements)
    instances = []
    if any(row.name != row.group for row in (*before.modules, *after.modules)):
        instances = _tree(before.modules, after.modules, diff.instances, named)
    culprits = [change.module for change in diff.regressions if change.module is not None]
    labels = {"cuda": "GPU kernels", "data_wait": "data wait"}
    if has_recompute(before) or has_recompute(after):
        labels["backward"] = "backward + recompute"
    return View(
        kind="diff",
        title=f"{model_name(after)}: what changed",
        subtitles=[f"Before: {subtitle(before)}", f"After: {subtitle(after)}"],
        notes=[*remarks(diff), *([] if before.modules or after.modules else [NO_MODULES])],
        measures=[
            measure(after, diff.device, "after", "After"),
            measure(before, diff.device, "before", "Before"),
        ],
        advice=[_advice(change, diff) for change in named],
        verdict=None if diff.regressions else without_regressions(diff),
        folded=_tree(fold(before.modules), fold(after.modules), diff.modules, named, instances),
        instances=instances or None,
        first_choice=next(iter([*culprits, *(row.name for row in diff.modules)]), None),
        memory=memory_card.of_changes(diff.memory),
        sources=list(sources),
        operator_changes=[] if before.modules or after.modules else _operator_changes(before, after),
        step_changes=[
            StepChange(
                labels.get(change.quantity, change.quantity),
                change.before_ms,
                change.after_ms,
                _delta(change.before_ms, change.after_ms),
                _direction(change.increase_ms)
                if change.significant
                else "unclear"
                if change in diff.unclear
                else "same",
            )
            for change in diff.step
            if change.before_ms or change.after_ms
        ],
    )


def _operator_changes(before: ProfileData, after: ProfileData) -> list[OperatorChange]:
    times: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for side, profile in enumerate((before, after)):
        for row in profile.operators:
            times[row.name, row.phase][side] += row.ms
    largest = sorted(times.items(), key=lambda item: (-abs(item[1][1] - item[1][0]), -item[1][1]))
    return [
        (*key, short(old), short(new), _delta(old, new)) for key, (old, new) in largest[:_OPERATORS_SHOWN]
    ]


def _advice(change: Change, diff: DiffData) -> Advice:
    return Advice(cost_ms=change.increase_ms, message=f"{with_cause(change, diff)}.", module=change.module)


def _delta(before: float, after: float) -> Delta:
    return Delta(short(after - before), short(100 * (after / before - 1)) if before else None)


def _direction(change_ms: float) -> Tone:
    return "slower" if change_ms > 0 else "faster"


def _tree(
    before: Sequence[ModuleRow],
    after: Sequence[ModuleRow],
    diffs: Sequence[ModuleDiff],
    named: Sequence[Change],
    instances: Sequence[Node] = (),
) -> list[Node]:
    old, new = ({row.name: row.times for row in rows} for rows in (before, after))
    nodes = tree.nodes(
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
        change = NodeChange(
            own=_delta(was.own.all, now.own.all),
            total=_delta(was.total.all, now.total.all),
            own_tone=_added_or_removed(node) or (diff.verdict if diff else "same"),
            areas=areas,
            tones=tuple(
                _added_or_removed(node) or _tone(diff, area.ms, ms, below)
                for area, ms, below in zip(areas, moved, held[index], strict=True)
            ),
            operators=tuple(
                (
                    op.name,
                    op.phase,
                    short(op.before_ms),
                    short(op.after_ms),
                    _delta(op.before_ms, op.after_ms),
                )
                for op in (diff.operators if diff else ())
            ),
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


def _added_or_removed(node: Node) -> Tone | None:
    return "added" if "before" not in node.times else "removed" if "after" not in node.times else None


def _tone(diff: ModuleDiff | None, shown_ms: float, own_ms: float, below_ms: float) -> Tone:
    """For the figure with children, whose direction it must never contradict."""
    if own_ms * shown_ms > 0:
        return _direction(own_ms)
    if below_ms * shown_ms > 0:
        return "holds-slower" if below_ms > 0 else "holds-faster"
    if diff and (diff.verdict == "moved" or (diff.verdict == "unclear" and shown_ms > 0)):
        return diff.verdict
    return "mixed" if own_ms or below_ms else "same"
