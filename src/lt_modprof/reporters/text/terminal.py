"""Paragraphs and tables as plain text."""

import textwrap
from collections.abc import Iterable, Sequence

from tabulate import SEPARATING_LINE, tabulate

from lt_modprof.reporters.sections.values import printable

RULE = (SEPARATING_LINE,)
WIDTH = 100


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1, notes: int = 0
) -> str:
    """Numbers are right-aligned, between the leading text columns and the trailing notes."""
    cells = [list(row) if row is RULE else [printable(cell) for cell in row] for row in rows]
    numbers = len(headers) - text_columns - notes
    alignment = ["left"] * text_columns + ["right"] * numbers + ["left"] * notes
    return tabulate(cells, headers, disable_numparse=True, colalign=alignment if cells else None)


def paragraph(text: str, first: str = "") -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )


def sections(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)
