"""The runs at which a series changed, each with all the rows that changed there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp
from typing import NamedTuple

import numpy as np

from lt_modprof.profiles.labels import is_numbered
from lt_modprof.regression.changes import MIN_CHANGE, Change, Key
from lt_modprof.regression.history.paced_rows import PacedRows
from lt_modprof.regression.history.run_sample import RunSample
from lt_modprof.regression.history.transitions import LogTimes, Shift, Transition

# A bound, for a whole series. Rows go together and small changes do not count, so the rate is lower.
_FALSE_CHANGE_RATE = 0.02
_SEEN_AS_MEASURED = 1 / 3  # of a change. Else it may be that the other modules changed the other way
_JOINS = 3.0  # deviations, for another phase or the step, at a place that is known
_MOST_BEYOND = 2  # times the largest change there
# By how many squared deviations another place may fit worse:
_SAME_PLACE = 9.0  # to be taken, if a clearer row has changed there
_SAME_PLACE_OF_KIN = 25.0  # and if one of the two rows holds the other
_COULD_BE = 4.0  # to be mentioned
_MOST_OTHER_PLACES = 10  # on each side


class RowChange(NamedTuple):
    change: Change
    shift: Shift


@dataclass(eq=False)
class TurningPoint:
    transition: Transition
    could_be: list[int]  # other runs that may have been the first to show it
    rows: dict[Key, RowChange] = field(default_factory=dict)


class TurningPoints:
    def __init__(self, runs: Sequence[RunSample]) -> None:
        self.rows = rows = PacedRows(runs)
        self.points: list[TurningPoint] = []
        rates = _false_change_rates(rows, runs[-1])
        found = [
            (key, shift)
            for key, steps in rows.steps.items()
            for shift in rows.without_spells(key).significant_shifts(steps, rates[key])
            if self._change(key, rows.without_spells(key), shift)
        ]
        for key, shift in sorted(found, key=lambda each: -each[1].deviations):
            self._add(key, rows.without_spells(key), shift)
        for point in self.points[::-1]:  # the least clear first
            if all(self._is_sum_of_others(key, row.shift, point) for key, row in point.rows.items()):
                self.points.remove(point)
        self.points.sort(key=lambda point: point.transition)
        for place in range(len(self.points)):
            self._complete(place, len(runs))

    def _is_sum_of_others(self, key: Key, shift: Shift, point: TurningPoint) -> bool:
        """Changes in two of its children can look like one of a parent's own, at neither of their places."""
        inside = [
            other.transition
            for other in self.points
            if other is not point and any(_holds(key, each) for each in other.rows if each != key)
        ]
        squares = self.rows.without_spells(key).squares_after(inside, shift.span)
        return bool(inside) and squares <= shift.squares + _SAME_PLACE

    def _complete(self, place: int, run_count: int) -> None:
        """Adds other phases, so that none is named alone only because it is the clearer one, and the step."""
        point, earlier, later = self.points[place], self.points[:place], self.points[place + 1 :]
        start = max((each.transition.first_after for each in earlier), default=0)
        stop = later[0].transition.last_before + 1 if later else run_count
        if start > point.transition.last_before or stop <= point.transition.first_after:  # they overlap
            return
        modules = {None, *(key.module for key in point.rows)}
        largest_ms = max((row.change.increase_ms for row in point.rows.values()), key=abs)
        for key in sorted(self.rows.times, key=lambda key: key.quantity != "all"):
            if key.module not in modules or key in point.rows:
                continue
            times = self.rows.times[key]
            shift = times.shift(point.transition, range(start, stop))
            # Of a module whose whole time has changed, even a small phase has its part in that.
            is_part = key.module is not None and key._replace(quantity="all") in point.rows
            change = self._change(key, times, shift, any_size=is_part)
            # A busy host may move the step at the same time, but not by just what the modules did.
            if change and shift.deviations >= _JOINS and 0 < change.increase_ms / largest_ms <= _MOST_BEYOND:
                point.rows[key] = RowChange(change, shift)

    def _add(self, key: Key, times: LogTimes, shift: Shift) -> None:
        """A parent shows its child's change less clearly, and on its own might put it a run or two off."""
        for point in self.points:
            there = times.shift(point.transition, shift.span)
            is_kin = any(_holds(key, other) or _holds(other, key) for other in point.rows)
            leeway = _SAME_PLACE_OF_KIN if is_kin else _SAME_PLACE
            if there.size * shift.size > 0 and there.squares <= shift.squares + leeway:
                break
        else:
            point, there = TurningPoint(shift.transition, _other_places(times, shift)), shift
            self.points.append(point)
        if key in point.rows:  # two stairs of one creep
            spans = shift.span, point.rows[key].shift.span
            whole = range(min(span.start for span in spans), max(span.stop for span in spans))
            there = times.shift(point.transition, whole)
        if change := self._change(key, times, there):
            point.rows[key] = RowChange(change, there)

    def _change(self, key: Key, times: LogTimes, shift: Shift, any_size: bool = False) -> Change | None:
        """None if it is too small to matter."""
        if not shift.size:
            return None
        if shift.transition.is_creep:
            before_ms = self.rows.floor_ms * exp(shift.level)
            after_ms = before_ms * exp(shift.size)
        else:
            first = shift.transition.first_after
            sides = slice(shift.span.start, first), slice(first, shift.span.stop)
            ms = np.nan_to_num(self.rows.ms[key])
            before_ms, after_ms = (float(np.average(ms[side], weights=times.weights[side])) for side in sides)
        if abs(after_ms - before_ms) < max(
            0 if any_size else self.rows.least_ms(key), MIN_CHANGE * before_ms
        ):
            return None
        if (shift.size + shift.shared) / shift.size < _SEEN_AS_MEASURED:
            return None
        return Change(**key._asdict(), before_ms=round(before_ms, 6), after_ms=round(after_ms, 6))


def _false_change_rates(rows: PacedRows, newest: RunSample) -> dict[Key, float]:
    """Half is shared equally among all rows, and half among the folded modules, by their own times."""
    groups = {row.group for row in newest.windows[-1].outline.modules}
    own = [key for key in rows.times if key.module in groups and key == Key(key.module, "all")]
    times = {key: float(np.nansum(rows.ms[key])) for key in own}
    total = sum(times.values()) or 1.0
    return {
        key: _FALSE_CHANGE_RATE / 2 * (1 / len(rows.times) + times.get(key, 0) / total) for key in rows.times
    }


def _holds(outer: Key, inner: Key) -> bool:
    """Roughly: equal numbered siblings count as one."""
    if outer.module is None:
        return outer.quantity in ("wall", "cuda")
    if inner.module is None:
        return False
    start, name = _folded(outer.module), _folded(inner.module)
    return name[: len(start)] == start if outer.with_children else name == start


def _folded(name: str) -> list[str]:
    return ["N" if is_numbered(part) else part for part in name.split(".") if part]


def _other_places(times: LogTimes, shift: Shift) -> list[int]:
    if shift.transition.is_creep:
        return []
    first, span = shift.transition.first_after, shift.span
    near = range(
        max(first - _MOST_OTHER_PLACES, span.start + 1), min(first + _MOST_OTHER_PLACES + 1, span.stop)
    )
    squares = {run: times.shift(Transition(run - 1, run), span).squares for run in near if run != first}
    return [run for run in squares if squares[run] <= shift.squares + _COULD_BE]
