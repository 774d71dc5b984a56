"""The GPU's timeline: how long a step really took, what communication was hidden, and when it idled."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from operator import attrgetter

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.intervals import Interval, length, subtract, union
from lt_modprof.analysis.steps import Steps
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

LONG_GAP_NS = 1_000_000
_times = attrgetter("start", "end")


@dataclass
class GpuTimeline:
    steps: Steps  # with the bounds that they have on the GPU
    wall_ns: list[float]
    exposed_communication: list[Interval]
    idle_by_step: list[list[Interval]]
    # For each of those gaps, when the next kernel was queued. The rest of the gap is not the host's doing.
    queued_by_step: list[list[int]]
    stalled: list[Interval]  # the idle time in which queued work did not start

    @property
    def idle(self) -> list[Interval]:
        return [gap for gaps in self.idle_by_step for gap in gaps]


def gpu_timeline(attribution: Attribution) -> GpuTimeline:
    steps, launched = attribution.steps, attribution.launched
    recorded = attribution.trace.by_kind[Kind.GPU]
    busy = union(map(_times, recorded))
    stretch = 1.0
    if steps.gpu_bounds:
        steps = replace(steps, bounds=steps.gpu_bounds)
    else:  # the host's steps are too short if it ran ever further ahead
        is_all = len(launched) == len(recorded) and not attribution.unlaunched and not steps.exact
        stretch = max(
            length(busy if is_all else union(map(_times, launched))) / max(length(steps.bounds), 1), 1.0
        )
    wall = [(end - start) * stretch for start, end in steps.bounds]
    idle = [subtract([bounds], busy) for bounds in steps.bounds]
    queued = _queued(attribution, idle, [start for start, _ in busy])
    stalled = [
        (time, end)
        for gaps, times in zip(idle, queued, strict=True)
        for (_, end), time in zip(gaps, times, strict=True)
        if end - time > LONG_GAP_NS
    ]
    return GpuTimeline(steps, wall, _exposed(launched), idle, queued, stalled)


def _exposed(launched: list[Span]) -> list[Interval]:
    communication = union((e.start, e.end) for e in launched if e.owner.phase == "communication")
    if not communication:
        return []
    return subtract(
        communication, union([(e.start, e.end) for e in launched if e.owner.phase != "communication"])
    )


def _queued(attribution: Attribution, idle: list[list[Interval]], resumes: list[int]) -> list[list[int]]:
    launch_ends = {event.start: event.parent.end for event in attribution.launched if event.parent}

    def queued(start: int, end: int) -> int:
        time = launch_ends.get(end)
        if time is None:  # the gap goes on in the next step
            following = bisect_left(resumes, end)
            time = launch_ends.get(resumes[following], end) if following < len(resumes) else end
        return start if time < start else end if time > end else time

    return [[queued(start, end) for start, end in gaps] for gaps in idle]
