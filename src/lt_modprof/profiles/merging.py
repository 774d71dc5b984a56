"""Merges the ranks of one window into their mean, and keeps what tells them apart.

A module's mean is over the ranks that have it. All else is a mean over all ranks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import median
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.profiles.folding import costliest_first, sum_rows
from lt_modprof.profiles.rank_names import class_tags, renamed, renaming, stage_tags
from lt_modprof.profiles.schema import Clock, ModuleRow, ProfileData, RankRow, Recompiles, WhatIf
from lt_modprof.profiles.stalled_step import stalled_work_ms, usual_self_by_group

_Row = TypeVar("_Row", bound=Struct)
_Timed = tuple[float, int]  # self time, and the rank that took it
_SLOWEST_KEPT = 4
_BATCH = 8


def without_details(profile: ProfileData) -> ProfileData:
    """Operators and stacks are nearly all of a profile's size."""
    return replace(profile, operators=(), range_gaps=(), stacks=())


def merge(profiles: Iterable[ProfileData]) -> ProfileData:
    total = RankSum.of_all(map(RankSum.of, profiles))
    assert total is not None
    return total.mean()


def _were_cut_apart(one: ProfileData, other: ProfileData) -> bool:
    """A plain loop may evaluate on its first rank alone. The others then record their wait for it."""
    is_our_plain_loop = one.run.framework is None and one.run.torch_version is not None
    return is_our_plain_loop and (one.run.step, one.steps) != (other.run.step, other.steps)


class RankSum(Struct, frozen=True):
    """Some ranks added up. Sums can be added in any order, and grow by only a row for each rank."""

    # The sums. Its stacks are the lowest rank's, and each module's operators its slowest rank's.
    profile: ProfileData
    ranks: tuple[RankRow, ...]
    clocks: tuple[Clock, ...]
    slowest: dict[str, _Timed]  # by module
    slowest_in_group: dict[str, list[_Timed]]  # a few, by folded module
    sum_in_group: dict[str, float]  # of all ranks. Like the slowest, without stalls
    uncalled: dict[str, int]  # by module: on how many of the ranks. Its row's `rank_share` counts the others
    stages: dict[str, str]  # by module, in a pipeline
    split: frozenset[str] = frozenset()  # names on which ranks did not agree

    @classmethod
    def of(cls, profile: ProfileData) -> "RankSum":
        rank, waits = profile.run.rank, [row.phases.communication_ms for row in profile.step_rows]
        # Under gradient accumulation most steps do not communicate, and their median says nothing.
        wait_ms = median(waits) if all(waits) else profile.phases.communication_ms
        own = RankRow(
            rank=rank,
            totals=profile.totals,
            communication_wait_ms=wait_ms,
            stalled_work_ms=stalled_work_ms(profile),
        )
        by_group = usual_self_by_group(profile)
        return cls(
            profile,
            (own,),
            (profile.clock,) if profile.clock else (),
            {row.name: (row.times.self_ms, rank) for row in profile.modules},
            {group: [(ms, rank)] for group, ms in by_group.items()},
            by_group,
            dict.fromkeys(profile.uncalled_modules, 1),
            stage_tags(profile),
        )

    @classmethod
    def of_all(cls, parts: Iterable["RankSum"]) -> "RankSum | None":
        """Holds only a few at a time."""
        held: list[RankSum] = []
        for part in parts:
            if held and _were_cut_apart(held[0].profile, part.profile):
                continue
            held.append(part)
            if len(held) == _BATCH:
                held = [_add(held)]
        return _add(held) if held else None

    def slim(self) -> "RankSum":
        return replace(self, profile=without_details(self.profile))

    def tags(self) -> dict[str, str]:
        """By module: what another rank's must agree in, to be the same module."""
        return class_tags(self.profile) | self.stages

    def with_tagged(self, names: frozenset[str]) -> "RankSum":
        """Those of these modules that it has get their tags into their names."""
        tags = {name: tag for name, tag in self.tags().items() if name in names}
        if not tags:
            return self
        rename = renaming(tags)
        return replace(
            self,
            profile=renamed(self.profile, rename),
            slowest={rename(name): each for name, each in self.slowest.items()},
            slowest_in_group={rename(name): each for name, each in self.slowest_in_group.items()},
            sum_in_group={rename(name): each for name, each in self.sum_in_group.items()},
            uncalled={rename(name): each for name, each in self.uncalled.items()},
            stages={rename(name): each for name, each in self.stages.items()},
        )

    def mean(self) -> ProfileData:
        total, share = self.profile, 1 / len(self.ranks)
        expected = total.run.expected_ranks or range(total.run.world_size)
        missing = tuple(sorted(set(expected) - {row.rank for row in self.ranks}))
        if len(self.ranks) == 1:
            return replace(total, missing_ranks=missing)
        holders: dict[str | None, float] = {
            row.name: row.rank_share + self.uncalled.get(row.name, 0) for row in total.modules
        }
        modules = tuple(
            replace(
                sum_rows([row], 1 / holders[row.name]),
                rank_share=holders[row.name] / len(self.ranks),
                parameters=row.parameters,
                slowest_rank=self.slowest[row.name][1],
                slowest_rank_ms=self.slowest[row.name][0],
            )
            for row in total.modules
        )
        step_rows = [_sum([row], share) for row in total.step_rows]
        total_weight = sum(row.weight for row in step_rows) or 1.0  # below 1 if some ranks have more steps
        return replace(
            total,
            totals=_mean([row.totals for row in self.ranks]),
            modules=modules,
            step_rows=tuple(replace(row, weight=row.weight / total_weight) for row in step_rows),
            clock=mean_clock(self.clocks),
            syncs=tuple(_sum([row], share) for row in total.syncs),
            callbacks=costliest_first(_sum([row], share) for row in total.callbacks),
            ranges=costliest_first(
                _sum([row], 1 / holders.get(row.module, len(self.ranks))) for row in total.ranges
            ),
            range_gaps=(),
            idle=tuple(_sum([row], share) for row in sorted(total.idle, key=lambda row: -row.ms)),
            kernel_kinds=tuple(_sum([row], share) for row in sorted(total.kernel_kinds, key=lambda r: -r.ms)),
            loader_ranges=tuple(_sum([row], share) for row in total.loader_ranges),
            operators=tuple(
                replace(row, rank=_operators_rank(row.module, self.slowest, total.run.rank))
                for row in sorted(total.operators, key=lambda row: -row.ms)
            ),
            ranks=self._with_slow_modules(),
            missing_ranks=missing,
        )

    def _with_slow_modules(self) -> tuple[RankRow, ...]:
        worst: dict[int, tuple[str | None, float]] = defaultdict(lambda: (None, 0.0))
        for group, slowest in self.slowest_in_group.items():
            for ms, rank in slowest:
                if (extra := ms - self.sum_in_group[group] / len(self.ranks)) > worst[rank][1]:
                    worst[rank] = group, extra
        return tuple(
            replace(row, slow_module=worst[row.rank][0], slow_module_extra_ms=worst[row.rank][1])
            for row in sorted(self.ranks, key=lambda row: row.rank)
        )


