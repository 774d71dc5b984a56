"""Text views from a module to its operators, and from an operator to its modules."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from lt_modprof.errors import InputError
from lt_modprof.profiles.folding import select
from lt_modprof.profiles.labels import label, typed_label
from lt_modprof.profiles.schema import OperatorRow, Part, ProfileData
from lt_modprof.reporters.glossary import explain
from lt_modprof.reporters.notes import NO_MODULES, fused_modules, heading, notes
from lt_modprof.reporters.range_text import range_table
from lt_modprof.reporters.terminal import count, ms, paragraph, printable, sections, table, told_apart

_KERNEL_NAME_LENGTH = 100


def selected_modules(profile: ProfileData, pattern: str) -> set[str]:
    """The instances that a name or glob matches, with everything below them."""
    chosen = {row.name for row in select(profile.modules, pattern)}
    if not chosen:
        raise InputError(f"no module matches {pattern!r}. " + ("" if profile.modules else NO_MODULES))
    names: set[str] = set()
    for row in profile.modules:
        if row.name in chosen or row.group in chosen or row.parent in names:
            names.add(row.name)
    return names


def costliest_match(profile: ProfileData, pattern: str) -> str:
    selected_modules(profile, pattern)  # for its error
    return max(select(profile.modules, pattern), key=lambda row: row.times.total_ms).name


def module_report(profile: ProfileData, pattern: str, top_k: int) -> str:
    names = selected_modules(profile, pattern)
    operators = [row for row in profile.operators if row.module in names]
    rows = sorted(select(profile.modules, pattern), key=lambda row: -row.times.total_ms)
    lines = [
        [label(r.name), r.type, count(r.calls)]
        + [ms(t) for t in (r.times.forward_ms, r.times.backward_ms, r.times.recompute_ms, r.times.self_ms)]
        + [ms(r.fused_ms)]
        for r in rows[:top_k]
    ]
    headers = ["module, with children", "type", "calls", "forward", "backward", "recompute", "self", "fused"]
    if not any(line[-1] for line in lines):
        headers, lines = headers[:-1], [line[:-1] for line in lines]
    more = f"\n({len(rows) - top_k} more match)" if len(rows) > top_k else ""
    if len(ranks := {row.rank for row in operators} - {None}) == 1:
        more += f"\nThe operators are those of rank {ranks.pop()}."
    return sections(
        f"{printable(heading(profile))}\n{table(headers, lines, text_columns=2)}{more}",
        range_table(profile, [row for row in profile.ranges if row.module in names], top_k),
        operator_table(profile, operators, top_k, names),
        _parts_table("kernel", (part for row in operators for part in row.kernels), top_k),
        "" if profile.device == "cuda" else _parts_table("inner operator", _inner(operators), top_k),
        "\n".join(map(paragraph, notes(profile))),
    )


def operator_report(profile: ProfileData, pattern: str, top_k: int) -> str:
    """Where an operator or kernel runs, even as part of another operator. Or what a range runs."""

    def is_match(name: str) -> bool:
        return any(fnmatchcase(each, pattern) for each in (name, name.rpartition("::")[2])) or name == pattern

    groups: dict[str | None, str] = {row.name: typed_label(row.group, row.type) for row in profile.modules}
    sums: dict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    estimated = set()
    for row in profile.operators:
        # Only a kernel's own time is known on the profile's device: an inner operator's leaves out its parts.
        found = [(part.name, part.calls, 0.0) for part in row.inner if is_match(part.name)]
        found += [(part.name, part.calls, part.ms) for part in row.kernels if is_match(part.name)]
        for name, calls, own_ms in [(row.name, row.calls, row.ms)] if is_match(row.name) else found:
            key = name, _owner(row, groups), row.phase, _shorten(_title(row)), row.source or "", _range(row)
            if row.fuses:
                estimated.add(key)
            place = sums[key]
            place[0] += calls
            place[1] += own_ms
            place[2] += row.ms
    ranges = [row for row in profile.ranges if is_match(row.name)]
    callbacks = {row.name for row in profile.callbacks if row.name == pattern}
    if not sums and not ranges and not callbacks:
        raise InputError(f"no operator or kernel matches {pattern!r}, nor does a range or callback")
    keys = {(row.module, row.name) for row in ranges}
    inside = [
        row for row in profile.operators if row.callback in callbacks or not keys.isdisjoint(row.ranges)
    ]
    ordered = sorted(sums.items(), key=lambda item: -(item[1][1] or item[1][2]))[:top_k]
    short = told_apart((key[0] for key, _ in ordered), _KERNEL_NAME_LENGTH)
    lines = [
        [short[key[0]], *key[1:4], count(calls)]
        + [
            "~" * (key in estimated) + ms(time) if is_shown else ""
            for time, is_shown in ((own, own or not outer), (outer, outer != own))
        ]
        + [key[5], key[4]]
        for key, (calls, own, outer) in ordered
    ]
    headers = [
        "name",
        "module",
        "phase",
        "outermost operator",
        "calls",
        "time",
        "outermost's time",
        "range",
        "source",
    ]
    places = _without_empty_columns(headers, lines, text_columns=4, trailing=2) if lines else ""
    tables = sections(range_table(profile, ranges, top_k), operator_table(profile, inside, top_k), places)
    return sections(
        f"{printable(heading(profile))}\n{tables or 'No operator ran there.'}",
        _glossary(key[0] for key, _ in ordered),
        "\n".join(map(paragraph, notes(profile))),
    )


def operator_table(
    profile: ProfileData, operators: Sequence[OperatorRow], top_k: int, chosen: Collection[str] = ()
) -> str:
    """If only some instances of a folded module are `chosen`, they keep their own names."""
    groups: dict[str | None, str] = {row.name: typed_label(row.group, row.type) for row in profile.modules}
    partial = {row.group for row in profile.modules if row.name not in chosen}
    owners = groups | {
        r.name: typed_label(r.name, r.type)
        for r in profile.modules
        if r.name in chosen and r.group in partial
    }
    alike: dict[tuple[str, ...], list[OperatorRow]] = defaultdict(list)
    for row in operators:
        owner = row.callback or owners.get(row.module, "")
        alike[_title(row), owner, row.phase, row.shapes or "", row.source or ""].append(row)
    ordered = sorted(alike.items(), key=lambda item: -sum(row.ms for row in item[1]))[:top_k]
    short = told_apart((key[0] for key, _ in ordered), _KERNEL_NAME_LENGTH)
    lines = [
        [
            short[key[0]],
            *key[1:3],
            count(sum(row.calls for row in rows)),
            ("~" if any(row.fuses for row in rows) else "") + ms(sum(row.ms for row in rows)),
            _shorten(key[3]),
            key[4],
        ]
        for key, rows in ordered
    ]
    headers = ["operator", "module", "phase", "calls", "time", "input shapes", "source"]
    if not lines:
        return ""
    return sections(
        _without_empty_columns(headers, lines, text_columns=3, trailing=2),
        _fusions([row for _, rows in ordered for row in rows], groups),
        _glossary(rows[0].name for _, rows in ordered if not any(row.fuses for row in rows)),
    )


def _fusions(operators: Iterable[OperatorRow], groups: dict[str | None, str]) -> str:
    sharing: dict[str, list[str | None]] = defaultdict(list)
    for row in operators:
        sharing[row.name] += row.fuses
    lines = [
        paragraph(f"{_shorten(name)} fuses {fused_modules(modules, groups)}.", first="~ ")
        for name, modules in sharing.items()
        if modules
    ]
    return "\n".join(lines)


def _inner(operators: Iterable[OperatorRow]) -> Iterable[Part]:
    return (part for row in operators for part in row.inner)


def _owner(row: OperatorRow, groups: dict[str | None, str]) -> str:
    return row.callback or label(groups.get(row.module))


def _range(row: OperatorRow) -> str:
    return _shorten(row.ranges[-1][1]) if row.ranges else ""


def _title(row: OperatorRow) -> str:
    name = f"{row.name} <- {row.forward_op}" if row.forward_op else row.name
    return name + " (other thread)" * row.other_thread


def _shorten(text: str) -> str:
    return text if len(text) <= _KERNEL_NAME_LENGTH else f"{text[: _KERNEL_NAME_LENGTH - 3]}..."


def _without_empty_columns(
    headers: list[str], lines: list[list[str]], text_columns: int, trailing: int
) -> str:
    kept = [index for index in range(len(headers)) if any(line[index] for line in lines)]
    return table(
        [headers[index] for index in kept],
        [[line[index] for index in kept] for line in lines],
        text_columns=sum(index < text_columns for index in kept),
        notes=sum(index >= len(headers) - trailing for index in kept),
    )


def _parts_table(title: str, parts: Iterable[Part], top_k: int) -> str:
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for part in parts:
        sums[part.name][0] += part.calls
        sums[part.name][1] += part.ms
    ordered = sorted(sums.items(), key=lambda item: -item[1][1])[:top_k]
    short = told_apart((name for name, _ in ordered), _KERNEL_NAME_LENGTH)
    lines = [[short[name], count(calls), ms(time)] for name, (calls, time) in ordered]
    return table([title, "calls", "time"], lines) if lines else ""


def _glossary(names: Iterable[str]) -> str:
    """One line serves all the names that have the same explanation."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        if text := explain(name):
            alike[text].append(name)
    return "\n".join(
        paragraph(f"{_shorten(first)}{f' and {len(rest)} more' if rest else ''}: {text}")
        for text, (first, *rest) in alike.items()
    )
