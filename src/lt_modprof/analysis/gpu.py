"""The GPU's timeline: how long a step really took, what communication was hidden, and why it idled."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.intervals import Interval, innermost, split, subtract, union
from lt_modprof.analysis.owners import Owner
from lt_modprof.analysis.steps import Steps
from lt_modprof.trace.names import Kind

_STALL_NS = 1_000_000


@dataclass
class GpuTimeline:
    steps: Steps  # with the bounds that they have on the GPU
    wall_ns: list[float]
    exposed_communication: list[Interval]
    idle_by_step: list[list[Interval]]
    stalled: list[Interval]  # the idle time in which queued work did not start

    @property
    def idle(self) -> list[Interval]:
        return [gap for gaps in self.idle_by_step for gap in gaps]


def gpu_timeline(attribution: Attribution) -> GpuTimeline:
    """Also charges each idle gap to whoever had the host at the time."""
    steps, launched = attribution.steps, attribution.launched
    communication = union((e.start, e.end) for e in launched if e.owner.phase == "communication")
    compute = union((e.start, e.end) for e in launched if e.owner.phase != "communication")
    stretch = 1.0
    if steps.gpu_bounds:
        steps = replace(steps, bounds=steps.gpu_bounds)
    else:  # the host's steps are too short if it ran ever further ahead
        stretch = max(_length(union([*communication, *compute])) / max(_length(steps.bounds), 1), 1.0)
    wall = [(end - start) * stretch for start, end in steps.bounds]
    busy = union((event.start, event.end) for event in attribution.trace.by_kind[Kind.GPU])
    idle = [subtract([bounds], busy) for bounds in steps.bounds]
    stalled = _charge_idle(attribution, idle, [start for start, _ in busy])
    return GpuTimeline(steps, wall, subtract(communication, compute), idle, stalled)


def _length(intervals: list[Interval]) -> int:
    return sum(end - start for start, end in intervals)


def _charge_idle(attribution: Attribution, idle: list[list[Interval]], resumes: list[int]) -> list[Interval]:
    """Returns the long gaps during which the next kernel was queued already."""
    times, owners = _host_timeline(attribution)
    outside = attribution.owners.get(None, "other")
    launch_ends = {event.start: event.parent.end for event in attribution.launched if event.parent}
    stalled = []
    for step, gaps in enumerate(idle):
        for start, end in gaps:
            # Once the next kernel is queued, the rest of the gap is not the host's doing.
            following = bisect_left(resumes, end)
            queued = launch_ends.get(resumes[following], end) if following < len(resumes) else end
            queued = start if queued < start else end if queued > end else queued
            outside.idle_ns[step] += end - queued
            if end - queued > _STALL_NS:
                stalled.append((queued, end))
            for index, ns in split((start, queued), times) if queued > start else ():
                (owners[index] if index >= 0 else outside).idle_ns[step] += ns
    return stalled


def _host_timeline(attribution: Attribution) -> tuple[list[int], list[Owner]]:
    """The times at which the host passed from one owner to another."""
    main_thread = attribution.steps.main_thread
    main = attribution.trace.threads[main_thread]
    outside = attribution.owners.get(None, "other")
    changes: list[tuple[int, int, Owner]] = []
    for span in attribution.timed:
        around = span.parent
        if around is not None and around.owner is span.owner:
            continue
        if around is None and span.thread != main_thread:
            around, _ = innermost(main, span.end)
        after = around.owner if around is not None and around.owner is not None else outside
        # At one instant, inner spans end first, then outer ones, and then the next begin.
        order = len(changes) + 1
        if span.end > span.start:
            changes += [(span.start, order, span.owner), (span.end, -order, after)]
    changes.sort(key=lambda change: change[:2])
    return [change[0] for change in changes], [change[2] for change in changes]
