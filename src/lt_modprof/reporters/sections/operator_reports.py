"""The reports from a module to its operators, and from an operator to its modules."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from lt_modprof.errors import InputError
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import ModuleRow, OperatorRow, ProfileData
from lt_modprof.reporters.sections.blocks import (
    Caption,
    Report,
    ReportBlock,
    Table,
    headed,
    paragraphs,
    report_of,
    table_of,
    without_empty_columns,
)
from lt_modprof.reporters.sections.headline import heading
from lt_modprof.reporters.sections.module_choice import matching_modules, selected_modules
from lt_modprof.reporters.sections.notes import notes
from lt_modprof.reporters.sections.operator_tables import (
    NAME_LENGTH,
    explanations,
    folded_labels,
    operator_sections,
    operator_title,
    parts_table,
    time_cell,
)
from lt_modprof.reporters.sections.user_ranges import range_table
from lt_modprof.reporters.sections.values import count, cut_off, ms, told_apart


class _OperatorPlace(NamedTuple):
    name: str
    module: str
    phase: str
    outermost: str
    range: str
    source: str


@dataclass
class _PlaceSums:
    calls: float = 0.0
    own_ms: float = 0.0
    outermost_ms: float = 0.0
    is_estimate: bool = False


def report_on_modules(profile: ProfileData, pattern: str, top_k: int) -> Report:
    matches = matching_modules(profile, pattern)
    names = selected_modules(profile, pattern)
    operators = [row for row in profile.operators if row.module in names]
    opening: list[ReportBlock] = [Caption(heading(profile)), _match_table(matches[:top_k])]
    if len(matches) > top_k:
        opening.append(Caption(f"({len(matches) - top_k} more match)"))
    ranks = {row.rank for row in operators} - {None}
    if len(ranks) == 1:
        opening.append(Caption(f"The operators are those of rank {ranks.pop()}."))
    kernels = [part for row in operators for part in row.kernels]
    inner = [part for row in operators for part in row.inner] if profile.device == "cpu" else []
    return report_of(
        tuple(opening),
        range_table(profile, [row for row in profile.ranges if row.module in names], top_k),
        *operator_sections(profile, operators, top_k, names),
        parts_table("kernel", kernels, top_k),
        parts_table("inner operator", inner, top_k),
        paragraphs(notes(profile)),
    )


def report_on_operators(profile: ProfileData, pattern: str, top_k: int) -> Report:
    """Where an operator or kernel runs, even as part of another operator. Or what a range runs."""
    places = _places(profile, pattern)[:top_k]
    ranges = [row for row in profile.ranges if _matches(row.name, pattern)]
    callbacks = {row.name for row in profile.callbacks if row.name == pattern}
    if not places and not ranges and not callbacks:
        raise InputError(f"no operator or kernel matches {pattern!r}, nor does a range or callback")
    keys = {(row.module, row.name) for row in ranges}
    inside = [
        row for row in profile.operators if row.callback in callbacks or not keys.isdisjoint(row.ranges)
    ]
    tables = report_of(
        range_table(profile, ranges, top_k), *operator_sections(profile, inside, top_k), _place_table(places)
    )
    if not tables:
        tables = report_of(Caption("No operator ran there."))
    return report_of(
        *headed((Caption(heading(profile)),), tables),
        explanations(place.name for place, _ in places),
        paragraphs(notes(profile)),
    )


def _match_table(modules: Sequence[ModuleRow]) -> Table:
    columns = ["module, with children", "type", "calls", "forward", "backward", "recompute", "self", "fused"]
    rows = []
    for row in modules:
        times = (row.times.forward_ms, row.times.backward_ms, row.times.recompute_ms, row.times.self_ms)
        rows.append([label(row.name), row.type, count(row.calls), *map(ms, times), ms(row.fused_ms)])
    if all(row.fused_ms is None for row in modules):
        return table_of(columns[:-1], [row[:-1] for row in rows], text_columns=2)
    return table_of(columns, rows, text_columns=2)


def _matches(name: str, pattern: str) -> bool:
    without_namespace = name.rpartition("::")[2]
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(without_namespace, pattern)


def _matching_parts(row: OperatorRow, pattern: str) -> list[tuple[str, float, float]]:
    """The name, calls and own time of each."""
    if _matches(row.name, pattern):
        return [(row.name, row.calls, row.ms)]
    # Only a kernel's own time is known on the profile's device: an inner operator's leaves out its parts.
    inner = [(part.name, part.calls, 0.0) for part in row.inner if _matches(part.name, pattern)]
    return inner + [(part.name, part.calls, part.ms) for part in row.kernels if _matches(part.name, pattern)]


def _places(profile: ProfileData, pattern: str) -> list[tuple[_OperatorPlace, _PlaceSums]]:
    """The costliest first."""
    groups = folded_labels(profile)
    places: dict[_OperatorPlace, _PlaceSums] = defaultdict(_PlaceSums)
    for row in profile.operators:
        for name, calls, own_ms in _matching_parts(row, pattern):
            place = _OperatorPlace(
                name=name,
                module=row.callback or label(groups.get(row.module)),
                phase=row.phase,
                outermost=cut_off(operator_title(row), NAME_LENGTH),
                range=cut_off(row.ranges[-1][1], NAME_LENGTH) if row.ranges else "",
                source=row.source or "",
            )
            sums = places[place]
            sums.calls += calls
            sums.own_ms += own_ms
            sums.outermost_ms += row.ms
            sums.is_estimate |= bool(row.fuses)
    return sorted(places.items(), key=lambda item: -(item[1].own_ms or item[1].outermost_ms))


def _place_table(places: Sequence[tuple[_OperatorPlace, _PlaceSums]]) -> Table:
    names = told_apart((place.name for place, _ in places), NAME_LENGTH)
    rows = []
    for place, sums in places:
        own = outermost = ""
        if sums.own_ms or not sums.outermost_ms:
            own = time_cell(sums.own_ms, sums.is_estimate)
        if sums.outermost_ms != sums.own_ms:
            outermost = time_cell(sums.outermost_ms, sums.is_estimate)
        where = [names[place.name], place.module, place.phase, place.outermost]
        rows.append([*where, count(sums.calls), own, outermost, place.range, place.source])
    columns = ["name", "module", "phase", "outermost operator"]
    columns += ["calls", "time", "outermost's time", "range", "source"]
    return without_empty_columns(table_of(columns, rows, text_columns=4, note_columns=2))
