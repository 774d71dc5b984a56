"""Writes modules' names and numbers as people read them."""

import re
from math import floor, isfinite, log10


def label(module: str | None) -> str:
    """A module's name as people read it."""
    return "(no module)" if module is None else module or "(root)"


def is_numbered(name: str) -> bool:
    """Its last segment is a place in a container, or several of them folded."""
    return re.fullmatch(r"(\d+|N)(-.*)?", name.rpartition(".")[2]) is not None


def typed_label(module: str, kind: str) -> str:
    """For where no column has the type. A name of only numbers says nothing, so it becomes `0 (Linear)`."""
    needs_type = kind not in module and all(map(is_numbered, module.split(".")))
    return f"{module} ({kind})" if needs_type else label(module)


def figure(value: float, digits: int = 3) -> str:
    """With so many significant digits or all the whole ones, and never with an exponent."""
    if not isfinite(value) or value == 0:
        return f"{value:g}"
    text = f"{value:,.{max(digits - 1 - floor(log10(abs(value))), 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
