"""Adds an attributed trace up into a profile. Findings come later, once ranks and the clock are in."""

from collections.abc import Callable, Sequence
from itertools import chain
from math import fsum

from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.owners import Owner
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.findings import with_what_ifs
from lt_modprof.analysis.flops.efficiency import Efficiency
from lt_modprof.analysis.gpu.doubts import with_doubts
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.kernel_kinds import kind_rows
from lt_modprof.analysis.gpu.start_ups import find_start_ups
from lt_modprof.analysis.gpu.syncs import find_waits, sync_rows
from lt_modprof.analysis.gpu.timeline import gpu_timeline
from lt_modprof.analysis.intervals import times_of, union
from lt_modprof.analysis.memory.module_memory import with_memory
from lt_modprof.analysis.step.batch_stretches import BatchStretches
from lt_modprof.analysis.step.preparation import with_preparation
from lt_modprof.analysis.step.step_split import gpu_account, host_account
from lt_modprof.analysis.step.unseen_loading import host_pause
from lt_modprof.analysis.tables.call_stacks import Stacks
from lt_modprof.analysis.tables.callback_rows import callback_rows
from lt_modprof.analysis.tables.loader_rows import loader_ranges
from lt_modprof.analysis.tables.measured_rows import with_step_facts
from lt_modprof.analysis.tables.module_rows import module_rows, uncalled_modules
from lt_modprof.analysis.tables.operator_rows import OperatorTable
from lt_modprof.analysis.tables.range_rows import UserRanges
from lt_modprof.profiles.schema import Breakdown, ProfileData, StepRow, Totals, counts_as
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

_PHASES = ("forward", "backward", "optimizer", "communication", "data", "other")
_Series = dict[str, list[int]]  # a field of Breakdown: its ns in each step


def summarise(attribution: Attribution) -> ProfileData:
    steps, on_gpu = attribution.steps, attribution.on_gpu
    _charge_owners(attribution)
    timeline = gpu_timeline(attribution) if on_gpu else None
    ranges = UserRanges(attribution)
    stacks = Stacks(attribution, ranges.spans)
    efficiency = Efficiency(attribution)
    operators = OperatorTable(attribution, stacks, ranges, efficiency.flops())
    waits = find_waits(attribution, stacks, timeline)
    syncs = sync_rows(attribution, waits)
    start_ups, one_offs = find_start_ups(attribution, timeline.idle if timeline else [])
    batch = BatchStretches(attribution)
    evidence = GpuEvidence(attribution, timeline, batch, waits, one_offs) if timeline else None

    host_wall = [end - start for start, end in steps.bounds]
    wall = timeline.wall_ns if timeline else host_wall
    cpu = _series(attribution, lambda owner: owner.cpu_ns, at_least=host_wall)
    cuda = _series(attribution, lambda owner: owner.cuda_ns)
    data_wait = steps.spread(batch.fetching) if batch.fetching else None
    in_flight = attribution.communicating + attribution.collectives
    totals = Totals(
        wall_ms=steps.mean_ms(wall),
        data_wait_ms=steps.mean_ms(data_wait) if data_wait else None,
        communication_ms=steps.mean_ms(steps.spread(union(times_of(in_flight)))),
        exposed_communication_ms=steps.mean_ms(cpu["communication_ms"]),
        cpu=_breakdown(cpu, steps.mean),
        cpu_account=host_account(attribution, batch),
    )
    if batch.pauses:
        totals = replace(
            totals,
            before_forward=host_pause(attribution, batch.pauses.before_forward, timeline),
            before_backward=host_pause(attribution, batch.pauses.before_backward, timeline),
        )
    if timeline and evidence:
        gpu = _breakdown(cuda, steps.mean)
        account = gpu_account(attribution, batch, timeline, evidence.idle.rows)
        totals = replace(
            totals,
            cuda=gpu,
            cuda_account=account,
            exposed_communication_ms=account.communication_ms,
            cuda_ms=gpu.total_ms,
            communication_cuda_ms=gpu.communication_ms,
            no_launch_cuda_ms=to_ms(sum(e.end - e.start for e in attribution.unlaunched) / len(steps)),
            gpu_idle=_breakdown(_series(attribution, lambda owner: owner.idle_ns), steps.mean),
            host_syncs=round(fsum(sync.count for sync in syncs), 6),
            stalled_cuda_ms=steps.mean_ms(timeline.steps.spread(timeline.stalled)),
            launches=_per_step(attribution, attribution.launches.made),
            lost_launches=_per_step(attribution, attribution.launches.lost),
            skipped_steps=float(len(steps.skipped)),
            partial_steps=float(steps.partial),
            graph_cuda_ms=_graph_ms(attribution),
        )
        if not attribution.collectives:  # with gloo, communication is the host's even on a GPU
            totals = replace(totals, communication_ms=gpu.communication_ms)

    def step_row(index: int) -> StepRow:
        return StepRow(
            wall_ms=to_ms(wall[index]),
            data_wait_ms=to_ms(data_wait[index]) if data_wait else None,
            weight=steps.weights[index],
            phases=_breakdown(cuda if on_gpu else cpu, lambda by_step: by_step[index]),
        )

    run = attribution.trace.run
    profile = with_step_facts(
        attribution,
        ProfileData(
            device="cuda" if on_gpu else "cpu",
            steps=len(steps),
            totals=totals,
            modules=module_rows(attribution),
            uncalled_modules=uncalled_modules(attribution),
            run=replace(
                run,
                step=steps.first_number if run.step is None else run.step,
                steps_from=steps.source,
                unmarked_optimizer=_may_hide_optimizer(attribution),
                gpu_in_use=run.gpu_in_use
                or bool(attribution.trace.by_kind[Kind.GPU])
                or bool(attribution.launches.made),
            ),
            step_rows=tuple(map(step_row, range(len(steps)))),
            syncs=syncs,
            start_ups=start_ups,
            idle=evidence.idle.rows if evidence else (),
            kernel_kinds=kind_rows(evidence.by_kind, steps.weights) if evidence else (),
            opaque_regions=attribution.graphs.opaque_regions(attribution.spans),
            recompiles=attribution.trace.metadata.recompiles if attribution.trace.metadata else None,
            callbacks=callback_rows(attribution, waits),
            ranges=ranges.rows(),
            range_gaps=ranges.gaps(),
            loader_ranges=loader_ranges(attribution),
            operators=operators.rows(),
            stacks=stacks.tree(),
        ),
    )
    profile = with_preparation(attribution, batch, profile)
    profile = with_memory(attribution, efficiency.add_to(with_doubts(attribution, profile)))
    return with_what_ifs(profile, evidence) if evidence else profile


