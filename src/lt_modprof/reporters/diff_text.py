"""The text form of a comparison."""

from collections.abc import Sequence

from lt_modprof.profiles.labels import label, typed_label
from lt_modprof.profiles.schema import Times
from lt_modprof.regression.changes import FACTOR_FROM_PCT, Change
from lt_modprof.regression.diff import DiffData, ModuleDiff
from lt_modprof.reporters.memory_text import change_table
from lt_modprof.reporters.terminal import WIDTH, clipped, ms, paragraph, sections, table

_NO_TIME = Times(0, 0, 0, 0, 0, 0)
_MARKS = {"slower": "!", "faster": "!", "unclear": "?"}
_SIDE_LINES = 3  # of speed-ups, and of what is unclear
_LEAST_FOR_OPERATORS = 22  # columns


def diff_report(diff: DiffData, top_k: int = 10) -> str:
    step = [
        [
            c.quantity.replace("_", " "),
            ms(c.before_ms),
            ms(c.after_ms),
            _percent(c.before_ms, c.after_ms),
            "!" if c.significant else "?" if c in diff.unclear else "",
        ]
        for c in diff.step
        if c.before_ms or c.after_ms
    ]
    listed = [("* ", diff.regressions[:top_k]), ("Faster: ", diff.improvements[:_SIDE_LINES])]
    if not diff.regressions:
        listed.insert(0, ("Unclear: ", diff.unclear[:_SIDE_LINES]))
    lines = [
        paragraph(with_cause(change, diff), first=first) for first, changes in listed for change in changes
    ]
    return sections(
        "\n".join(lines if diff.regressions else [paragraph(without_regressions(diff)), *lines]),
        "\n".join(map(paragraph, remarks(diff))),
        f"{diff.device.upper()} ms per step; ! marks a change beyond noise, ? one that may be noise\n"
        + table(["step", "before", "after", "change", ""], step, notes=1),
        _module_table([row for row in diff.modules[:top_k] if row.change_ms]),
        change_table(diff.memory, top_k),
        "\n".join(
            paragraph(f"{title}: {_some(names, top_k)}")
            for title, names in (("Added", diff.added), ("Removed", diff.removed))
            if names
        ),
    )


def without_regressions(diff: DiffData) -> str:
    """The verdict, where there is no slowdown to list."""
    return " ".join(["Inconclusive.", *diff.doubts]) if diff.doubts else "No significant slowdown."


def remarks(diff: DiffData) -> list[str]:
    return [*(diff.doubts if diff.regressions else ()), *diff.caveats]


def with_cause(change: Change, diff: DiffData) -> str:
    """The change, and the recomputation or the operator that holds most of it."""
    if not (change.before_ms and change.after_ms):
        return str(change)
    for row in (row for row in (*diff.modules, *diff.instances) if row.name == change.module):
        before, after = row.before or _NO_TIME, row.after or _NO_TIME
        field = "recompute_ms" if change.with_children else "self_recompute_ms"
        causes = [("recomputation", getattr(after, field) - getattr(before, field))]
        if not change.with_children:
            causes += [(op.name, op.after_ms - op.before_ms) for op in row.operators[:1]]
        for name, change_ms in causes:
            if change.increase_ms and change_ms / change.increase_ms > 0.5:
                return f"{change}, mostly in {name}"
    return str(change)


def _module_table(rows: Sequence[ModuleDiff]) -> str:
    if not rows:
        return ""
    headers = ["module (self time)", "before", "after", "change", "forward", "backward", ""]
    lines = list(map(_module_line, rows))
    used = max(map(len, table(headers, lines, notes=1).splitlines())) + 2
    room = max(WIDTH - used, _LEAST_FOR_OPERATORS)
    lines = [[*line, _operators(row, room)] for line, row in zip(lines, rows, strict=True)]
    return table([*headers, "operators"], lines, notes=2)


def _module_line(row: ModuleDiff) -> list[str]:
    before, after = row.before or _NO_TIME, row.after or _NO_TIME
    forward = after.self_forward_ms - before.self_forward_ms
    change = "added" if row.before is None else "removed" if row.after is None else None
    if row.verdict == "moved":
        change = change or "moved"
    return [
        typed_label(row.name, row.type),
        ms(before.self_ms if row.before else None),
        ms(after.self_ms if row.after else None),
        change or _percent(before.self_ms, after.self_ms),
        f"{forward:+.3f}",
        f"{row.change_ms - forward:+.3f}",
        _MARKS.get(row.verdict, ""),
    ]


def _operators(row: ModuleDiff, room: int) -> str:
    """Two if they fit, else the first."""
    changes = [(op.name, f" {op.after_ms - op.before_ms:+.3f}") for op in row.operators[:2]]
    both = ", ".join(name + change for name, change in changes)
    if len(both) <= room:
        return both
    name, change = changes[0]
    return clipped(name, room - len(change)) + change


def _percent(before: float, after: float) -> str:
    if not before:
        return "new" if after else ""
    is_huge = 100 * (after / before - 1) >= FACTOR_FROM_PCT
    return f"{after / before:,.0f}x" if is_huge else f"{after / before - 1:+.1%}"


def _some(names: tuple[str, ...], limit: int) -> str:
    return ", ".join(map(label, names[:limit])) + (f" and {len(names) - limit} more" if names[limit:] else "")
