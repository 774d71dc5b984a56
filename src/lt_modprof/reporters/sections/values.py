"""How names and numbers are written in every report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

DEVICE_NAMES = {"cuda": "GPU", "cpu": "CPU"}
_RANGES = 16
_CONTEXT = 10  # characters before the place where names differ


def printable(text: str) -> str:
    """A name must not move the cursor or start a line of its own."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clipped(text: str, length: int) -> str:
    """Cut in the middle, since the end of a name says the most."""
    start = (length - 3) // 3
    return text if len(text) <= length else f"{text[:start]}...{text[start + 3 - length :]}"


def cut_off(text: str, length: int) -> str:
    """For operators and kernels, whose names say the most at the start."""
    return text if len(text) <= length else f"{text[: length - 3]}..."


def told_apart(names: Iterable[str], length: int) -> dict[str, str]:
    """Each name cut to this length, keeping the place where it first differs from the most similar one."""
    ordered = sorted(set(names))
    shared = [0, *(_shared_length(*pair) for pair in pairwise(ordered)), 0]
    head = length // 3
    cut = {}
    for index, name in enumerate(ordered):
        differs_at = max(shared[index : index + 2])
        text = name
        if len(name) > length and differs_at > length - 2 * _CONTEXT:
            fills_line_from = len(name) + head + 3 - length
            resumes_at = max(min(differs_at - _CONTEXT, fills_line_from), head)
            text = f"{name[:head]}...{name[resumes_at:]}"
        cut[name] = cut_off(text, length)
    # Names that differ in two places far apart may still look alike.
    alike = Counter(cut.values())
    return {name: text if alike[text] == 1 else name for name, text in cut.items()}


def _shared_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def listed(names: Sequence[str], limit: int) -> str:
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit} more" if len(names) > limit else text


def rank_list(numbers: Sequence[int]) -> str:
    """They are in order, and those in a row become one range."""
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return listed([str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)], _RANGES)


def short(value: float) -> float:
    """Five digits are more than the page shows, and keep a large model's file small."""
    return float(f"{value:.5g}")


def ms(value: float | None) -> str:
    return "" if value is None else f"{value:,.3f}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""


def count(value: float) -> str:
    return f"{value:,.2f}".rstrip("0").rstrip(".")


def size(byte_count: float | None) -> str:
    if byte_count is None:
        return ""
    for unit, unit_bytes in (("GiB", 1024**3), ("MiB", 1024**2), ("KiB", 1024)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:,.1f} {unit}"
    return f"{byte_count:,.0f} B"


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 600:
        return f"{seconds / 60:.1f} min"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds:.2f} s"
