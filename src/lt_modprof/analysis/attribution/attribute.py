"""Gives every host event, and through its launch every GPU event, exactly one owner."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from math import inf
from operator import attrgetter

from msgspec import Struct

from lt_modprof.analysis.attribution.after_backward import AfterBackward
from lt_modprof.analysis.attribution.autograd import ForwardIndex
from lt_modprof.analysis.attribution.compiled import CompiledGraphs
from lt_modprof.analysis.attribution.gloo_waits import trim_to_waits, wait_for_collective
from lt_modprof.analysis.attribution.gpu_steps import whole_gpu_steps
from lt_modprof.analysis.attribution.launches import Launches
from lt_modprof.analysis.attribution.lost_records import LostRecords, find_lost_records
from lt_modprof.analysis.attribution.other_threads import OtherThreads
from lt_modprof.analysis.attribution.owners import Owner, Owners
from lt_modprof.analysis.attribution.ranges_across_steps import cut_at_steps
from lt_modprof.analysis.attribution.steps import Steps, find_steps
from lt_modprof.analysis.attribution.uncalled_modules import modules_by_parameters
from lt_modprof.analysis.intervals import enclosing, innermost, nest, sort_by_start, start_of, union
from lt_modprof.profiles.schema import ROOT, Phase
from lt_modprof.trace.names import Kind, callback_of, is_collective_kernel, is_compiled_shell, is_graph_launch
from lt_modprof.trace.reader import Span, Trace

_PHASE_OF_RANGE: dict[Kind, Phase] = {
    Kind.OPTIMIZER: "optimizer",
    Kind.BACKWARD: "backward",
    Kind.FETCH: "data",
    Kind.TRANSFER: "data",
    Kind.PREPARATION: "preparation",
    Kind.VALIDATION: "other",
    Kind.COMMUNICATION: "communication",
}


class Attribution(Struct, dict=True):
    trace: Trace
    steps: Steps
    owners: Owners
    launches: Launches
    spans: list[Span]  # every host event, in order of start
    timed: list[Span]  # those whose self time is CPU time of a step
    gpu_events: list[Span]  # all of the trace's, in order of start
    launched: list[Span]  # those of the steps; `parent` is the launch, and `self_ns` the duration
    unlaunched: list[Span]  # GPU events whose launch is not in the trace
    collectives: list[Span]  # communication that ran on background threads of the host
    calls_on_other_threads: dict[str, float]  # per step, by module
    graphs: CompiledGraphs
    lost: LostRecords  # its estimates are among `launched`
    continuations: set[Span]  # of ranges that began before their step

    @property
    def on_gpu(self) -> bool:
        return bool(self.launched)

    @cached_property
    def communicating(self) -> list[Span]:
        """The timed spans that are communication."""
        owner = self.owners.all.get((None, "communication", None))
        return [span for span in self.timed if span.owner is owner] if owner else []

    def named(self, is_wanted: Callable[[str], object]) -> Iterator[Span]:
        """The host events with such a name. If the trace has no such name, none is looked at."""
        names = set(filter(is_wanted, self.trace.names))
        return (span for span in (self.spans if names else ()) if span.name in names)

    def on_other_threads(self) -> list[Span]:
        """Operators, and what they ran, of threads that neither train nor run backward nor communicate."""
        training = {self.steps.main_thread, *(node.thread for node in self.trace.by_kind[Kind.NODE])}
        others = [
            span
            for number, spans in enumerate(self.trace.threads)
            if number not in training
            for span in spans
        ]
        timed = set(self.timed) if others else set()
        return [
            span
            for span in others
            if span.owner is not None
            and (span.operator or span).kind is Kind.OPERATOR
            and span.owner.phase != "communication"
            and span not in timed
        ]

    def of_kind(self, kind: Kind) -> list[Span]:
        """Those within the steps, in order of start."""
        return sorted([span for span in self.trace.by_kind[kind] if span.owner is not None], key=start_of)


def attribute(trace: Trace) -> Attribution:
    steps = find_steps(trace)
    _trim_closures(trace)
    trim_to_waits(trace)
    continuations = cut_at_steps(trace, steps)
    for spans in trace.threads:
        nest(spans)
    spans = sorted(chain.from_iterable(trace.threads), key=start_of)
    launches = Launches(trace)
    spans = steps.counted(spans)
    owners, other_threads, graphs = _assign_owners(trace, steps, spans)
    lost = find_lost_records(trace, steps, launches)
    trace.by_kind[Kind.GPU] += lost.estimates
    steps = whole_gpu_steps(trace, steps, launches, lost)
    if steps.skipped:  # only the owners could tell what was lost, and now the steps have new numbers
        for span in spans:
            span.owner = span.operator = span.forward = None
        spans = steps.counted(spans)
        owners, other_threads, graphs = _assign_owners(trace, steps, spans)
    timed, collectives = _place_on_timeline(trace, steps, owners, spans)
    gpu_events = list(trace.by_kind[Kind.GPU])
    sort_by_start(gpu_events, attrgetter("end", "name"))
    launched, unlaunched = _own_gpu_events(trace, owners, launches, gpu_events)
    timed, launched = graphs.cut_host_kernels(timed), graphs.cut_gpu_kernels(launched)
    return Attribution(
        trace,
        steps,
        owners,
        launches,
        spans,
        timed,
        gpu_events,
        launched,
        unlaunched,
        collectives,
        other_threads.calls,
        graphs,
        lost,
        continuations,
    )


def _assign_owners(
    trace: Trace, steps: Steps, spans: list[Span]
) -> tuple[Owners, OtherThreads, CompiledGraphs]:
    owners = Owners.for_trace(trace, len(steps))
    other_threads = OtherThreads(trace, steps, owners)
    graphs = CompiledGraphs(trace, owners)
    _Assigner(trace, steps, owners, other_threads, graphs).assign(spans)
    return owners, other_threads, graphs


def _trim_closures(trace: Trace) -> None:
    """An optimizer's range holds the closure, which is not optimizer time: start it after backward."""
    optimizer, backward, node = Kind.OPTIMIZER, Kind.BACKWARD, Kind.NODE
    relevant = sorted(
        (span for kind in (optimizer, backward, node) for span in trace.by_kind[kind]), key=start_of
    )
    trimmed: list[tuple[Span, int]] = []
    for span in relevant:
        if span.kind is optimizer:
            first, last = (bisect_left(relevant, time, key=start_of) for time in (span.start, span.end))
            inside = relevant[first:last]
            # Where each pass is marked, later closures (L-BFGS) override the optimizer by nesting.
            ends = [other.end for other in inside if other.kind is backward][:1]
            ends = ends or [other.end for other in inside if other.kind is node]
            if ends:
                trimmed.append((span, min(max(ends), span.end)))
    for span, start in trimmed:
        span.start = start


