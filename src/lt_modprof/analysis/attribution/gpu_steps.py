"""When each step ran on the GPU, and which steps the trace holds whole."""

from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from math import fsum

from lt_modprof.analysis.attribution.launches import Launches
from lt_modprof.analysis.attribution.lost_records import LostRecords
from lt_modprof.analysis.attribution.steps import NS_PER_MS, Steps
from lt_modprof.analysis.intervals import Interval, start_of
from lt_modprof.profiles.schema import is_sure
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span, Trace

STALL_NS = 1_000_000  # no kernel takes so long from its launch to its start, unless the GPU is busy
_LATENCY_NS = 50_000  # what it may take


def whole_gpu_steps(trace: Trace, steps: Steps, launches: Launches, lost: LostRecords) -> Steps:
    """Leave out the steps that lost too much, unless the rest would not stand for a mean step."""
    if not trace.by_kind[Kind.GPU] or not launches.runtime:
        return steps
    steps = replace(steps, gpu_bounds=_gpu_bounds(trace, steps))
    doubt_ns = _doubt_by_step(steps, lost)
    work_ns = _work_by_step(trace, steps) if any(doubt_ns) else doubt_ns
    cut_off = _cut_off(trace, steps, launches)
    damaged = cut_off | {step for step in range(len(steps)) if not is_sure(work_ns[step], doubt_ns[step])}
    if not damaged:
        return steps
    kept = [index for index in range(len(steps)) if index not in damaged]
    # Under gradient accumulation, steps with and without the optimizer each keep their share of the mean.
    optimizing = {
        steps.index(span.start) for span in trace.by_kind[Kind.OPTIMIZER] if "zero_grad" not in span.name
    }
    kinds = [index in optimizing for index in range(len(steps))]
    if {kinds[index] for index in kept} != set(kinds):
        if not cut_off and is_sure(steps.mean(work_ns), steps.mean(doubt_ns)):
            return steps
        return replace(steps, partial=len(damaged), is_cut_off=bool(cut_off))
    alike = Counter(kinds[index] for index in kept)
    share = {kind: fsum(w for w, k in zip(steps.weights, kinds, strict=True) if k == kind) for kind in alike}
    return replace(
        steps,
        bounds=[steps.bounds[index] for index in kept],
        gpu_bounds=[each for index, each in enumerate(steps.gpu_bounds) if index not in damaged],
        weights=[share[kinds[index]] / alike[kinds[index]] for index in kept],
        exact=True,
        skipped=frozenset(damaged),
    )


def _doubt_by_step(steps: Steps, lost: LostRecords) -> list[int]:
    by_step = [0] * len(steps)
    for event in lost.estimates:
        by_step[event.step] += event.doubt_ns or 0
    for launch, ns in lost.unknown_ns.items():
        by_step[launch.step] += ns
    return by_step


def _work_by_step(trace: Trace, steps: Steps) -> list[int]:
    by_step = [0] * len(steps)
    for event in trace.by_kind[Kind.GPU]:
        launch = event.parent
        if launch is not None and launch.owner is not None:
            by_step[launch.step] += event.end - event.start
    return by_step


def _cut_off(trace: Trace, steps: Steps, launches: Launches) -> set[int]:
    """A full buffer loses launches and kernels together, so all that shows is that the records stop."""
    last = launches.runtime[-1]
    # Our windows end with a wait for the GPU. In other traces, only a step without any call tells.
    closes_with_call = trace.run.torch_version is not None
    if not closes_with_call and (len(steps) == 1 or last.end >= steps.bounds[-1][0]):
        return set()
    return {index for index, (_, end) in enumerate(steps.bounds) if end > last.end}


def _gpu_bounds(trace: Trace, steps: Steps) -> list[Interval]:
    """A step begins when host and GPU have both left the one before, and ends when both have left it."""
    work: list[list[Span]] = [[] for _ in steps.bounds]
    backlog = [steps.bounds[0][0]] * (len(steps) + 1)  # when the GPU ended what came between two steps
    for event in trace.by_kind[Kind.GPU]:
        launch = event.parent
        if launch is not None and launch.owner is not None:
            work[launch.step].append(event)
        elif launch is not None and not trace.metadata:
            later = bisect_right(steps.bounds, (launch.start,))
            backlog[later] = max(backlog[later], event.end)
    if trace.metadata:
        done = _after_measured_lag(trace, steps.bounds[0][0], work[0])
    else:
        done = _after_visible_lag(trace, steps.bounds[0][0], work)
    bounds = []
    for (start, end), events, earlier in zip(steps.bounds, work, backlog, strict=False):
        done = max(done, earlier)
        bounds.append((max(start, done), max(end, done, *[event.end for event in events])))
        done = bounds[-1][1]
    return bounds


def _after_measured_lag(trace: Trace, host_start: int, work: list[Span]) -> int:
    """When the GPU ended the work from before one of our windows."""
    lag_ms = trace.metadata and trace.metadata.gpu_lag_ms
    done = host_start + round((lag_ms or 0.0) * NS_PER_MS)
    # The lag comes from another clock, and must not cut into the main stream's work.
    return min(done, _first_on_main_stream(work).start) if work else done


def _after_visible_lag(trace: Trace, host_start: int, work: list[list[Span]]) -> int:
    """The same in another tool's trace, where it shows in what the first step's kernels queued behind."""

    def queued(event: Span) -> int:
        assert event.parent is not None
        return event.parent.end

    if not work[0]:
        return host_start
    done, first_id = host_start, min(event.correlation or 0 for event in work[0])  # ids only grow
    earlier = [event.end for event in trace.by_kind[Kind.GPU] if 0 < (event.correlation or 0) < first_id]
    last = max(earlier, default=host_start)
    if earlier and any(queued(event) + _LATENCY_NS < last <= event.start for event in work[0]):
        done = last
    # That work need not be in the trace. But what holds up the second step too is a part of each step.
    first = _first_on_main_stream(work[0])
    if len(work) > 1 and work[1] and first.start - queued(first) > STALL_NS:
        second = _first_on_main_stream(work[1])
        usual_ns = second.start - max(queued(second), *(event.end for event in work[0]))
        done = max(done, first.start - max(usual_ns, 0))
    return done


def _first_on_main_stream(work: list[Span]) -> Span:
    ((stream, _),) = Counter(event.thread for event in work).most_common(1)
    return min((event for event in work if event.thread == stream), key=start_of)
