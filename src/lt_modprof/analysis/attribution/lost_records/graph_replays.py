"""Kernels that are missing from a graph's replay. All have one launch, so only other replays can tell."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from msgspec import Struct, field

from lt_modprof.analysis.attribution.lost_records.durations import Loss
from lt_modprof.analysis.attribution.lost_records.streams import MAX_LATENCY_NS, Streams
from lt_modprof.analysis.attribution.lost_records.twins import Twins, scaled
from lt_modprof.analysis.intervals import Interval, enclosing, subtract, union
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

_FITS = 0.5  # of a kernel's time in another replay: a shorter gap did not hold it


class _Match(Struct):
    """Of two replays' events on one stream."""

    # The other's events that we lack, by the place of our event that follows them.
    lacking: dict[int, list[Span]] = field(default_factory=dict)
    ours_left: int = 0  # after the other's last
    ours_ns: int = 0  # of the events that both have
    theirs_ns: int = 0


def lost_in_replay(launch: Span, twins: Twins, streams: Streams) -> Iterator[Loss]:
    others = [_by_stream(twins.work[twin]) for twin in twins.of(launch)]
    for stream, ours in _by_stream(twins.work[launch]).items():
        names = _names(ours)
        differing = [other[stream] for other in others if _names(other[stream]) not in ([], names)]
        if not differing:
            continue
        earliest, latest = _room(launch, ours, streams)
        rooms = ours[0].start - earliest, latest - ours[-1].end
        matches = [match for theirs in differing if (match := _match(ours, theirs, *rooms))]
        for place in sorted({place for match in matches for place in match.lacking}):
            yield from _losses_at(place, launch, ours, matches)


def unexplained_ns(launch: Span, estimates: list[Span], twins: Twins, streams: Streams) -> int:
    """The idle time in and around a replay that may have held kernels which no other replay could name."""
    recorded = twins.work[launch]
    start = max(recorded[0].start, launch.end)  # while the call lasts, the GPU may wait for its next part
    end = max(event.end for event in recorded)
    if launch.name.startswith("hip"):  # ROCm's tracer loses whole runs of them, the first and last too
        rooms = [_room(launch, events, streams) for events in _by_stream(recorded).values()]
        start = min(recorded[0].start, max(earliest for earliest, _ in rooms))
        end = max(end, min(streams.next_wait_ends(launch), *(latest for _, latest in rooms)))
    elif any(len(twins.work[twin]) > len(recorded) + len(estimates) for twin in twins.of(launch)):
        start, end = _while_work_was_queued(launch, recorded, streams, (start, end))
    busy = union((event.start, event.end) for event in (*recorded, *estimates))
    pauses = (last - first for first, last in subtract([(start, end)], busy))
    return sum(ns for ns in pauses if ns > MAX_LATENCY_NS)


def _while_work_was_queued(launch: Span, recorded: list[Span], streams: Streams, known: Interval) -> Interval:
    """The time of a replay, with the gaps on both sides of it that the host's pace does not explain."""
    start, end = known
    before = streams.gap_at(recorded[0].thread, launch, -inf)
    earliest, _ = streams.room(before, launch)
    if streams.was_busy_to_the_end(before, earliest):
        start = max(earliest, launch.end)
    after = streams.gap_at(recorded[-1].thread, launch, inf)
    if streams.was_busy_to_the_end(after, end):
        _, end = streams.room(after, launch)
    return start, end


def _losses_at(place: int, launch: Span, ours: list[Span], matches: list[_Match]) -> Iterator[Loss]:
    count = max(len(match.lacking.get(place, ())) for match in matches)
    fullest = [match for match in matches if len(match.lacking.get(place, ())) == count]
    growths = [match.ours_ns / (match.theirs_ns or 1) for match in fullest]
    for events in zip(*(match.lacking[place] for match in fullest), strict=True):
        limits = [scaled(event, [growth]) for event, growth in zip(events, growths, strict=True)]
        # Unless one piece of compiled code launched both, ours may be another graph that is just shorter.
        if place in (0, len(ours)) and enclosing(launch, Kind.GRAPH) is None:
            limits = [(0.0, most) for _, most in limits]
        before = ours[place].start if place < len(ours) else inf
        yield Loss(launch, ours[0].thread, events, limits, before)


