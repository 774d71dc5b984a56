"""Tables of operators and of what they ran."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from lt_modprof.profiles.labels import label, typed_label
from lt_modprof.profiles.schema import OperatorRow, Part, ProfileData
from lt_modprof.reporters.sections.blocks import (
    Report,
    Section,
    Table,
    paragraphs,
    report_of,
    table_of,
    without_empty_columns,
)
from lt_modprof.reporters.sections.glossary import explain
from lt_modprof.reporters.sections.values import count, cut_off, listed, ms, told_apart

NAME_LENGTH = 100


def operator_title(row: OperatorRow, arrow: str = "<-") -> str:
    title = row.name
    if row.forward_op:
        title += f" {arrow} {row.forward_op}"
    if row.other_thread:
        title += " (other thread)"
    return title


def fused_modules(modules: Iterable[str | None], groups: Mapping[str | None, str]) -> str:
    """The modules that share a kernel, by their folded names."""
    return ", ".join(dict.fromkeys(label(groups.get(module)) for module in modules))


def folded_labels(profile: ProfileData) -> dict[str | None, str]:
    return {row.name: typed_label(row.group, row.type) for row in profile.modules}


def time_cell(value: float, is_estimate: bool) -> str:
    return f"~{ms(value)}" if is_estimate else ms(value)


def operator_sections(
    profile: ProfileData, operators: Sequence[OperatorRow], top_k: int, chosen: Collection[str] = ()
) -> Report:
    """If only some instances of a folded module are `chosen`, they keep their own names."""
    groups = folded_labels(profile)
    owners = dict(groups)
    partial = {row.group for row in profile.modules if row.name not in chosen}
    for module in profile.modules:
        if module.name in chosen and module.group in partial:
            owners[module.name] = typed_label(module.name, module.type)
    alike: dict[tuple[str, ...], list[OperatorRow]] = defaultdict(list)
    for row in operators:
        owner = row.callback or owners.get(row.module, "")
        alike[operator_title(row), owner, row.phase, row.shapes or "", row.source or ""].append(row)
    ordered = sorted(alike.items(), key=lambda item: -sum(row.ms for row in item[1]))[:top_k]
    titles = told_apart((key[0] for key, _ in ordered), NAME_LENGTH)
    lines, shown, unfused = [], [], []
    for (title, owner, phase, shapes, source), rows in ordered:
        is_fused = any(row.fuses for row in rows)
        calls = count(sum(row.calls for row in rows))
        time = time_cell(sum(row.ms for row in rows), is_estimate=is_fused)
        lines.append([titles[title], owner, phase, calls, time, cut_off(shapes, NAME_LENGTH), source])
        shown += rows
        if not is_fused:
            unfused.append(rows[0].name)
    columns = ["operator", "module", "phase", "calls", "time", "input shapes", "source"]
    return report_of(
        without_empty_columns(table_of(columns, lines, text_columns=3, note_columns=2)),
        _fusions(shown, groups),
        explanations(unfused),
    )


def parts_table(title: str, parts: Iterable[Part], top_k: int) -> Table:
    calls: dict[str, float] = defaultdict(float)
    times: dict[str, float] = defaultdict(float)
    for part in parts:
        calls[part.name] += part.calls
        times[part.name] += part.ms
    costliest = sorted(times, key=lambda name: -times[name])[:top_k]
    names = told_apart(costliest, NAME_LENGTH)
    rows = [[names[name], count(calls[name]), ms(times[name])] for name in costliest]
    return table_of([title, "calls", "time"], rows)


def explanations(names: Iterable[str]) -> Section:
    """One line serves all the names that have the same explanation."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        if text := explain(name):
            alike[text].append(cut_off(name, NAME_LENGTH))
    return paragraphs(f"{listed(sharing, 1)}: {text}" for text, sharing in alike.items())


def _fusions(operators: Iterable[OperatorRow], groups: Mapping[str | None, str]) -> Section:
    sharing: dict[str, list[str | None]] = defaultdict(list)
    for row in operators:
        sharing[row.name] += row.fuses
    sentences = [
        f"{cut_off(name, NAME_LENGTH)} fuses {fused_modules(modules, groups)}."
        for name, modules in sharing.items()
        if modules
    ]
    return paragraphs(sentences, "~ ")
