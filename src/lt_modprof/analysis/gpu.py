"""The GPU's timeline: how long a step really took, what communication was hidden, and why it idled."""

from dataclasses import dataclass

from lt_modprof.analysis.attribution import Attribution
from lt_modprof.analysis.intervals import Interval, innermost, split, subtract, union
from lt_modprof.analysis.owners import Owner

_STALL_NS = 1_000_000


@dataclass
class GpuTimeline:
    stretch: float  # above 1 when the host ran ahead, so that its steps are shorter than the GPU's
    exposed_communication: list[Interval]
    idle: list[Interval]
    stalled: list[Interval]  # the part of `idle` in which queued work did not start


def gpu_timeline(attribution: Attribution) -> GpuTimeline:
    """Also charges each idle gap to whoever had the host at the time."""
    steps, launched = attribution.steps, attribution.launched
    begin, end = steps.bounds[0][0], steps.bounds[-1][1]
    host_length = max(end - begin, 1)
    # We start with an empty queue. In another's marked steps, the GPU may have been as late at the start.
    if attribution.trace.metadata or not attribution.trace.steps:
        end = max(end, *(event.end for event in launched))

    communication = union((e.start, e.end) for e in launched if e.owner.phase == "communication")
    compute = union((e.start, e.end) for e in launched if e.owner.phase != "communication")
    busy = union([*communication, *compute, *((e.start, e.end) for e in attribution.unlaunched)])
    idle = subtract([(begin, end)], busy)
    stalled = _charge_idle(attribution, idle)
    working = sum(finish - start for start, finish in union([*communication, *compute]))
    stretch = max(end - begin, working, host_length) / host_length
    return GpuTimeline(stretch, subtract(communication, compute), idle, stalled)


def _charge_idle(attribution: Attribution, gaps: list[Interval]) -> list[Interval]:
    """Returns the long gaps during which the next kernel was queued already."""
    times, owners = _host_timeline(attribution)
    outside = attribution.owners.get(None, "other")
    launch_ends = {event.start: event.parent.end for event in attribution.launched if event.parent}
    stalled = []
    for start, end in gaps:
        step = attribution.steps.index(start)
        # Once the next kernel is queued, the rest of the gap is not the host's doing.
        queued = launch_ends.get(end, end)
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
