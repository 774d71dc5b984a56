"""Folded stacks, as speedscope and flamegraph.pl read them: `frame;frame;frame microseconds`."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from lt_modprof.errors import InputError
from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import Device, ProfileData, RangeKey
from lt_modprof.reporters.sections.values import printable


def folded_stacks(profile: ProfileData, weight: Device | None = None) -> str:
    weight = weight or profile.device
    if weight == "cuda" and profile.device != "cuda":
        raise InputError("this profile has no GPU time to weight by; use --weight cpu")
    sums: dict[str, float] = defaultdict(float)
    stacks = _recorded(profile, weight) if profile.stacks else _from_module_tree(profile, weight)
    for stack, ms in stacks:
        sums[stack] += ms
    # Of merged ranks, stacks are the lowest one's, and operators each module's slowest one's.
    ranks = {profile.run.rank} if profile.stacks else {row.rank for row in profile.operators}
    if len(ranks) <= 1:
        rank = next(iter(ranks - {None}), profile.run.rank)
        totals = next((row.totals for row in profile.ranks if row.rank == rank), profile.totals)
        sums["[other]"] += getattr(totals, weight).total_ms - sum(sums.values())
    lines = [f"{stack} {round(ms * 1e3)}\n" for stack, ms in sorted(sums.items()) if round(ms * 1e3) > 0]
    return "".join(lines) or f"{max(sums, key=sums.__getitem__)} 1\n"  # all of it took under a microsecond


def _frame(name: str) -> str:
    return printable(name).replace(";", ",")


def _recorded(profile: ProfileData, weight: Device) -> Iterator[tuple[str, float]]:
    paths: list[str] = []
    for frame in profile.stacks:
        path = _frame(frame.name)
        if frame.parent >= 0:
            path = f"{paths[frame.parent]};{path}"
        paths.append(path)
        yield path, frame.cuda_ms if weight == "cuda" else frame.cpu_ms


def _from_module_tree(profile: ProfileData, weight: Device) -> Iterator[tuple[str, float]]:
    lineages: dict[str | None, tuple[str, ...]] = {None: ()}  # folded modules, from the root down
    own: dict[tuple[str | None, str, str | None], float] = defaultdict(float)  # by module, phase and callback
    for folded in fold(profile.modules):
        lineages[folded.name] = (*lineages[folded.parent], folded.name)
        for phase in ("forward", "backward", "recompute"):
            own[folded.name, phase, None] = getattr(getattr(folded, weight), f"self_{phase}_ms")
    for each in profile.callbacks:
        own[None, "other", each.name] += getattr(each, f"{weight}_ms") or 0.0
    groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}

    @cache
    def place(module: str | None, phase: str, callback: str | None, ranges: tuple[RangeKey, ...] = ()) -> str:
        lineage = lineages[module]
        frames = list(map(label, lineage))
        if module is None or phase != "forward":
            frames.append(f"[{phase}]")
        depth = 0
        if callback:
            frames.append(callback)
            depth = len(frames)
        for inserted, (opener, name) in enumerate(ranges):  # each goes below the module that opened it
            group = groups.get(opener)
            if group in lineage:
                depth = max(depth, lineage.index(group) + 1)
            frames.insert(depth + inserted, name)
        return ";".join(map(_frame, frames))

    for row in (*profile.operators, *profile.range_gaps):
        module, ms = groups.get(row.module), getattr(row, f"{weight}_ms") or 0.0
        own[module, row.phase, row.callback] -= ms
        stack = place(module, row.phase, row.callback, row.ranges)
        yield f"{stack};{_frame(row.name)}" if row.name else stack, ms
    for key, ms in own.items():
        if ms > 0 and not profile.ranks:  # Python between the operators
            yield place(*key), ms