def most_recompiles(ranks: Iterable[Recompiles | None]) -> Recompiles | None:
    """The rank that lost the most time, for which the others had to wait."""
    return max(filter(None, ranks), key=lambda each: sum(c.seconds for c in each.causes), default=None)


def highest(peaks: Iterable[int | None]) -> int | None:
    """The fullest rank is the one that runs out of memory."""
    return max(filter(None, peaks), default=None)


def mean_clock(clocks: Sequence[Clock | None]) -> Clock | None:
    measured = [clock for clock in clocks if clock]
    return _mean(measured) if measured else None


def _add(parts: list[RankSum]) -> RankSum:
    # A rank that lost its kernels is missing: neither its CPU time nor a lower bound may enter a CUDA mean.
    parts = [part for part in parts if part.profile.device == "cuda"] or parts
    parts = [part for part in parts if not part.profile.lacks_kernels] or parts
    parts = [part for part in parts if not part.profile.is_cut_off] or parts
    if len(parts) == 1:
        return parts[0]
    parts.sort(key=lambda part: part.profile.run.rank)
    split = _names_in_dispute(parts)
    parts = [part.with_tagged(split) for part in parts]
    profiles = [part.profile for part in parts]
    first, steps = profiles[0], min(each.steps for each in profiles)
    slowest: dict[str, _Timed] = {}
    in_group: dict[str, list[_Timed]] = defaultdict(list)
    sum_in_group: dict[str, float] = defaultdict(float)
    uncalled: Counter[str] = Counter()
    for part in parts:
        uncalled.update(part.uncalled)
        for name, timed in part.slowest.items():
            slowest[name] = min(slowest.get(name, timed), timed, key=_slowest_first)
        for group, some in part.slowest_in_group.items():
            in_group[group] += some
            sum_in_group[group] += part.sum_in_group[group]
    stages = {stage for each in profiles for stage in each.run.pipeline_stages}
    total = replace(
        first,
        run=replace(first.run, pipeline_stages=tuple(sorted(stages))),
        uncalled_modules=(),
        steps=steps,
        modules=_add_modules(profiles, steps),
        step_rows=tuple(_sum([each.step_rows[step] for each in profiles]) for step in range(steps)),
        overhead_ms=max((e.overhead_ms for e in profiles if e.overhead_ms is not None), default=None),
        syncs=_sum_by_key([e.syncs for e in profiles], lambda s: (s.module, s.phase, s.op, s.source)),
        callbacks=_sum_by_key([each.callbacks for each in profiles], lambda c: (c.kind, c.name)),
        ranges=_sum_by_key([each.ranges for each in profiles], lambda r: (r.module, r.name)),
        idle=_sum_by_key([each.idle for each in profiles], lambda row: (row.module, row.phase, row.cause)),
        kernel_kinds=_sum_by_key([each.kernel_kinds for each in profiles], lambda row: row.kind),
        what_ifs=_add_what_ifs(profiles),
        findings=_largest(
            (row for each in profiles for row in each.findings),
            key=lambda row: (row.code, row.module, row.op),
            size=lambda row: (row.cost_ms,),
        ),
        loader_ranges=_sum_by_key([each.loader_ranges for each in profiles], lambda r: (r.loader, r.name)),
        start_ups=max((e.start_ups for e in profiles), key=lambda ups: sum(u.duration_ms for u in ups)),
        opaque_regions=tuple(dict.fromkeys(region for each in profiles for region in each.opaque_regions)),
        recompiles=most_recompiles(each.recompiles for each in profiles),
        memory_peak=max(filter(None, (e.memory_peak for e in profiles)), key=lambda p: p.bytes, default=None),
        peak_memory_bytes=highest(each.peak_memory_bytes for each in profiles),
        operators=tuple(
            row
            for part in parts
            for row in part.profile.operators
            if _operators_rank(row.module, part.slowest, part.profile.run.rank)
            == _operators_rank(row.module, slowest, first.run.rank)
        ),
    )
    return RankSum(
        total,
        tuple(row for part in parts for row in part.ranks),
        tuple(clock for part in parts for clock in part.clocks),
        slowest,
        {group: sorted(some, key=_slowest_first)[:_SLOWEST_KEPT] for group, some in in_group.items()},
        dict(sum_in_group),
        dict(uncalled),
        {name: tag for part in parts for name, tag in part.stages.items()},
        split,
    )