def _charge_owners(attribution: Attribution) -> None:
    weights = attribution.steps.weights
    for span in attribution.timed:
        span.owner.cpu_ns[span.step] += span.self_ns
        if span.share is not None and span.share.modules:
            span.owner.fused_cpu_ns += span.self_ns * weights[span.step]
    for event in attribution.launched:
        owner, step, share = event.owner, event.step, event.share
        owner.cuda_ns[step] += event.self_ns
        owner.kernels += weights[step] if share is None else weights[step] * share.part
        if share is not None and share.modules:
            owner.fused_cuda_ns += event.self_ns * weights[step]


def _series(
    attribution: Attribution, times: Callable[[Owner], list[int]], at_least: list[int] | None = None
) -> _Series:
    """With `at_least`, "other" is whatever the named phases leave of that length."""
    count = len(attribution.steps)
    series: _Series = {name: [0] * count for name in Breakdown.__struct_fields__}
    for owner in attribution.owners.all.values():
        phase = counts_as(owner.phase)
        names = [f"{phase}_ms"]
        if owner.call is None and phase in ("forward", "backward"):
            names.append(f"unattributed_{phase}_ms")
        for name in names:
            series[name] = [a + b for a, b in zip(series[name], times(owner), strict=True)]
    for step in range(count):
        named = sum(series[f"{phase}_ms"][step] for phase in _PHASES if phase != "other")
        if at_least is not None:
            series["other_ms"][step] = max(at_least[step] - named, 0)
        series["total_ms"][step] = named + series["other_ms"][step]
    return series


def _breakdown(series: _Series, reduce: Callable[[Sequence[int]], float]) -> Breakdown:
    return Breakdown(**{name: to_ms(reduce(by_step)) for name, by_step in series.items()})


def _may_hide_optimizer(attribution: Attribution) -> bool:
    """Where no framework marks the phases, an optimizer that is not torch's opens no range."""
    by_kind = attribution.trace.by_kind
    if by_kind[Kind.BACKWARD] or any("zero_grad" not in span.name for span in by_kind[Kind.OPTIMIZER]):
        return False
    after_backward = attribution.owners.get(None, "other")
    return any(span.owner is after_backward for span in chain(by_kind[Kind.OPERATOR], attribution.launched))


def _per_step(attribution: Attribution, calls: list[Span]) -> float:
    weights = attribution.steps.weights
    return round(fsum([weights[call.step] for call in calls if call.owner is not None]), 6)


def _graph_ms(attribution: Attribution) -> float:
    """The work replayed from graphs that belong to no module or phase."""
    replays = {call for call in attribution.launches.graph_replays if call.operator is None}
    if not replays:
        return 0.0
    outside = attribution.owners.get(None, "other")
    events = (e for e in attribution.launched if e.parent in replays and e.owner is outside)
    return to_ms(fsum(e.self_ns * attribution.steps.weights[e.step] for e in events))
