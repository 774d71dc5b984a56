"""All that is known of a window on the GPU, event by event. The rules look for their causes in it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from math import fsum

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.owners import Owner
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.gpu.allocation_calls import allocation_calls
from lt_modprof.analysis.gpu.buffer_broadcasts import find_buffer_broadcasts
from lt_modprof.analysis.gpu.host_timeline import HostTimeline
from lt_modprof.analysis.gpu.idle import IdlePiece, charge_idle
from lt_modprof.analysis.gpu.kernel_kinds import events_by_kind
from lt_modprof.analysis.gpu.syncs import Wait
from lt_modprof.analysis.gpu.timeline import GpuTimeline
from lt_modprof.analysis.intervals import Interval, start_of, times_of, union
from lt_modprof.analysis.step.batch_stretches import BatchStretches
from lt_modprof.profiles.folding import group_names
from lt_modprof.trace.names import OWN_WORK_RANGE, Kind
from lt_modprof.trace.reader import Span

_VERY_LONG_SHARE = 0.4  # of a step


class GpuEvidence:
    """Making it also charges the idle time to its owners."""

    def __init__(
        self,
        attribution: Attribution,
        timeline: GpuTimeline,
        batch: BatchStretches,
        waits: list[Wait],
        one_offs: list[Interval],
    ) -> None:
        self.attribution, self.timeline, self.waits = attribution, timeline, waits
        self.batch = batch
        self.one_offs = union(one_offs)
        self.host = HostTimeline(attribution)
        self.by_kind = events_by_kind(attribution)
        self.buffer_broadcasts = find_buffer_broadcasts(attribution)
        self.allocations = allocation_calls(attribution)
        own_work = [span for span in attribution.of_kind(Kind.RANGE) if span.name == OWN_WORK_RANGE]
        self.idle = charge_idle(
            attribution,
            timeline,
            self.host,
            {
                "start_up": self.one_offs,
                "allocator": times_of(self.allocations),
                "communication": self.buffer_broadcasts,
                "data": batch.fetching,
                "preparation": batch.preparing,
                # Like the rest of what recording costs the host, it is no slow code of the user's.
                "launches": times_of(own_work),
                "sync": [gap for wait in waits for gap in wait.idle],
            },
        )

    @cached_property
    def groups(self) -> dict[str | None, str]:
        """Each module's folded name."""
        return dict(group_names(self.attribution.owners.modules.values()).items())

    @cached_property
    def slow_code(self) -> list[IdlePiece]:
        """The long gaps that come back at one point of the step, or are very long.

        Others may be the machine's doing: a busy one takes the core away at any point.
        """
        steps, launches, times = self.attribution.steps, self.attribution.launches.made, self.host.times
        points: dict[tuple[Owner, int], list[IdlePiece]] = defaultdict(list)
        for piece in self.idle.long_gaps:
            if piece.cause in ("host", "sync"):
                change = bisect_right(times, piece.start)
                since = max([steps.bounds[piece.step][0], *times[change - 1 : change]])
                before, until = (bisect_left(launches, time, key=start_of) for time in (since, piece.start))
                points[piece.owner, until - before].append(piece)
        very_long = steps.mean(self.timeline.wall_ns) * _VERY_LONG_SHARE
        found = []
        for pieces in points.values():
            comes_back = len({piece.step for piece in pieces}) >= min(len(steps), 2)
            found += [piece for piece in pieces if comes_back or piece.end - piece.start >= very_long]
        return found

    def ms(self, spans: Iterable[Span]) -> float:
        """Their time per step."""
        weights = self.attribution.steps.weights
        return to_ms(fsum([(span.end - span.start) * weights[span.step] for span in spans]))

    def count(self, spans: Iterable[Span]) -> float:
        weights = self.attribution.steps.weights
        return round(fsum([weights[span.step] for span in spans]), 6)


def called_operator(event: Span) -> Span | None:
    """The outermost operator that a GPU event comes from. In backward, that of forward."""
    operator = event.parent.operator if event.parent else None
    operator = operator.forward or operator if operator else None
    return operator.operator or operator if operator else None
