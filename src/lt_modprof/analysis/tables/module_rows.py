"""From owners' times to one row for each module that ran, and for the containers above it."""

from collections import defaultdict
from collections.abc import Callable
from math import fsum

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.owners import Call, Owner
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.tables.equal_modules import groups_by_behaviour
from lt_modprof.profiles.folding import group_names
from lt_modprof.profiles.schema import ModuleRow, Times
from lt_modprof.trace.names import Kind, is_compiled_region

_COLUMNS = {"forward": 0, "backward": 1, "recompute": 2}


def module_rows(attribution: Attribution) -> tuple[ModuleRow, ...]:
    steps, infos, on_gpu = attribution.steps, attribution.owners.modules, attribution.on_gpu
    owners_of: dict[str, list[Owner]] = defaultdict(list)
    for owner in attribution.owners.all.values():
        if owner.call is not None:
            owners_of[owner.call.module].append(owner)
    calls = _count_calls(attribution)
    compiled = _compiled_modules(attribution)
    cpu = _times(attribution, lambda owner: owner.cpu_ns)
    cuda = _times(attribution, lambda owner: owner.cuda_ns) if on_gpu else None
    regions = _region_times(attribution, cuda or cpu)
    groups = group_names(infos.values()) if attribution.trace.metadata else groups_by_behaviour(attribution)
    listed = _listed(attribution)

    def by_step(owners: list[Owner], forward: bool) -> tuple[float, ...]:
        series = [o.cuda_ns if on_gpu else o.cpu_ns for o in owners if (o.phase == "forward") == forward]
        return tuple(to_ms(sum(column)) for column in zip([0] * len(steps), *series, strict=True))

    def row(name: str) -> ModuleRow:
        info, owners = infos[name], owners_of[name]
        fused_ns = fsum(owner.fused_cuda_ns if on_gpu else owner.fused_cpu_ns for owner in owners)
        return ModuleRow(
            name=name,
            type=info.type,
            parent=info.parent,
            group=groups[name],
            code_of=info.code_of,
            parameters=info.parameters,
            compiled=info.compiled or name in compiled,
            fused_ms=to_ms(fused_ns) or None,
            region_forward_ms=to_ms(regions[name][0]) if name in regions else None,
            region_backward_ms=to_ms(regions[name][1]) if name in regions else None,
            calls=round(calls[name], 6),
            cpu=Times(*map(to_ms, cpu[name])),
            cuda=None if cuda is None else Times(*map(to_ms, cuda[name])),
            forward_by_step_ms=by_step(owners, forward=True),
            backward_by_step_ms=by_step(owners, forward=False),
            kernels=round(fsum(owner.kernels for owner in owners), 6) if on_gpu else None,
            gpu_idle_ms=to_ms(sum(steps.mean(owner.idle_ns) for owner in owners)) if on_gpu else None,
        )

    return tuple(row(name) for name in infos if name in listed)


def uncalled_modules(attribution: Attribution) -> tuple[str, ...]:
    """They count as 0 in a mean over ranks, like an expert that got no tokens.

    A pipeline's rank may build the whole model, and still has only the part that it runs.
    """
    run = attribution.trace.run
    if run.world_size == 1 or run.pipeline_stages:
        return ()
    listed = _listed(attribution)
    return tuple(name for name in attribution.owners.modules if name not in listed)


def _listed(attribution: Attribution) -> set[str]:
    listed = {call.module for call in attribution.owners.calls.values()}
    for info in reversed(attribution.owners.modules.values()):
        if info.name in listed and info.parent is not None:
            listed.add(info.parent)
    return listed


def _times(attribution: Attribution, series: Callable[[Owner], list[int]]) -> dict[str, list[float]]:
    """For each module, the fields of `Times` in ns. Inclusive time follows the calls, not the tree."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * 6)
    below: dict[Call | None, list[float]] = defaultdict(lambda: [0.0] * 3)
    for owner in attribution.owners.all.values():
        if owner.call is not None:
            column, mean = _COLUMNS[owner.phase], attribution.steps.mean(series(owner))
            below[owner.call][column] += mean
            times[owner.call.module][3 + column] += mean
    for call in reversed(attribution.owners.calls.values()):
        for column, ns in enumerate(below[call]):
            below[call.above][column] += ns
            if not call.recursive:
                times[call.module][column] += ns
    return times


def _count_calls(attribution: Attribution) -> dict[str, float]:
    calls: dict[str, float] = defaultdict(float)
    for span in attribution.of_kind(Kind.MODULE):
        is_wrapped = span.parent is not None and span.parent.owner is span.owner
        if span.owner.phase == "forward" and not is_wrapped and span not in attribution.continuations:
            calls[span.name] += attribution.steps.weights[span.step]
    for name, step in attribution.graphs.module_calls:
        calls[name] += attribution.steps.weights[step]
    # DataParallel's wrapper goes by its module's name, and its one call stands for all the replicas'.
    return defaultdict(float, attribution.calls_on_other_threads | calls)


def _region_times(attribution: Attribution, times: dict[str, list[float]]) -> dict[str, list[float]]:
    """Forward and backward ns of each compiled region that we see inside, as if it were one row."""
    regions: dict[str, list[float]] = {}
    for owner in attribution.owners.all.values():
        name = attribution.graphs.regions.get(owner.call) if owner.call else None
        if name is not None:
            region = regions.setdefault(name, [times[name][3], sum(times[name][4:])])
            by_step = owner.cuda_ns if attribution.on_gpu else owner.cpu_ns
            region[owner.phase != "forward"] += attribution.steps.mean(by_step)
    for name, info in attribution.owners.modules.items():
        # After a graph break, it also calls modules eagerly.
        if info.compiled and name in times and times[name][:3] != times[name][3:]:
            regions[name] = [times[name][0], sum(times[name][1:3])]
    return regions


def _compiled_modules(attribution: Attribution) -> set[str | None]:
    """Those that ran compiled code themselves, which also finds a `torch.compile` of a plain function."""
    if not attribution.owners.calls:
        return set()
    return {span.owner.module for span in attribution.named(is_compiled_region)}
