"""Folded stacks, as speedscope and flamegraph.pl read them: `frame;frame;frame microseconds`."""

from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.analysis.folding import fold
from lt_modprof.errors import InputError
from lt_modprof.reporters.terminal import printable
from lt_modprof.schema import Device, ProfileData, label


def folded_stacks(profile: ProfileData, weight: Device | None = None) -> str:
    weight = weight or profile.device
    if weight == "cuda" and profile.device != "cuda":
        raise InputError("this profile has no GPU time to weight by; use --weight cpu")
    sums: dict[str, float] = defaultdict(float)
    for stack, ms in _recorded(profile, weight) if profile.stacks else _from_module_tree(profile, weight):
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
        paths.append((f"{paths[frame.parent]};" if frame.parent >= 0 else "") + _frame(frame.name))
        yield paths[-1], frame.cuda_ms if weight == "cuda" else frame.cpu_ms


def _from_module_tree(profile: ProfileData, weight: Device) -> Iterator[tuple[str, float]]:
    paths: dict[str | None, str] = {None: ""}  # each ends with the separator
    own: dict[tuple[str | None, str], float] = defaultdict(float)
    for row in fold(profile.modules):
        paths[row.name] = f"{paths[row.parent]}{_frame(label(row.name))};"
        for phase in ("forward", "backward", "recompute"):
            own[row.name, phase] = getattr(getattr(row, weight), f"self_{phase}_ms")
    groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}

    def place(module: str | None, phase: str) -> str:
        return paths[module] + ("" if module is not None and phase == "forward" else f"[{phase}];")

    for operator in profile.operators:
        module, ms = groups.get(operator.module), getattr(operator, f"{weight}_ms") or 0.0
        own[module, operator.phase] -= ms
        yield place(module, operator.phase) + _frame(operator.name), ms
    for (module, phase), ms in own.items():
        if ms > 0 and not profile.ranks:  # Python between the operators
            yield place(module, phase).removesuffix(";"), ms
