"""The pieces that a report is made of. Their texts hold users' names, so a renderer must escape them."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

BULLET = "* "


class ReportBlock(Struct, frozen=True):
    pass


class Paragraph(ReportBlock, frozen=True):
    text: str
    marker: str = ""  # stands before it, as in a list


class Caption(ReportBlock, frozen=True):
    """A short line above or below a table."""

    text: str


class Table(ReportBlock, frozen=True, kw_only=True):
    """Its columns hold numbers, but for the first `text_columns` and the last `note_columns`."""

    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    text_columns: int = 1
    note_columns: int = 0


Section = tuple[ReportBlock, ...]
Report = tuple[Section, ...]


def paragraphs(texts: Iterable[str], marker: str = "") -> Section:
    """Without those that have nothing to say."""
    return tuple(Paragraph(text, marker) for text in texts if text)


def table_of(
    columns: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1, note_columns: int = 0
) -> Table:
    return Table(
        columns=tuple(columns),
        rows=tuple(map(tuple, rows)),
        text_columns=text_columns,
        note_columns=note_columns,
    )


def cells_in(columns: Sequence[str], lines: Iterable[Mapping[str, str]]) -> tuple[tuple[str, ...], ...]:
    """Rows from lines that name their cells' columns."""
    return tuple(tuple(line.get(column, "") for column in columns) for line in lines)


def without_empty_columns(table: Table) -> Table:
    width = len(table.columns)
    kept = [index for index in range(width) if any(row[index] for row in table.rows)]
    return replace(
        table,
        columns=tuple(table.columns[index] for index in kept),
        rows=tuple(tuple(row[index] for index in kept) for row in table.rows),
        text_columns=sum(index < table.text_columns for index in kept),
        note_columns=sum(index >= width - table.note_columns for index in kept),
    )


def report_of(*parts: ReportBlock | Section) -> Report:
    """A section for each part, without the tables that have no rows and the sections that have no blocks."""
    sections = []
    for part in parts:
        blocks = part if isinstance(part, tuple) else (part,)
        section = tuple(block for block in blocks if not isinstance(block, Table) or block.rows)
        if section:
            sections.append(section)
    return tuple(sections)


def headed(heading: Section, report: Report) -> Report:
    """The heading opens the first section."""
    first, *others = report
    return (*heading, *first), *others