def _names_in_dispute(parts: list[RankSum]) -> frozenset[str]:
    first: dict[str, str] = {}
    names = {
        name for part in parts for name, tag in part.tags().items() if first.setdefault(name, tag) != tag
    }
    return frozenset(names).union(*(part.split for part in parts))


def _slowest_first(timed: _Timed) -> tuple[float, int]:
    return -timed[0], timed[1]


def _operators_rank(module: str | None, slowest: dict[str, _Timed], lowest: int) -> int:
    return slowest[module][1] if module is not None and module in slowest else lowest


def _add_modules(profiles: list[ProfileData], steps: int) -> tuple[ModuleRow, ...]:
    by_name: dict[str, list[ModuleRow]] = defaultdict(list)
    for profile in profiles:
        for row in profile.modules:
            by_name[row.name].append(row)
    modules = []
    for rows in by_name.values():
        total = sum_rows(rows)
        modules.append(
            replace(
                total,
                parameters=rows[0].parameters,
                rank_share=sum(row.rank_share for row in rows),
                forward_by_step_ms=total.forward_by_step_ms[:steps],
                backward_by_step_ms=total.backward_by_step_ms[:steps],
            )
        )
    return tuple(modules)


def _add_what_ifs(profiles: list[ProfileData]) -> tuple[WhatIf, ...] | None:
    """All ranks wait for the one that loses the most in a place. A rule may join several places later."""
    if any(each.what_ifs is None for each in profiles):
        return None
    return _largest(
        (row for each in profiles for row in each.what_ifs or ()),
        key=lambda row: (row.code, row.module, row.phase, row.op, row.source, row.callback),
        size=lambda row: row.size,
    )


def _mean(rows: Sequence[_Row]) -> _Row:
    """Each field's mean over the rows that have it."""
    return _combine(rows, lambda values: sum(values) / len(values))


def _sum(rows: Sequence[_Row], scale: float = 1.0) -> _Row:
    return _combine(rows, lambda values: sum(values) * scale)


def _combine(rows: Sequence[_Row], reduce: Callable[[list[float]], float]) -> _Row:
    """Reduces every float field. The others are the first row's."""
    fields: dict[str, Any] = {}
    for name in rows[0].__struct_fields__:
        values = [value for row in rows if (value := getattr(row, name)) is not None]
        if values and isinstance(values[0], Struct):
            fields[name] = _combine(values, reduce)
        elif any(isinstance(value, float) for value in values):
            fields[name] = reduce(values)
    return replace(rows[0], **fields)


def _largest(
    rows: Iterable[_Row], key: Callable[[_Row], Hashable], size: Callable[[_Row], tuple[float, ...]]
) -> tuple[_Row, ...]:
    """One row for each key."""
    return tuple({key(row): row for row in sorted(rows, key=size)}.values())


def _sum_by_key(tables: Sequence[Sequence[_Row]], key: Callable[[_Row], Hashable]) -> tuple[_Row, ...]:
    grouped: dict[Hashable, list[_Row]] = defaultdict(list)
    for table in tables:
        for row in table:
            grouped[key(row)].append(row)
    return tuple(map(_sum, grouped.values()))