class _Assigner:
    """One pass in time order. Whatever a backward node refers to has been seen by then."""

    def __init__(
        self, trace: Trace, steps: Steps, owners: Owners, other_threads: OtherThreads, graphs: CompiledGraphs
    ) -> None:
        self._other_threads = other_threads
        self._steps = steps
        self._graphs = graphs
        self._owners = owners
        self._is_training = trace.run.stage == "train"
        self._ours = trace.metadata is not None
        self._forwards = ForwardIndex(trace, steps.main_thread)
        self._shells = set(filter(is_compiled_shell, trace.names))
        self._outside = owners.get(None, "other")
        self._previous_nodes: dict[Span | None, Span] = {}
        self._recomputed = recomputed_modules(trace)
        self._by_parameters = modules_by_parameters(trace, steps.main_thread)
        # With `training_step` marked, an operator outside it is the trainer's. Otherwise it may be a loss.
        self._after_backward = None if trace.by_kind[Kind.BACKWARD] else AfterBackward(trace, steps)
        self._steps_with_backward = {steps.index(node.start) for node in trace.by_kind[Kind.NODE]}

    def assign(self, spans: list[Span]) -> None:
        operator_kind, runtime_kind, outside = Kind.OPERATOR, Kind.RUNTIME, self._outside
        recomputed, node_kind, compile_kind = self._recomputed, Kind.NODE, Kind.COMPILE
        shells, by_parameters = self._shells, self._by_parameters
        step, next_starts = 0, [*(start for start, _ in self._steps.bounds[1:]), inf]
        for span in spans:
            while span.start >= next_starts[step]:
                step += 1
            span.step = step
            parent, kind = span.parent, span.kind
            if parent is None or parent.owner is None:
                owner, operator = outside, None
            else:
                owner, operator = parent.owner, parent.operator
                # The operators inside a compilation run on fake tensors, so they are no calls of the model's.
                if operator is None and (parent.kind >= node_kind or parent.kind is compile_kind):
                    operator = parent
            if kind is operator_kind:
                if span.args.sequence is not None:
                    self._forwards.add(span)
                    if operator in recomputed and not span.args.forward_thread:
                        # Grad mode is on, so this is the checkpointed function's own code running again.
                        caller = self._owners.caller_of(recomputed[operator])
                        owner, operator = self._owners.get(caller, "recompute"), None
                if owner is outside:
                    owner = self._owner_of_loose(span)
                if by_parameters and span in by_parameters and owner.phase == "forward" and not owner.module:
                    call = self._owners.enter(owner.call, by_parameters[span])
                    owner = self._owners.get(call, "forward")
            elif kind is runtime_kind:
                if parent is None:
                    owner = self._other_threads.owner_of_launch(span) or owner
                if operator is None and is_graph_launch(span.name) and not enclosing(span, Kind.GRAPH):
                    owner = self._owner_of_graph(owner, step)
                elif owner is outside and "Launch" in span.name:
                    owner = self._owner_of_loose(span)
            else:
                inherited, owner = owner, self._owner_of_range(span, owner)
                if owner is not inherited or kind is node_kind or kind is Kind.MODULE:
                    operator = None
            if shells and operator is not None and operator.name in shells and span.name not in shells:
                operator = None
            span.owner = owner
            span.operator = operator

    def _owner_of_loose(self, span: Span) -> Owner:
        """Of work outside all modules and phases."""
        if self._after_backward is None or self._after_backward.holds(span.start):
            return self._outside
        return self._owners.get(None, "forward")

    def _owner_of_graph(self, inherited: Owner, step: int) -> Owner:
        """Where the step shows no backward pass, a graph that `training_step` replays may hold all of it."""
        is_whole_step = inherited.module == ROOT and step not in self._steps_with_backward
        return self._outside if is_whole_step and self._is_training else inherited

    def _owner_of_range(self, span: Span, inherited: Owner) -> Owner:
        if phase := _PHASE_OF_RANGE.get(span.kind):
            return self._owners.get(None, phase)
        if span.kind is Kind.NODE:
            return self._owner_of_node(span)
        if span.kind is Kind.MODULE:
            if inherited.phase == "backward":
                return self._owners.get(self._owners.reenter(span.name), "recompute")
            phase = "recompute" if inherited.phase == "recompute" else "forward"
            return self._owners.get(self._owners.enter(inherited.call, span.name), phase)
        if span.kind is Kind.GRAPH or span.kind is Kind.SITE:
            return self._graphs.owner_of(span, inherited)
        if span.kind is Kind.CALLBACK:
            return self._owners.get(None, "other", callback_of(span.name))
        return inherited

    def _owner_of_node(self, node: Span) -> Owner:
        outer = enclosing(node, Kind.NODE)
        if not node.name.endswith("AccumulateGrad"):
            self._previous_nodes[outer] = node
            node.forward = self._forwards.find(node)
            source = node.forward
        else:
            # It has no number, but the engine runs it right after the node that completed its gradient.
            source = self._previous_nodes.get(outer) if self._ours else None
        if source is None:
            elsewhere = self._other_threads.owner_of_node(node.step, self._forwards.number_of(node))
            return elsewhere or self._owners.get(None, "backward")
        owner: Owner = source.owner
        keeps_its_backward = owner.phase == "communication" or owner.callback is not None
        return owner if keeps_its_backward else self._owners.get(owner.call, "backward")


