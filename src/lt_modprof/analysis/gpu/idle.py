"""Gives each of the GPU's idle gaps an owner, whoever had the host at the time, and a cause."""

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from msgspec import Struct

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.gpu_steps import STALL_NS
from lt_modprof.analysis.attribution.owners import Owner
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.gpu.host_timeline import HostTimeline
from lt_modprof.analysis.gpu.timeline import GpuTimeline
from lt_modprof.analysis.intervals import Interval, subtract, union
from lt_modprof.profiles.schema import IdleCause, IdleRow, Phase

_NEVER = 2**128
_BEFORE_COMMUNICATION: tuple[IdleCause, ...] = ("start_up", "allocator")


class IdlePiece(NamedTuple):
    """Part of a long gap."""

    start: int
    end: int
    step: int
    owner: Owner
    cause: IdleCause


class Idle(Struct):
    rows: tuple[IdleRow, ...]  # they add up to the step's idle time
    long_gaps: list[IdlePiece]


def charge_idle(
    attribution: Attribution,
    timeline: GpuTimeline,
    host: HostTimeline,
    known: dict[IdleCause, list[Interval]],
) -> Idle:
    """`known` holds the times that have a cause already. Where they overlap, the earlier key wins."""
    outside, times, owners = host.owners[-1], [*host.times, _NEVER], host.owners
    mark_times, marks = _marks(known)
    charged: dict[tuple[Owner, IdleCause], float] = defaultdict(float)
    long_gaps, long_gap_ns = [], timeline.long_gap_ns
    for step, weight in enumerate(attribution.steps.weights):
        tally: dict[tuple[Owner, IdleCause], int] = defaultdict(int)
        between_kernels = 0
        index, mark = (bisect_right(each, timeline.steps.bounds[step][0]) for each in (times, mark_times))
        for (start, end), queued in zip(
            timeline.idle_by_step[step], timeline.queued_by_step[step], strict=True
        ):
            if end - queued > STALL_NS:
                tally[outside, "unrecorded"] += end - queued
            else:
                between_kernels += end - queued
            is_long = queued - start > long_gap_ns
            while start < queued:
                while times[index] <= start:
                    index += 1
                while mark_times[mark] <= start:
                    mark += 1
                until = times[index] if times[index] < queued else queued
                if mark_times[mark] < until:
                    until = mark_times[mark]
                owner, cause = owners[index - 1], marks[mark - 1]
                if owner.phase == "communication" and cause not in _BEFORE_COMMUNICATION:
                    cause = "communication"
                elif cause is None:
                    cause = "host" if is_long else "launches"
                tally[owner, cause] += until - start
                if is_long:
                    long_gaps.append(IdlePiece(start, until, step, owner, cause))
                start = until
        tally[outside, "launches"] += between_kernels
        for (owner, cause), ns in tally.items():
            owner.idle_ns[step] += ns
            charged[owner, cause] += ns * weight
    return Idle(_rows(charged), long_gaps)


def _marks(known: dict[IdleCause, list[Interval]]) -> tuple[list[int], list[IdleCause | None]]:
    """Sorted times, and the cause that holds from each on. The last entry serves as index -1."""
    taken: list[Interval] = []
    pieces: list[tuple[Interval, IdleCause]] = []
    for cause, intervals in known.items():
        own = subtract(union(intervals), taken)
        pieces += [(interval, cause) for interval in own]
        taken = union(taken + own)
    pieces.sort()
    causes = [each for _, cause in pieces for each in (cause, None)]
    return [*(time for interval, _ in pieces for time in interval), _NEVER], [*causes, None]


def _rows(charged: dict[tuple[Owner, IdleCause], float]) -> tuple[IdleRow, ...]:
    summed: dict[tuple[str | None, Phase, IdleCause], float] = defaultdict(float)
    for (owner, cause), ns in charged.items():
        summed[owner.module, owner.phase, cause] += ns
    rows = [IdleRow(module=m, phase=p, cause=c, ms=to_ms(ns)) for (m, p, c), ns in summed.items() if ns]
    return tuple(sorted(rows, key=lambda row: -row.ms))
