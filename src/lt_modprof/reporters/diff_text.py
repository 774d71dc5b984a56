"""The text form of a comparison."""

from lt_modprof.regression.changes import Change
from lt_modprof.regression.diff import DiffData, ModuleDiff
from lt_modprof.reporters.terminal import ms, paragraph, sections, table
from lt_modprof.schema import Times, label

_NO_TIME = Times(0, 0, 0, 0, 0, 0)


def diff_report(diff: DiffData, top_k: int = 10) -> str:
    verdict = [paragraph(with_operator(change, diff), first="* ") for change in diff.regressions[:top_k]]
    step = [
        [
            c.quantity.replace("_", " "),
            ms(c.before_ms),
            ms(c.after_ms),
            _percent(c.before_ms, c.after_ms),
            _mark(c.significant),
        ]
        for c in diff.step
        if c.before_ms or c.after_ms
    ]
    modules = [_module_line(row) for row in diff.modules[:top_k] if row.change_ms]
    headers = ["module (mean self time)", "before", "after", "change", "forward", "backward", "", "operators"]
    return sections(
        "\n".join(verdict) or "No significant slowdown.",
        "\n".join(map(paragraph, diff.caveats)),
        f"{diff.device.upper()} ms per step; ! marks a change beyond noise\n"
        + table(["step (median)", "before", "after", "change", ""], step, notes=1),
        table(headers, modules, notes=2) if modules else "",
        "\n".join(
            paragraph(f"{title}: {_some(names, top_k)}")
            for title, names in (("Added", diff.added), ("Removed", diff.removed))
            if names
        ),
    )


def with_operator(change: Change, diff: DiffData) -> str:
    """The change, and the operator that holds most of it."""
    rows = () if change.with_children else (*diff.modules, *diff.instances)
    for row in (row for row in rows if row.name == change.module):
        for op in row.operators[:1]:
            if op.after_ms - op.before_ms > row.change_ms / 2 > 0:
                return f"{change}, mostly in {op.name}"
    return str(change)


def _module_line(row: ModuleDiff) -> list[str]:
    before, after = row.before or _NO_TIME, row.after or _NO_TIME
    forward = after.self_forward_ms - before.self_forward_ms
    change = "added" if row.before is None else "removed" if row.after is None else None
    return [
        label(row.name),
        ms(before.self_ms if row.before else None),
        ms(after.self_ms if row.after else None),
        change or _percent(before.self_ms, after.self_ms),
        f"{forward:+.3f}",
        f"{row.change_ms - forward:+.3f}",
        _mark(row.significant),
        ", ".join(f"{op.name} {op.after_ms - op.before_ms:+.3f}" for op in row.operators[:2]),
    ]


def _percent(before: float, after: float) -> str:
    return f"{after / before - 1:+.1%}" if before else ""


def _mark(significant: bool) -> str:
    return "!" if significant else ""


def _some(names: tuple[str, ...], limit: int) -> str:
    return ", ".join(map(label, names[:limit])) + (f" and {len(names) - limit} more" if names[limit:] else "")