def recomputed_modules(trace: Trace) -> dict[Span | None, str]:
    """For each backward node that runs modules again (checkpointing), the first of them."""
    recomputed: dict[Span | None, str] = {}
    for span in trace.by_kind[Kind.MODULE]:
        around = enclosing(span, Kind.MODULE, Kind.NODE)
        if around is not None and around.kind is Kind.NODE:
            recomputed.setdefault(around, span.name)
    return recomputed


def _place_on_timeline(
    trace: Trace, steps: Steps, owners: Owners, spans: list[Span]
) -> tuple[list[Span], list[Span]]:
    """Pick the spans that make up a step's CPU time, so that waiting for another thread counts once."""
    main_thread = steps.main_thread
    main = trace.threads[main_thread]
    begin, end = steps.bounds[0][0], steps.bounds[-1][1]
    timed: list[Span] = []
    collectives: list[Span] = []
    counted_until = [begin - 1] * len(trace.threads)
    timed_kinds = (Kind.NODE, Kind.MODULE)
    for span in spans[bisect_left(spans, begin, key=start_of) : bisect_right(spans, end, key=start_of)]:
        if span.thread == main_thread or span.start < counted_until[span.thread]:
            timed.append(span)
        elif span.kind in timed_kinds:
            counted_until[span.thread] = span.end
            timed.append(span)
            waiting, _ = innermost(main, span.start)
            if waiting is not None:
                waiting.self_ns = max(waiting.self_ns - (span.end - span.start), 0)
        elif span.name.startswith("gloo:"):
            collectives.append(span)
    # gloo's thread may note its end late, when the host is in the next step and waits for nothing.
    in_flight = ((span.start, min(span.end, steps.bounds[span.step][1])) for span in collectives)
    for collective in union(each for each in in_flight if each[0] < each[1]):
        waiting, start, finish = wait_for_collective(main, *collective)
        if start == finish:
            continue
        waited = finish - start if waiting is None else min(finish - start, waiting.self_ns)
        if waiting is not None:
            waiting.self_ns -= waited
        wait = Span(finish - waited, finish, Kind.RANGE, "", thread=main_thread, self_ns=waited)
        wait.owner, wait.step = owners.get(None, "communication"), steps.index(wait.start)
        timed.append(wait)
    return timed, collectives


