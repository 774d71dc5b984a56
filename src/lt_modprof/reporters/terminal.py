"""Plain-text pieces that the text reports share."""

import textwrap
from collections.abc import Iterable, Sequence

from tabulate import SEPARATING_LINE, tabulate

RULE = [SEPARATING_LINE]
WIDTH = 100


def printable(text: str) -> str:
    """A name must not move the cursor or start a line of its own."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clipped(text: str, length: int) -> str:
    """Cut in the middle, since the end of a name says the most."""
    start = (length - 3) // 3
    return text if len(text) <= length else f"{text[:start]}...{text[start + 3 - length :]}"


def table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1, notes: int = 0
) -> str:
    """Numbers are right-aligned, between the leading text columns and the trailing notes."""
    cells = [row if row is RULE else [printable(cell) for cell in row] for row in rows]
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


def ms(value: float | None) -> str:
    return "" if value is None else f"{value:,.3f}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""


def count(value: float) -> str:
    return f"{value:,.2f}".rstrip("0").rstrip(".")


def size(byte_count: float | None) -> str:
    if byte_count is None:
        return ""
    power = sum(byte_count >= 1024**exponent for exponent in (1, 2, 3))
    return f"{byte_count / 1024**power:,.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
