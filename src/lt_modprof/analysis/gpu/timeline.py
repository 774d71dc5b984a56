"""The GPU's timeline: how long each step really took, and when the GPU idled."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.gpu_steps import STALL_NS
from lt_modprof.analysis.attribution.steps import Steps
from lt_modprof.analysis.intervals import Interval, subtract, union
from lt_modprof.trace.names import Kind

_LONG_GAP_NS = 1_000_000  # a host that launches nothing for so long does other work
_LONG_GAP_SHARE = 0.25  # of a step that is too short for such a gap
_times = attrgetter("start", "end")


@dataclass
class GpuTimeline:
    steps: Steps  # with the bounds that they have on the GPU
    idle_by_step: list[list[Interval]]
    # For each of those gaps, when the next kernel was queued. The rest of the gap is not the host's doing.
    queued_by_step: list[list[int]]
    stalled: list[Interval]  # the idle time in which queued work did not start

    @property
    def wall_ns(self) -> list[int]:
        return [end - start for start, end in self.steps.bounds]

    @cached_property
    def long_gap_ns(self) -> float:
        return min(_LONG_GAP_NS, _LONG_GAP_SHARE * self.steps.mean(self.wall_ns))

    @property
    def idle(self) -> list[Interval]:
        return [gap for gaps in self.idle_by_step for gap in gaps]


def gpu_timeline(attribution: Attribution) -> GpuTimeline:
    steps = replace(attribution.steps, bounds=attribution.steps.gpu_bounds)
    busy = union(map(_times, attribution.trace.by_kind[Kind.GPU]))
    idle = [subtract([bounds], busy) for bounds in steps.bounds]
    queued = _queued(attribution, idle, [start for start, _ in busy])
    stalled = [
        (time, end)
        for gaps, times in zip(idle, queued, strict=True)
        for (_, end), time in zip(gaps, times, strict=True)
        if end - time > STALL_NS
    ]
    return GpuTimeline(steps, idle, queued, stalled)


def _queued(attribution: Attribution, idle: list[list[Interval]], resumes: list[int]) -> list[list[int]]:
    launch_ends = {event.start: event.parent.end for event in attribution.launched if event.parent}

    def queued(start: int, end: int) -> int:
        time = launch_ends.get(end)
        if time is None:  # the gap goes on in the next step
            following = bisect_left(resumes, end)
            time = launch_ends.get(resumes[following], end) if following < len(resumes) else end
        return min(max(time, start), end)

    return [[queued(start, end) for start, end in gaps] for gaps in idle]
