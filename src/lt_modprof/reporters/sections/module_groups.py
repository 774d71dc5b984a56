"""Modules summed by type, or down to a depth. Self times still add up to the same step."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import astuple, replace

from lt_modprof.profiles.folding import MEMORY_FIELDS, fold, sum_rows
from lt_modprof.profiles.schema import ModuleRow, Times

Grouping = Literal["type"] | int | None  # a number is a depth

# They include children, so that a sum over modules that hold each other would count twice.
_WITH_CHILDREN = (*MEMORY_FIELDS, "parameters", "allocated_bytes", "held_bytes")


def by_type(modules: Sequence[ModuleRow]) -> list[ModuleRow]:
    """A row for each class, named after it, the costliest first."""
    members: dict[str, list[ModuleRow]] = defaultdict(list)
    for row in modules:
        members[row.type].append(row)
    rows = [
        replace(_own_sum(rows), name=kind, group=kind, parent=None, instances=len(rows))
        for kind, rows in members.items()
    ]
    return sorted(rows, key=lambda row: (-row.times.self_ms, row.name))


def to_depth(modules: Sequence[ModuleRow], depth: int) -> list[ModuleRow]:
    """Folded rows, of which those at this depth hold all below them.

    The whole model is at depth 0, and so is a module outside it, such as a loss.
    """
    folded = fold(modules)
    depths: dict[str | None, int] = {None: -1}
    holders: dict[str | None, str] = {}
    members: dict[str, list[ModuleRow]] = defaultdict(list)
    for row in folded:
        depths[row.name] = depths[row.parent] + 1
        holders[row.name] = row.name if depths[row.name] <= depth else holders[row.parent]
        members[holders[row.name]].append(row)
    return [
        replace(_own_sum(rows), calls=rows[0].calls, compiled=rows[0].compiled) for rows in members.values()
    ]


def _own_sum(rows: Sequence[ModuleRow]) -> ModuleRow:
    """As one module without children."""
    row = sum_rows(rows)
    row = replace(row, **dict.fromkeys(_WITH_CHILDREN))
    return replace(row, cpu=_own(row.cpu), cuda=row.cuda and _own(row.cuda))


def _own(times: Times) -> Times:
    own = astuple(times)[3:]
    return Times(*own, *own)