def _match(ours: list[Span], theirs: list[Span], room_before: int, room_after: int) -> _Match | None:
    """None if they are replays of different graphs. At either end, we can tell only of one lost event."""
    match = _walk(ours, theirs)
    last = match.lacking.pop(len(ours), []) if match else []
    if match and len(last) == 1 and _fits(last[0], room_after):
        match.lacking[len(ours)] = last
    elif (match is None or last) and _fits(theirs[0], room_before):
        shifted = _walk(ours, theirs[1:])
        if shifted and not shifted.ours_left:
            shifted.lacking.pop(len(ours), None)
            shifted.lacking[0] = theirs[:1]
            return shifted
    if match is None and (match := _walk(ours[1:], theirs)):  # they lack their first
        match.lacking = {place + 1: lost for place, lost in match.lacking.items() if place + 1 < len(ours)}
    return match


def _walk(ours: list[Span], theirs: list[Span]) -> _Match | None:
    """Pairs events from the first on. Names repeat from layer to layer, so the pauses must agree too."""
    if not ours or not theirs or ours[0].name != theirs[0].name:
        return None
    match, mine, other = _Match(), 0, 0
    while True:
        match.ours_ns += ours[mine].end - ours[mine].start
        match.theirs_ns += theirs[other].end - theirs[other].start
        if mine + 1 == len(ours) or other + 1 == len(theirs):
            break
        pair = _next_pair(ours, mine, theirs, other)
        if pair is None:
            return None
        if pair[1] > other + 1:
            match.lacking[mine + 1] = theirs[other + 1 : pair[1]]
        mine, other = pair
    match.ours_left = len(ours) - mine - 1
    if theirs[other + 1 :]:
        match.lacking[len(ours)] = theirs[other + 1 :]
    return match


def _next_pair(ours: list[Span], mine: int, theirs: list[Span], other: int) -> tuple[int, int] | None:
    """After one pair, the next two events of one name that start about equally long after it."""
    candidates = [(mine + 1, place) for place in _within_pause(theirs, other, ours, mine)]
    candidates += [(place, other + 1) for place in _within_pause(ours, mine, theirs, other)]

    def misfit_ns(pair: tuple[int, int]) -> int:
        return abs((ours[pair[0]].start - ours[mine].end) - (theirs[pair[1]].start - theirs[other].end))

    alike = [pair for pair in candidates if ours[pair[0]].name == theirs[pair[1]].name]
    return min(alike, key=misfit_ns, default=None)


def _within_pause(events: list[Span], last: int, others: list[Span], others_last: int) -> Iterator[int]:
    """The places after `last` that could be next, if the events between fell into the other side's pause."""
    pause_ns = others[others_last + 1].start - others[others_last].end
    yield last + 1
    for place in range(last + 2, len(events)):
        if (events[place - 1].end - events[last].end) * _FITS > pause_ns:
            return
        yield place


def _room(launch: Span, events: list[Span], streams: Streams) -> tuple[int, int]:
    """From the earliest that a replay can have begun on one stream to the latest that it can have ended."""
    stream = events[0].thread
    earliest, _ = streams.room(streams.gap_at(stream, launch, -inf), launch)
    _, latest = streams.room(streams.gap_at(stream, launch, inf), launch)
    return earliest, latest


def _fits(event: Span, room_ns: int) -> bool:
    return room_ns >= _FITS * (event.end - event.start)


def _names(events: list[Span]) -> list[str]:
    return [event.name for event in events]


def _by_stream(events: list[Span]) -> dict[int, list[Span]]:
    by_stream: dict[int, list[Span]] = defaultdict(list)
    for event in events:
        by_stream[event.thread].append(event)
    return by_stream
