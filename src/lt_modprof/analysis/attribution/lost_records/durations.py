"""How long a lost event took: what its twins in other steps allow, and what the gap on its stream does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from msgspec import Struct

from lt_modprof.analysis.attribution.lost_records.streams import MAX_LATENCY_NS, Gap, Streams
from lt_modprof.trace.names import is_collective_kernel
from lt_modprof.trace.reader import Span

Limits = tuple[float, float]  # of a duration, in ns


class Loss(Struct, eq=False):
    """One GPU event that ran, and is not in the trace."""

    launch: Span
    stream: int
    twins: Sequence[Span] = ()  # the same event in other steps
    limits: Sequence[Limits] = ()  # what each twin says, of those that say anything
    before: float = inf  # in a graph's replay, the start of the recorded event that followed it


class Estimate(NamedTuple):
    loss: Loss
    start: int
    ns: int
    doubt_ns: int  # how far it could be off


def estimate(losses: Iterable[Loss], streams: Streams) -> Iterator[Estimate]:
    by_gap: dict[Gap, list[Loss]] = defaultdict(list)
    for loss in sorted(losses, key=lambda loss: loss.launch.start):
        by_gap[streams.gap_at(loss.stream, loss.launch, loss.before)].append(loss)
    for gap, together in by_gap.items():
        yield from _share_gap(gap, together, streams)


def _share_gap(gap: Gap, losses: list[Loss], streams: Streams) -> Iterator[Estimate]:
    earliest, latest = streams.room(gap, losses[0].launch)
    room = latest - earliest
    least_busy = _least_busy_ns(gap, losses, streams)
    by_twins = [_common(loss.limits) if loss.limits else (0.0, room) for loss in losses]
    least_of_all, most_of_all = map(sum, zip(*by_twins, strict=True))
    limits, lengths = [], []
    for loss, (least, most) in zip(losses, by_twins, strict=True):
        # What the others leave of the gap.
        at_most = max(room - (least_of_all - least), 0)
        at_least = min(max(least_busy - (most_of_all - most), 0), at_most)
        is_measured = bool(least_busy) and len(losses) == 1
        low, high = _reconcile((least, most), (at_least, at_most), is_measured)
        lengths.append((low + high) / 2 if loss.limits or at_least else 0.0)
        # A collective lasts until the last rank arrives, of which other steps say little.
        is_collective = bool(loss.twins) and is_collective_kernel(loss.twins[0].name)
        limits.append((min(low, at_least), max(high, at_most)) if is_collective else (low, high))
    scale = min(room / (sum(lengths) or 1.0), 1.0)
    durations = [int(ns * scale) for ns in lengths]
    start, left = earliest, sum(durations)
    for loss, (low, high), ns in zip(losses, limits, durations, strict=True):
        start = min(max(start, loss.launch.end), latest - left)
        yield Estimate(loss, start, ns, round(max(ns - low, high - ns)))
        start, left = start + ns, left - ns


def _reconcile(by_twins: Limits, by_gap: Limits, is_measured: bool) -> Limits:
    """A gap that one event must have filled overrules its twins, but for a pause longer than usual."""
    if is_measured and by_twins[1] < by_gap[0]:
        return max(by_twins[1], by_gap[0] - MAX_LATENCY_NS), by_gap[1]
    if is_measured and by_twins[0] > by_gap[1]:
        return by_gap
    return _common([by_twins, by_gap])


def _least_busy_ns(gap: Gap, losses: list[Loss], streams: Streams) -> int:
    """For how much of the gap the lost events must have run. With the host ahead, that is nearly all."""
    earliest, latest = streams.room(gap, losses[0].launch)
    if not streams.was_busy_to_the_end(gap, earliest):
        return 0
    # Where no other step bears that out, the stream waits for something else here, or the clocks differ.
    if any(loss.twins and not any(map(streams.fills_its_room, loss.twins)) for loss in losses):
        return 0
    all_queued = max(earliest, losses[-1].launch.end + MAX_LATENCY_NS)
    return max(latest - all_queued - (len(losses) + 1) * streams.pause_ns(gap.stream), 0)


def _common(limits: Sequence[Limits]) -> Limits:
    """What all of them allow. If there is no such duration, those that lie between them."""
    least, most = max(low for low, _ in limits), min(high for _, high in limits)
    return min(least, most), max(least, most)
