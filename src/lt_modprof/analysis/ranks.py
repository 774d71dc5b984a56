"""Merges the ranks of one window into their mean, and keeps what tells them apart."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import median
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.analysis.folding import sum_rows
from lt_modprof.schema import Clock, ModuleRow, ProfileData, RankRow

_Row = TypeVar("_Row", bound=Struct)


def without_details(profile: ProfileData) -> ProfileData:
    """Operators and stacks are nearly all of a profile's size."""
    return replace(profile, operators=(), stacks=())


def merge(profiles: Iterable[ProfileData]) -> ProfileData:
    """Operators and stacks are those of the lowest rank; the others' are dropped as they arrive."""
    ranks: list[ProfileData] = []
    lowest: dict[str, ProfileData] = {}
    for profile in profiles:
        ranks.append(without_details(profile))
        if profile.device not in lowest or profile.run.rank < lowest[profile.device].run.rank:
            lowest[profile.device] = profile
    # A rank that recorded no kernels is missing: its CPU time must not enter a CUDA mean.
    first = lowest.get("cuda") or lowest["cpu"]
    ranks = sorted((each for each in ranks if each.device == first.device), key=lambda each: each.run.rank)
    expected = first.run.expected_ranks or range(first.run.world_size)
    missing = tuple(sorted(set(expected) - {each.run.rank for each in ranks}))
    if len(ranks) == 1:
        return replace(first, missing_ranks=missing)

    steps = min(each.steps for each in ranks)
    modules = _merge_modules(ranks, steps)
    mean_by_group = _self_by_group(modules)
    peaks = [each.memory_peak for each in ranks if each.memory_peak]
    step_rows = [_mean([each.step_rows[step] for each in ranks]) for step in range(steps)]
    total_weight = sum(row.weight for row in step_rows) or 1.0  # below 1 if some ranks have more steps
    merged = replace(
        first,
        steps=steps,
        totals=_mean([each.totals for each in ranks]),
        modules=modules,
        step_rows=tuple(replace(row, weight=row.weight / total_weight) for row in step_rows),
        clock=mean_clock([each.clock for each in ranks]),
        overhead_ms=max((each.overhead_ms for each in ranks if each.overhead_ms is not None), default=None),
        syncs=_mean_by_key([e.syncs for e in ranks], lambda s: (s.module, s.phase, s.op, s.source)),
        loader_ranges=_mean_by_key([each.loader_ranges for each in ranks], lambda r: (r.loader, r.name)),
        start_ups=max((each.start_ups for each in ranks), key=lambda ups: sum(u.duration_ms for u in ups)),
        memory_peak=max(peaks, key=lambda peak: peak.bytes, default=None),
        ranks=tuple(_rank_row(each, mean_by_group) for each in ranks),
        missing_ranks=missing,
    )
    return with_findings(merged)


def mean_clock(clocks: Sequence[Clock | None]) -> Clock | None:
    measured = [clock for clock in clocks if clock]
    return _mean(measured) if measured else None


def _merge_modules(ranks: list[ProfileData], steps: int) -> tuple[ModuleRow, ...]:
    by_name: dict[str, dict[int, ModuleRow]] = defaultdict(dict)
    for profile in ranks:
        for row in profile.modules:
            by_name[row.name][profile.run.rank] = row
    merged = []
    for rows in by_name.values():
        slowest = max(rows, key=lambda rank: rows[rank].times.self_ms)
        mean = sum_rows(list(rows.values()), scale=1 / len(ranks))
        merged.append(
            replace(
                mean,
                parameters=rows[slowest].parameters,
                forward_by_step_ms=mean.forward_by_step_ms[:steps],
                backward_by_step_ms=mean.backward_by_step_ms[:steps],
                slowest_rank=slowest,
                slowest_rank_ms=rows[slowest].times.self_ms,
            )
        )
    return tuple(merged)


def _self_by_group(modules: Iterable[ModuleRow]) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for row in modules:
        times[row.group] += row.times.self_ms
    return times


def _rank_row(profile: ProfileData, mean_by_group: dict[str, float]) -> RankRow:
    extra = {group: ms - mean_by_group[group] for group, ms in _self_by_group(profile.modules).items()}
    slow_module = max(extra, key=extra.__getitem__, default=None)
    waits = [row.phases.communication_ms for row in profile.step_rows]
    return RankRow(
        rank=profile.run.rank,
        totals=profile.totals,
        # Under gradient accumulation most steps do not communicate, and their median says nothing.
        communication_wait_ms=median(waits) if all(waits) else profile.phases.communication_ms,
        slow_module=slow_module,
        slow_module_extra_ms=0.0 if slow_module is None else extra[slow_module],
    )


def _mean(rows: Sequence[_Row], count: int | None = None) -> _Row:
    """The mean of every float field, over `count` rows if some ranks had none."""
    fields: dict[str, Any] = {}
    for name in rows[0].__struct_fields__:
        values = [value for row in rows if (value := getattr(row, name)) is not None]
        if values and isinstance(values[0], Struct):
            fields[name] = _mean(values)
        elif any(isinstance(value, float) for value in values):
            fields[name] = sum(values) / (count or len(values))
    return replace(rows[0], **fields)


def _mean_by_key(tables: Sequence[Sequence[_Row]], key: Callable[[_Row], Hashable]) -> tuple[_Row, ...]:
    grouped: dict[Hashable, list[_Row]] = defaultdict(list)
    for table in tables:
        for row in table:
            grouped[key(row)].append(row)
    return tuple(_mean(rows, len(tables)) for rows in grouped.values())