def _own_gpu_events(
    trace: Trace, owners: Owners, launches: Launches, events: list[Span]
) -> tuple[list[Span], list[Span]]:
    communication, other = owners.get(None, "communication"), owners.get(None, "other")
    collective_names = set(filter(is_collective_kernel, {event.name for event in events}))
    launched: list[Span] = []
    unlaunched: list[Span] = []
    # We do not wait for earlier steps' work, and know that it belongs to none of ours. Ids only grow.
    has_earlier_work = trace.metadata is not None and trace.metadata.gpu_lag_ms is not None
    first_id = min(filter(None, launches.by_correlation), default=0) if has_earlier_work else -inf
    for event in events:
        launch = event.parent
        if launch is None:
            if (event.correlation or inf) >= first_id:
                unlaunched.append(event)
        elif launch.owner is not None:  # else it was launched outside the whole steps
            event.step = launch.step
            event.self_ns = event.end - event.start
            if event.name in collective_names:
                event.owner = communication
            elif launch.owner.phase == "preparation" and event.name.startswith("Memcpy HtoD"):
                event.owner = owners.get(None, "data")  # whoever's code moves the batch
            else:  # packing buckets is neither a module's work nor time on the wire
                event.owner = other if launch.owner is communication else launch.owner
            launched.append(event)
    return launched, unlaunched
