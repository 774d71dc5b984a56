"""The GPU's timeline: how long each step really took, and when the GPU idled."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.gpu_steps import STALL_NS
from lt_modprof.analysis.attribution.steps import Steps
from lt_modprof.analysis.intervals import Interval, within
from lt_modprof.trace.reader import Span

_LONG_GAP_NS = 1_000_000  # a host that launches nothing for so long does other work
_LONG_GAP_SHARE = 0.25  # of a step that is too short for such a gap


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

    @cached_property
    def idle(self) -> list[Interval]:
        return list(chain.from_iterable(self.idle_by_step))


def gpu_timeline(attribution: Attribution) -> GpuTimeline:
    steps = replace(attribution.steps, bounds=attribution.steps.gpu_bounds)
    gaps = _gaps(attribution.gpu_events, steps.bounds[0][0], steps.bounds[-1][1])
    launch_ends = {event.start: event.parent.end for event in attribution.launched if event.parent}
    timeline = GpuTimeline(steps, [], [], [])
    for bounds in steps.bounds:
        idle, queued = within(gaps, bounds), []
        for start, end in idle:
            # A step's last gap may go on in the next step.
            resumes = end if end < bounds[1] else gaps[bisect_left(gaps, end, key=itemgetter(1))][1]
            time = launch_ends.get(resumes, end)
            if time < start:
                time = start
            elif time > end:
                time = end
            queued.append(time)
            if end - time > STALL_NS:
                timeline.stalled.append((time, end))
        timeline.idle_by_step.append(idle)
        timeline.queued_by_step.append(queued)
    return timeline


def _gaps(events: list[Span], begin: int, end: int) -> list[Interval]:
    """Between events in order of start, from `begin` to `end` at least."""
    gaps, busy_until = [], begin
    for event in events:
        if event.start > busy_until:
            gaps.append((busy_until, event.start))
        if event.end > busy_until:
            busy_until = event.end
    if end > busy_until:
        gaps.append((busy_until, end))
    return gaps
