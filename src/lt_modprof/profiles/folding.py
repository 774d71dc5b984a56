"""Folds numbered siblings of equal class and parameter shapes into one row (`layers.N.mlp`)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from operator import attrgetter
from typing import Literal, Protocol, TypeVar, get_args

from msgspec.structs import asdict, astuple, replace

from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import CallbackRow, ModuleRow, RangeRow, Times

_Named = TypeVar("_Named", RangeRow, CallbackRow)
MemoryField = Literal["saved_bytes", "parameter_bytes", "gradient_bytes", "optimizer_bytes"]
MEMORY_FIELDS: tuple[MemoryField, ...] = get_args(MemoryField)
_SUMMED = (
    *MEMORY_FIELDS,
    "preparation_ms",
    "calls",
    "parameters",
    "kernels",
    "fused_ms",
    "estimated_ms",
    "gpu_idle_ms",
    "input_elements",
    "allocated_bytes",
    "held_bytes",
    "flops",
    "flops_ms",
    "moved_bytes",
    "flops_at_peak_ms",
    "bytes_at_peak_ms",
)


class FoldableModule(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def type(self) -> str: ...
    @property
    def parent(self) -> str | None: ...
    @property
    def signature(self) -> str:
        """Equal for modules with equal classes and parameter shapes throughout. Empty if unknown."""


def group_names(modules: Iterable[FoldableModule]) -> dict[str, str]:
    """Each module's folded name. Parents must come before their children.

    Several sets under one parent get their class, as `N-Linear`. Sets of one class also get their first
    number, as `N-Linear-0`.
    """
    modules = list(modules)
    equals: dict[str | None, dict[str, list[FoldableModule]]] = defaultdict(lambda: defaultdict(list))
    for module in modules:
        if module.signature and _last_segment(module).isdecimal():
            equals[module.parent][module.signature].append(module)
    taken = {(module.parent, _last_segment(module)) for module in modules}
    segments: dict[str, str] = {}
    for parent, by_signature in equals.items():
        sets = [members for members in by_signature.values() if len(members) > 1]
        sets_of_type = Counter(members[0].type for members in sets)
        for members in sets:
            first, segment = members[0], "N"
            if len(sets) > 1 or (parent, segment) in taken:
                segment += f"-{first.type}"
            if sets_of_type[first.type] > 1:
                segment += f"-{_last_segment(first)}"
            segments.update((member.name, segment) for member in members)
    groups: dict[str, str] = {}
    for module in modules:
        segment = segments.get(module.name, _last_segment(module))
        is_below_parent = module.parent and module.name.startswith(f"{module.parent}.")
        groups[module.name] = f"{groups[module.parent or '']}.{segment}" if is_below_parent else segment
    return groups


def _last_segment(module: FoldableModule) -> str:
    return module.name.removeprefix(f"{module.parent}.") if module.parent else module.name


def fold(modules: Sequence[ModuleRow]) -> list[ModuleRow]:
    """One summed row for each group, parents first."""
    return list(_folded(tuple(modules)))


@lru_cache(maxsize=1)  # metrics, findings, status and the summary each ask for the same window's
def _folded(modules: tuple[ModuleRow, ...]) -> list[ModuleRow]:
    groups = {row.name: row.group for row in modules}
    members: dict[str, list[ModuleRow]] = defaultdict(list)
    for row in modules:
        members[row.group].append(row)
    return [
        replace(
            sum_rows(rows),
            name=group,
            parent=None if rows[0].parent is None else groups[rows[0].parent],
            instances=len(rows),
        )
        for group, rows in members.items()
    ]


def sum_rows(rows: Sequence[ModuleRow], scale: float = 1.0) -> ModuleRow:
    if len(rows) == 1 and scale == 1:
        return rows[0]

    def columns(table: Iterable[Iterable[float]]) -> tuple[float, ...]:
        return tuple(sum(column) * scale for column in zip(*table, strict=False))

    def total(name: str) -> float | None:
        values = [value for value in map(attrgetter(name), rows) if value is not None]
        return sum(values) * scale if values else None

    sums = {name: total(name) for name in _SUMMED}
    parameters = sums.pop("parameters")
    if any(row.region_forward_ms is not None for row in rows):
        sums["region_forward_ms"], sums["region_backward_ms"] = columns(row.as_one_row_ms for row in rows)
    doubts = [astuple(row.doubt) for row in rows if row.doubt]
    slowest_ranks = {row.slowest_rank for row in rows}
    one_slowest = len(slowest_ranks) == 1 and rows[0].slowest_rank is not None
    return replace(
        rows[0],
        rank_share=_rank_share(rows),
        cpu=Times(*columns(astuple(row.cpu) for row in rows)),
        cuda=Times(*columns(astuple(row.cuda) for row in rows if row.cuda)) if rows[0].cuda else None,
        doubt=Times(*columns(doubts)) if doubts else None,
        compiled=any(row.compiled for row in rows),
        parameters=None if parameters is None else round(parameters),
        forward_by_step_ms=columns(row.forward_by_step_ms for row in rows),
        backward_by_step_ms=columns(row.backward_by_step_ms for row in rows),
        slowest_rank=rows[0].slowest_rank if one_slowest else None,
        slowest_rank_ms=total("slowest_rank_ms") if one_slowest else None,
        **sums,
    )


def _rank_share(rows: Sequence[ModuleRow]) -> float:
    """Weighted by time, so that a folded row's part of the step is the sum of its instances' parts."""
    self_ms = sum(row.times.self_ms for row in rows)
    if not self_ms or len({row.rank_share for row in rows}) == 1:
        return rows[0].rank_share
    return sum(row.mean_rank_ms for row in rows) / self_ms


def top(modules: Sequence[ModuleRow], count: int) -> list[ModuleRow]:
    """Folded rows by self time: by inclusive time the list would hold only ancestors."""
    rows = [row for row in fold(modules) if row.times.self_ms > 0]
    return sorted(rows, key=lambda row: (-row.times.self_ms, row.name))[:count]


def own_memory(modules: Sequence[ModuleRow], field: MemoryField) -> dict[str, float]:
    """Bytes without children, for each folded module where they are known."""
    known = {row.name: row for row in modules if getattr(row, field) is not None}
    own = {name: getattr(row, field) for name, row in known.items()}
    for row in known.values():
        if row.parent in known:
            own[row.parent] -= getattr(row, field)
    folded: dict[str, float] = defaultdict(float)
    for name, size in own.items():
        folded[known[name].group] += max(round(size), 0)  # a child may also be called from elsewhere
    return dict(folded)


def costliest_first(rows: Iterable[_Named]) -> tuple[_Named, ...]:
    return tuple(sorted(rows, key=lambda row: (-row.ms, -row.cpu_ms, row.name)))


def fold_ranges(ranges: Iterable[RangeRow], modules: Iterable[ModuleRow]) -> tuple[RangeRow, ...]:
    """One summed row for the ranges of one name in each group."""
    groups: dict[str | None, str] = {row.name: row.group for row in modules}
    folded: dict[tuple[str | None, str], RangeRow] = {}
    for row in ranges:
        group = groups.get(row.module, row.module)
        sums = {}
        if earlier := folded.get((group, row.name)):
            sums = {
                name: value + getattr(earlier, name)
                for name, value in asdict(row).items()
                if isinstance(value, int | float) and getattr(earlier, name) is not None
            }
        folded[group, row.name] = replace(row, module=group, **sums)
    return costliest_first(folded.values())


def matches(name: str, pattern: str) -> bool:
    return pattern in (name, label(name)) or fnmatchcase(name, pattern)


def select(modules: Sequence[ModuleRow], pattern: str) -> list[ModuleRow]:
    """The instances that a name or glob matches, or failing that the folded rows."""
    instances = [row for row in modules if matches(row.name, pattern)]
    return instances or [row for row in fold(modules) if matches(row.name, pattern)]
