"""What is said of a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from lt_modprof.profiles.labels import label, typed_label
from lt_modprof.profiles.schema import Phase, ProfileData, Times
from lt_modprof.regression.changes import FACTOR_FROM_PCT, Change
from lt_modprof.regression.diff import DiffData, ModuleDiff, ModuleVerdict, OperatorDiff
from lt_modprof.reporters.sections.advice import Advice
from lt_modprof.reporters.sections.blocks import (
    BULLET,
    Caption,
    Report,
    Section,
    Table,
    paragraphs,
    report_of,
    table_of,
)
from lt_modprof.reporters.sections.memory_use import memory_change_table
from lt_modprof.reporters.sections.step_bar import has_recompute
from lt_modprof.reporters.sections.values import listed, ms

Outcome = ModuleVerdict | Literal["added", "removed"]

_NO_TIME = Times(0, 0, 0, 0, 0, 0)
_MARKS = {"slower": "!", "faster": "!", "unclear": "?"}
_SIDE_LINES = 3  # of speed-ups, and of what is unclear
_OPERATORS_NAMED = 2


class StepLine(NamedTuple):
    label: str
    before_ms: float
    after_ms: float
    outcome: Outcome


class ModuleChangeTable(Table, frozen=True, kw_only=True):
    operators: tuple[tuple[tuple[str, str], ...], ...]  # the names and changes in each row's last cell


def report_on_changes(diff: DiffData, top_k: int) -> Report:
    legend = f"{diff.device.upper()} ms per step; ! marks a change beyond noise, ? one that may be noise"
    one_sided = [
        f"{title}: {listed([label(name) for name in names], top_k)}"
        for title, names in (("Added", diff.added), ("Removed", diff.removed))
        if names
    ]
    return report_of(
        _opening(diff, top_k),
        paragraphs(diff_notes(diff)),
        (Caption(legend), _step_table(diff)),
        _module_table([row for row in diff.modules[:top_k] if row.change_ms]),
        memory_change_table(diff.memory, top_k),
        paragraphs(one_sided),
    )


def diff_verdict(diff: DiffData) -> str:
    """Empty where there are slowdowns to list, which speak for themselves."""
    if diff.regressions:
        return ""
    return " ".join(["Inconclusive.", *diff.doubts]) if diff.doubts else "No significant slowdown."


def diff_notes(diff: DiffData) -> list[str]:
    """Without slowdowns, the doubts are in the verdict."""
    return [*diff.doubts, *diff.caveats] if diff.regressions else list(diff.caveats)


def named_changes(diff: DiffData) -> list[Advice]:
    """What decides the verdict comes first. Beside a slowdown, what is unclear is only marked in tables."""
    kinds: list[tuple[Literal["slower", "unclear", "faster"], Sequence[Change]]] = [
        ("slower", diff.regressions) if diff.regressions else ("unclear", diff.unclear),
        ("faster", diff.improvements),
    ]
    if diff.verdict == "not slower":
        kinds.reverse()
    return [
        Advice(cost_ms=each.increase_ms, message=_with_cause(each, diff), module=each.module, outcome=outcome)
        for outcome, changes in kinds
        for each in changes
    ]


def step_lines(diff: DiffData) -> list[StepLine]:
    lines = []
    for change in diff.step:
        if change.before_ms or change.after_ms:
            name = change.quantity.replace("_", " ")
            lines.append(StepLine(name, change.before_ms, change.after_ms, _step_outcome(change, diff)))
    return lines


def step_labels(before: ProfileData, after: ProfileData) -> dict[str, str]:
    """For the labels of `step_lines` that the page has room to spell out."""
    labels = {"cuda": "GPU kernels"}
    if has_recompute(before) or has_recompute(after):
        labels["backward"] = "backward + recompute"
    return labels


def module_outcome(row: ModuleDiff) -> Outcome:
    if row.before is None:
        return "added"
    if row.after is None:
        return "removed"
    return row.verdict


def operator_changes(before: ProfileData, after: ProfileData, top_k: int) -> list[OperatorDiff]:
    """What can be compared of traces without modules. The largest change first."""
    times: dict[tuple[str, Phase], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for side, profile in enumerate((before, after)):
        for row in profile.operators:
            times[row.name, row.phase][side] += row.ms
    changes = [OperatorDiff(name, phase, old, new) for (name, phase), (old, new) in times.items()]
    changes.sort(key=lambda op: (-abs(op.after_ms - op.before_ms), -op.after_ms))
    return changes[:top_k]


def _step_outcome(change: Change, diff: DiffData) -> Outcome:
    if change.significant:
        return "slower" if change.increase_ms > 0 else "faster"
    return "unclear" if change in diff.unclear else "same"


def _opening(diff: DiffData, top_k: int) -> Section:
    section = paragraphs([diff_verdict(diff)])
    for outcome, changes in groupby(named_changes(diff), lambda change: change.outcome):
        sentences = [change.message for change in changes]
        if outcome == "slower":
            section += paragraphs(sentences[:top_k], BULLET)
        else:
            section += paragraphs(sentences[:_SIDE_LINES], "Faster: " if outcome == "faster" else "Unclear: ")
    return section


def _with_cause(change: Change, diff: DiffData) -> str:
    """The change, and the recomputation or the operator that holds most of it."""
    if not (change.before_ms and change.after_ms):
        return str(change)
    for row in (*diff.modules, *diff.instances):
        if row.name != change.module:
            continue
        before, after = row.before or _NO_TIME, row.after or _NO_TIME
        field = "recompute_ms" if change.with_children else "self_recompute_ms"
        causes = [("recomputation", getattr(after, field) - getattr(before, field))]
        if not change.with_children:
            causes += [(op.name, op.after_ms - op.before_ms) for op in row.operators[:1]]
        for name, change_ms in causes:
            if change.increase_ms and change_ms / change.increase_ms > 0.5:
                return f"{change}, mostly in {name}"
    return str(change)


def _step_table(diff: DiffData) -> Table:
    rows = [
        [name, ms(before), ms(after), percent_change(before, after), _MARKS.get(outcome, "")]
        for name, before, after, outcome in step_lines(diff)
    ]
    return table_of(["step", "before", "after", "change", ""], rows, note_columns=1)


def _module_table(modules: Sequence[ModuleDiff]) -> ModuleChangeTable:
    rows, operators = [], []
    for row in modules:
        named = tuple(
            (op.name, f"{op.after_ms - op.before_ms:+.3f}") for op in row.operators[:_OPERATORS_NAMED]
        )
        operators.append(named)
        rows.append((*_module_cells(row), ", ".join(f"{name} {change}" for name, change in named)))
    return ModuleChangeTable(
        columns=("module (self time)", "before", "after", "change", "forward", "backward", "", "operators"),
        rows=tuple(rows),
        note_columns=2,
        operators=tuple(operators),
    )


def _module_cells(row: ModuleDiff) -> list[str]:
    before, after = row.before or _NO_TIME, row.after or _NO_TIME
    forward = after.self_forward_ms - before.self_forward_ms
    change: str = module_outcome(row)
    if change not in ("added", "removed", "moved"):
        change = percent_change(before.self_ms, after.self_ms)
    return [
        typed_label(row.name, row.type),
        ms(before.self_ms if row.before else None),
        ms(after.self_ms if row.after else None),
        change,
        f"{forward:+.3f}",
        f"{row.change_ms - forward:+.3f}",
        _MARKS.get(row.verdict, ""),
    ]


def percent_change(before: float, after: float) -> str:
    if not before:
        return "new" if after else ""
    is_huge = 100 * (after / before - 1) >= FACTOR_FROM_PCT
    return f"{after / before:,.0f}x" if is_huge else f"{after / before - 1:+.1%}"
