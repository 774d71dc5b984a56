"""Where one row's times leave a level: in a step from one run to the next, or in a creep over several.

Steps are proposed as in asv, by the partition into levels that costs least, with a price for each level.
A creep takes the place of steps where it costs less. What then fails Student's t-test is taken out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lt_modprof.regression.ancova import Array, p_value

# In units of squared deviations.
STEP_PRICE = 12.0
CREEP_PRICE = 12.0  # on top of that
_SHORTEST_CREEP = 3  # runs
_CREEP_GRID, _NEAR = 40, 8  # the ends that are tried for a creep: evenly spread, and beside its steps


class Transition(NamedTuple):
    last_before: int
    first_after: int  # the first run with the whole change

    @property
    def is_creep(self) -> bool:
        return self.first_after > self.last_before + 1

    def progress(self, runs: Array) -> Array:
        """From 0 before it to 1 after it."""
        return np.asarray(np.clip((runs - self.last_before) / (self.first_after - self.last_before), 0, 1))


class Shift(NamedTuple):
    """A transition fitted to the runs of `span`."""

    transition: Transition
    span: range
    level: float  # before it
    size: float
    variance: float
    squares: float  # that are left
    shared: float  # the size that the machine's pace would add

    @property
    def deviations(self) -> float:
        return float(abs(self.size) / np.sqrt(self.variance))


@dataclass(frozen=True)
class LogTimes:
    """One row, by run."""

    values: Array
    weights: Array  # inverse variances. 0 for an unknown time
    covariates: Array  # by run and kind. They have been allowed for, with slopes of this covariance:
    slope_covariance: Array
    pace: Array
    lasting: float  # a deviation that runs in a row may share, so that more of them do not average it out
    freedom: float

    def shift(self, transition: Transition, span: range) -> Shift:
        part = slice(span.start, span.stop)
        values, weights = self.values[part], self.weights[part]
        progress = transition.progress(np.arange(span.start, span.stop))
        total = weights.sum() or 1.0
        mean, mean_progress = weights @ values / total, weights @ progress / total
        spread = weights @ (progress - mean_progress) ** 2
        squares = weights @ (values - mean) ** 2
        if spread < 1e-9:  # a side has no run
            return Shift(transition, span, mean, 0.0, np.inf, squares, 0.0)
        contrast = weights * (progress - mean_progress) / spread
        size, moved = contrast @ values, contrast @ self.covariates[part]
        variance = 1 / spread + moved @ self.slope_covariance @ moved + self.lasting**2
        left = squares - size**2 * spread
        shared = contrast @ self.pace[part]
        return Shift(transition, span, mean - size * mean_progress, size, variance, left, shared)

    def squares_after(self, transitions: list[Transition], span: range) -> float:
        """What is left when these are fitted together."""
        runs = np.arange(span.start, span.stop)
        root = np.sqrt(self.weights[runs])
        columns = np.column_stack([root, *(root * each.progress(runs) for each in transitions)])
        values = root * self.values[runs]
        return float(((values - columns @ np.linalg.lstsq(columns, values, rcond=None)[0]) ** 2).sum())

    def shifts(self, transitions: list[Transition]) -> list[Shift]:
        """Each over the runs between its neighbours."""
        return [
            self.shift(each, self._span(transitions, place, place)) for place, each in enumerate(transitions)
        ]

    def significant_shifts(self, steps: list[Transition], rate: float) -> list[Shift]:
        """`rate` is the chance that an unchanged row may have any."""
        transitions = self._with_creeps(steps)
        while transitions:
            shifts = self.shifts(transitions)
            deviations = np.array([shift.deviations for shift in shifts])
            p = 2 * p_value(deviations, np.ones(len(shifts)), np.array(self.freedom))
            excess = p / [rate * self._share_of_rate(each) for each in transitions]
            if excess.max() <= 1:
                return shifts
            del transitions[int(excess.argmax())]
        return []

    def _share_of_rate(self, transition: Transition) -> float:
        """Places near the two ends get the most, since few runs lie beyond them to bear a change out."""
        before = np.arange(1, len(self.values))
        shares = np.minimum(before, before[::-1]) ** -1.5
        return float(shares[(transition.last_before + transition.first_after) // 2] / shares.sum())

    def _span(self, transitions: list[Transition], first: int, last: int) -> range:
        start = transitions[first - 1].first_after if first else 0
        is_newest = last == len(transitions) - 1
        return range(start, len(self.values) if is_newest else transitions[last + 1].last_before + 1)

    def _with_creeps(self, steps: list[Transition]) -> list[Transition]:
        sizes = np.array([shift.size for shift in self.shifts(steps)])
        # Steps in a row that go the same way may be one creep. If not, those on each side of the largest may.
        turns = np.flatnonzero(np.diff(sizes > 0)) + 1
        pending = [group.tolist() for group in np.split(np.arange(len(steps)), turns) if len(group)]
        transitions = list(steps)
        while pending:
            group = pending.pop()  # the last first, so that the places of earlier ones stay
            first, last = group[0], group[-1]
            if creep := self._creep_for(transitions[first : last + 1], self._span(transitions, first, last)):
                transitions[first : last + 1] = [creep]
                continue
            largest = int(abs(sizes[group]).argmax())
            pending += filter(None, (group[:largest], group[largest + 1 :]))
        return transitions

    def _creep_for(self, steps: list[Transition], span: range) -> Transition | None:
        if len(span) <= _SHORTEST_CREEP:
            return None
        near = [np.arange(-_NEAR, _NEAR + 1) + step.last_before for step in (steps[0], steps[-1])]
        spread = np.linspace(span.start, span.stop - 1, _CREEP_GRID).round().astype(int)
        ends = np.unique(np.clip(np.concatenate([spread, *near]), span.start, span.stop - 1))
        first, last = (ends[each] for each in np.nonzero(ends - ends[:, None] >= _SHORTEST_CREEP))
        best = int(self._explained_by_creeps(first, last, span).argmax())
        creep = Transition(int(first[best]), int(last[best]))
        starts = [span.start, *(step.first_after for step in steps), span.stop]
        stairs = sum(self._squares(slice(*starts[place : place + 2])) for place in range(len(steps) + 1))
        saved = stairs + STEP_PRICE * (len(steps) - 1) - self.shift(creep, span).squares
        return creep if saved > CREEP_PRICE else None

    def _explained_by_creeps(self, first: Array, last: Array, span: range) -> Array:
        """The squares that each takes away, from running sums."""
        runs = np.arange(len(self.values))
        weights = self.weights * (span.start <= runs) * (runs < span.stop)
        values = self.values - weights @ self.values / weights.sum()

        def times_progress(terms: Array, power: int) -> Array:
            sums = [np.cumsum(terms * runs**exponent) for exponent in range(3)]
            plain, linear, square = (each[last] - each[first] for each in sums)
            rising = linear - first * plain if power == 1 else square - 2 * first * linear + first**2 * plain
            return np.asarray(rising / (last - first) ** power + sums[0][-1] - sums[0][last])

        spread = times_progress(weights, 2) - times_progress(weights, 1) ** 2 / weights.sum()
        return np.asarray(times_progress(weights * values, 1) ** 2 / np.maximum(spread, 1e-3))

    def _squares(self, part: slice) -> float:
        values, weights = self.values[part], self.weights[part]
        return float(weights @ (values - weights @ values / (weights.sum() or 1.0)) ** 2)


def cheapest_steps(values: Array, weights: Array) -> list[list[Transition]]:
    """For each row, by dynamic programming over all rows at once."""
    rows, count = values.shape
    # By run and row, so that the earlier runs lie together. The squared values add the same to any partition.
    totals, sums = (
        np.vstack([np.zeros(rows), np.cumsum(each.T, axis=0)]) for each in (weights, weights * values)
    )
    totals += 1e-6 * np.arange(count + 1)[:, None]  # a level of unknown times alone divides by this
    costs, starts = np.zeros((count + 1, rows)), np.zeros((count + 1, rows), int)
    for end in range(1, count + 1):
        options = sums[end] - sums[:end]
        options *= options
        options /= totals[:end] - totals[end]
        options += costs[:end]
        starts[end] = options.argmin(axis=0)
        costs[end] = options[starts[end], np.arange(rows)] + STEP_PRICE
    found: list[list[Transition]] = [[] for _ in range(rows)]
    for row, steps in enumerate(found):
        start = int(starts[count, row])
        while start:
            shown = start + int(np.argmax(weights[row, start:] > 0))  # a run of unknown time shows nothing
            steps.insert(0, Transition(shown - 1, shown))
            start = int(starts[start, row])
    return found
