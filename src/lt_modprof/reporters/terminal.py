"""Plain-text pieces that the text reports share."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from tabulate import SEPARATING_LINE, tabulate

RULE = [SEPARATING_LINE]
WIDTH = 100
_CONTEXT = 10  # characters before the place where names differ


def printable(text: str) -> str:
    """A name must not move the cursor or start a line of its own."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clipped(text: str, length: int) -> str:
    """Cut in the middle, since the end of a name says the most."""
    start = (length - 3) // 3
    return text if len(text) <= length else f"{text[:start]}...{text[start + 3 - length :]}"


def told_apart(names: Iterable[str], length: int) -> dict[str, str]:
    """Each name cut to this length, keeping the place where it first differs from the most similar one."""
    ordered = sorted(set(names))
    shared = [0, *(_shared_length(*pair) for pair in pairwise(ordered)), 0]
    cut = {}
    for index, name in enumerate(ordered):
        head, place = length // 3, max(shared[index : index + 2])
        text = name
        if len(name) > length and place > length - 2 * _CONTEXT:
            text = (
                f"{name[:head]}...{name[max(min(place - _CONTEXT, len(name) + head + 3 - length), head) :]}"
            )
        cut[name] = text if len(text) <= length else f"{text[: length - 3]}..."
    # Names that differ in two places far apart may still look alike.
    alike = Counter(cut.values())
    return {name: text if alike[text] == 1 else name for name, text in cut.items()}


def _shared_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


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
