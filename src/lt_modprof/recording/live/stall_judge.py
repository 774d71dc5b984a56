"""Decides from all ranks' beats whether the job hangs, and for whom the others wait."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from lt_modprof.recording.live.beat import Beat

_BEATS_BEFORE_SILENCE = 4
_LEAST_SILENCE_S = 8.0
_EXPORT_S = 60.0  # torch holds the GIL while it exports a window, so that the rank cannot beat


@dataclass(frozen=True)
class Standstill:
    blockers: list[Beat]  # they wait for no other rank
    waiting: list[Beat]

    @property
    def ranks(self) -> list[Beat]:
        return [*self.blockers, *self.waiting]


class StallJudge:
    def __init__(self, beat_s: float) -> None:
        self.beats: dict[int, Beat] = {}  # the newest of each rank
        self.standstill: Standstill | None = None
        self.suspicion: Standstill | None = None
        self._silence_s = max(_BEATS_BEFORE_SILENCE * beat_s, _LEAST_SILENCE_S)
        self._heard: dict[int, Beat] = {}
        self._unheard_s: dict[int, float] = {}
        self._suspected: dict[int, int] = {}  # the count of each rank's beat when it first was

    def hear(self, beats: Iterable[Beat], awake_s: float, near_a_window: bool = False) -> None:
        """So long has this process run since the last call."""
        for rank in self._unheard_s:
            self._unheard_s[rank] += awake_s
        for beat in beats:
            if beat.rank not in self._heard or beat.count != self._heard[beat.rank].count:
                self._heard[beat.rank], self._unheard_s[beat.rank] = beat, 0.0
        self.beats = {
            rank: self._as_of_now(beat, near_a_window) for rank, beat in sorted(self._heard.items())
        }
        found = self.suspicion = _standstill(list(self.beats.values()))
        if self.standstill is not None:
            self.standstill = None if self._has_moved(self.standstill) else found or self.standstill
        elif found is None:
            self._suspected = {}
        elif self._is_confirmed(found):
            self.standstill, self._suspected = found, {}

    def _as_of_now(self, beat: Beat, near_a_window: bool) -> Beat:
        unheard_s = self._unheard_s[beat.rank]
        if beat.state != "running" or unheard_s <= self._silence_s:
            return beat
        is_overdue = beat.is_overdue or unheard_s > max(beat.patience_s, _EXPORT_S * near_a_window)
        since_step_s = round(beat.since_step_s + unheard_s, 1)
        return replace(
            beat, state="silent", since_step_s=since_step_s, is_overdue=is_overdue, in_collective=False
        )

    def _is_confirmed(self, found: Standstill) -> bool:
        """A beat may be older than another rank's, and from before both went on. So each must come again."""
        suspects = found.blockers or found.waiting
        self._suspected = {each.rank: self._suspected.get(each.rank, each.count) for each in suspects}
        return all(each.state == "silent" or each.count != self._suspected[each.rank] for each in suspects)

    def _has_moved(self, standstill: Standstill) -> bool:
        """One of the ranks that it rests on has gone on, or ended."""
        for then in standstill.blockers or standstill.waiting:
            now = self.beats[then.rank]
            if (now.step, now.fetches) != (then.step, then.fetches) or now.state in ("finished", "failed"):
                return True
        return False


def _standstill(beats: Sequence[Beat]) -> Standstill | None:
    """None while a rank that the others may be waiting for is busy, as with a checkpoint."""
    # A silent rank holds nothing up while the others train on.
    if not any(each.is_overdue and each.state == "running" for each in beats):
        return None
    found = _sorted_out(beats)
    return found if all(each.is_overdue for each in found.blockers or found.waiting) else None


def _sorted_out(beats: Sequence[Beat]) -> Standstill:
    """On a GPU the host runs on past a collective, so only their counts show who waits."""
    longest_s = max(each.since_step_s for each in beats if each.is_overdue)
    alive = [each for each in beats if each.state in ("running", "silent")]
    halted = {each.rank for each in alive if each.is_overdue or each.since_step_s >= longest_s / 2}
    fewest: dict[str, int] = {}
    most_of_halted: dict[str, int] = {}
    for beat in beats:
        for group, count in beat.collectives.items():
            fewest[group] = min(count, fewest.get(group, count))
            if beat.rank in halted:
                most_of_halted[group] = max(count, most_of_halted.get(group, count))
    found = Standstill([], [])
    for beat in alive:
        counts = beat.collectives.items()
        is_ahead = beat.state != "silent" and any(count > fewest[group] for group, count in counts)
        is_awaited = any(count < most_of_halted.get(group, 0) for group, count in counts)
        if beat.rank in halted and (is_ahead or beat.in_collective):
            found.waiting.append(beat)
        elif beat.rank in halted or is_awaited:
            found.blockers.append(beat)
    return found
