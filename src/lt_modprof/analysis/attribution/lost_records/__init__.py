"""Puts estimates in the place of the GPU records that a trace lost (docs/attribution.md).

twins.py and graph_replays.py find what is missing, and durations.py how long it may have taken.
"""

from collections import Counter, defaultdict

from msgspec import Struct, field

from lt_modprof.analysis.attribution.launches import Launches
from lt_modprof.analysis.attribution.lost_records.durations import Loss, estimate
from lt_modprof.analysis.attribution.lost_records.graph_replays import lost_in_replay, unexplained_ns
from lt_modprof.analysis.attribution.lost_records.streams import Streams
from lt_modprof.analysis.attribution.lost_records.twins import Twins
from lt_modprof.analysis.attribution.steps import Steps
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span, Trace

_UNKNOWN_NAME = "(lost record)"


class LostRecords(Struct):
    estimates: list[Span] = field(default_factory=list)  # GPU events, each with its `doubt_ns`
    # By launch: how long it may have kept the GPU busy with work of which nothing is known.
    unknown_ns: Counter[Span] = field(default_factory=Counter)


def find_lost_records(trace: Trace, steps: Steps, launches: Launches) -> LostRecords:
    """The launches of these steps must have their owners."""
    found = LostRecords()
    silent = [call for call in launches.silent if call.owner is not None]
    replays = [call for call in launches.graph_replays if call.owner is not None]
    if not trace.by_kind[Kind.GPU] or not (silent or replays):
        return found
    replays = [call for call in replays if call in launches.work]
    twins = Twins(trace, launches, silent)
    losses = [loss for call in silent for loss in twins.lost_with(call)]
    if not (losses or replays):
        return found
    streams = Streams(trace, steps, launches)
    losses += [loss for call in replays for loss in lost_in_replay(call, twins, streams)]
    by_launch: dict[Span, list[Span]] = defaultdict(list)
    for loss, start, ns, doubt_ns in estimate(losses, streams):
        if loss.launch.correlation is None or not (ns or loss.twins):
            found.unknown_ns[loss.launch] += ns + doubt_ns
            continue
        event = _event(loss, start, ns, doubt_ns)
        event.parent = launches.by_correlation[event.correlation]
        found.estimates.append(event)
        by_launch[loss.launch].append(event)
    for call in replays:
        if ns := unexplained_ns(call, by_launch[call], twins, streams):
            found.unknown_ns[call] += ns
    return found


def _event(loss: Loss, start: int, ns: int, doubt_ns: int) -> Span:
    name = loss.twins[0].name if loss.twins else _UNKNOWN_NAME
    event = Span(start, start + ns, Kind.GPU, name, thread=loss.stream, correlation=loss.launch.correlation)
    event.step, event.doubt_ns = loss.launch.step, doubt_ns
    return event
