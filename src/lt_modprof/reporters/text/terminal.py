"""Paragraphs and tables as plain text."""

import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

from lt_modprof.reporters.sections.values import printable

RULE = ("-",)  # as a row, it draws a line
WIDTH = 100
_HEADER_MARGIN = 2


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1, notes: int = 0
) -> str:
    """Numbers are right-aligned, between the leading text columns and the trailing notes."""
    cells = [row if row is RULE else [printable(cell).strip() for cell in row] for row in rows]
    widths = [_columns_taken(header) + _HEADER_MARGIN for header in headers]
    for row in cells:
        for index, cell in enumerate(row):
            widths[index] = max(widths[index], _columns_taken(cell))
    numbers = range(text_columns, len(headers) - notes) if cells else ()

    def line(row: Sequence[str]) -> str:
        if row is RULE:
            return "  ".join("-" * width for width in widths)
        padded = []
        for index, cell in enumerate(row):
            padding = " " * (widths[index] - _columns_taken(cell))
            padded.append(padding + cell if index in numbers else cell + padding)
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, [headers, RULE, *cells]))


def _columns_taken(text: str) -> int:
    """On a terminal, a Chinese character takes two, and an accent none."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(char) in ("W", "F") for char in text)
    return len(text) + wide - sum(unicodedata.category(char) == "Mn" for char in text)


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
