"""Makes tables fit a terminal's width."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from lt_modprof.profiles.labels import is_numbered
from lt_modprof.reporters.sections.blocks import Table, cells_in
from lt_modprof.reporters.sections.diff_report import ModuleChangeTable
from lt_modprof.reporters.sections.step_table import ModuleTable
from lt_modprof.reporters.sections.values import clipped, printable
from lt_modprof.reporters.text.terminal import WIDTH, table

PREFIX_MARK = "*"  # so that a shortened name is still a glob for `--module`
_MIN_PREFIX_LENGTH = 16
_LEAST_FOR_NAMES = 24  # characters
_LEAST_FOR_OPERATORS = 22
# What a table that is too wide gives up, in order: a column's length beyond a limit, or with 0 all of it.
_NARROWINGS = (
    ("type", 20),
    ("module", 36),
    ("type", 0),
    ("calls", 0),
    ("module", 28),
    ("slowest rank", 0),
    ("module", 12),
)


def shared_prefix(names: Iterable[str]) -> str:
    """The long dotted prefix that saves the most if it is shown once. It leaves `layers.N` together."""
    sharing: Counter[str] = Counter()
    for name in names:
        segments = name.split(".")
        for depth in range(1, len(segments)):
            if segments[depth].isdecimal() or segments[depth].partition("-")[0] == "N":
                break
            sharing[".".join(segments[:depth]) + "."] += 1
    long = [prefix for prefix, rows in sharing.items() if rows > 1 and len(prefix) >= _MIN_PREFIX_LENGTH]
    return max(long, key=lambda prefix: (sharing[prefix] - 1) * len(prefix), default="")


def without_prefix(block: ModuleTable, prefix: str) -> ModuleTable:
    rows = list(block.rows)
    for index, name in enumerate(block.modules):
        if prefix and name.startswith(prefix):
            rows[index] = (printable(PREFIX_MARK + name.removeprefix(prefix)), *rows[index][1:])
    return replace(block, rows=tuple(rows))


def narrowed_modules(block: ModuleTable) -> ModuleTable:
    for column, limit in _NARROWINGS:
        excess = _width(block) - WIDTH
        if excess <= 0:
            break
        if column not in block.columns:
            continue
        columns = list(block.columns)
        lines = [dict(zip(columns, row, strict=True)) for row in block.rows]
        if limit:
            length = max(len(line[column]) for line in lines) - excess
            for line in lines:
                line[column] = clipped(line[column], max(length, limit))
        else:
            columns.remove(column)
        if column == "type" and not limit:
            block = replace(block, text_columns=1)
            for line in lines[: len(block.modules)]:
                if is_numbered(line["module"]):  # such a name alone says nothing
                    line["module"] += f" ({line['type']})"
        block = replace(block, columns=tuple(columns), rows=cells_in(columns, lines))
    return block


def narrowed_names(block: Table) -> Table:
    """Only the first column gives way."""
    excess = _width(block) - WIDTH
    if excess <= 0:
        return block
    length = max(len(printable(row[0])) for row in block.rows) - excess
    length = max(length, _LEAST_FOR_NAMES)
    return replace(block, rows=tuple((clipped(printable(row[0]), length), *row[1:]) for row in block.rows))


def narrowed_operators(block: ModuleChangeTable) -> Table:
    """Where a row's operators do not fit, only the first is named."""
    others = [row[:-1] for row in block.rows]
    used = _width(replace(block, columns=block.columns[:-1], rows=tuple(others), note_columns=1)) + 2
    room = max(WIDTH - used, _LEAST_FOR_OPERATORS)
    rows = []
    for row, operators in zip(block.rows, block.operators, strict=True):
        if len(row[-1]) > room:
            name, change = operators[0]
            row = (*row[:-1], f"{clipped(name, room - len(change) - 1)} {change}")
        rows.append(row)
    return replace(block, rows=tuple(rows))


def _width(block: Table) -> int:
    text = table(block.columns, block.rows, block.text_columns, block.note_columns)
    return max(map(len, text.splitlines()))
