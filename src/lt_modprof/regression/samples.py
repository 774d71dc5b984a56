"""The recorded steps of several windows, as arrays with a column for each step."""

from collections.abc import Sequence

import numpy as np

from lt_modprof.analysis.step.coverage import misses_repeat
from lt_modprof.analysis.step.step_quantities import phase_quantities
from lt_modprof.profiles.periodic_work import extra_work
from lt_modprof.profiles.schema import ProfileData, StepRow
from lt_modprof.regression.ancova import Array
from lt_modprof.regression.changes import StepQuantity


class Samples:
    """The last of `profiles` is the later window."""

    def __init__(self, profiles: Sequence[ProfileData]) -> None:
        self.profiles = profiles
        self.device = profiles[-1].device
        extra = [np.array(extra_work(profile)) for profile in profiles]
        # Work that one window holds too much or too little of can be compared in none of them.
        self.without_extra_work = any(map(misses_repeat, profiles)) and not any(each.all() for each in extra)
        self._kept = [np.flatnonzero(~(each & self.without_extra_work)) for each in extra]
        pairs = list(zip(profiles, self._kept, strict=True))
        self.rows = [profile.step_rows[step] for profile, kept in pairs for step in kept]
        self.windows = np.repeat(np.arange(len(profiles)), [len(kept) for kept in self._kept])
        self.is_after: Array = self.windows == len(profiles) - 1
        self.has_extra_work = np.concatenate(
            [each[kept] for each, kept in zip(extra, self._kept, strict=True)]
        )
        weights = np.maximum([row.weight for row in self.rows], 1e-9)
        self.weights: Array = weights / np.bincount(self.windows, weights)[self.windows]

    def means(self, values: Array) -> tuple[Array, Array]:
        """Over the earlier windows, and over the later one."""
        before = values @ (self.weights * ~self.is_after) / (len(self.profiles) - 1)
        return before, values @ (self.weights * self.is_after)

    def self_times(self, names: Sequence[str]) -> Array:
        """By module, phase (forward, backward) and step. A module that did not run took no time."""
        places = {name: place for place, name in enumerate(names)}
        windows = []
        for profile, kept in zip(self.profiles, self._kept, strict=True):
            times = np.zeros((len(names), 2, profile.steps))
            for row in profile.modules:
                times[places[row.name]] = row.forward_by_step_ms, row.backward_by_step_ms
            windows.append(times[:, :, kept])
        return np.concatenate(windows, axis=2)

    def self_doubts(self, names: Sequence[str]) -> Array:
        """By module and phase, in one column: how far lost GPU records could move the two sides apart."""
        places = {name: place for place, name in enumerate(names)}
        doubts = np.zeros((len(names), 2, 1))
        for profile, share in zip(self.profiles, self._shares_of_sides(), strict=True):
            for row in profile.modules:
                if doubt := row.doubt:
                    backward_ms = doubt.self_backward_ms + doubt.self_recompute_ms
                    doubts[places[row.name], :, 0] += share * doubt.self_forward_ms, share * backward_ms
        return doubts

    def step_doubt_ms(self) -> float:
        pairs = zip(self.profiles, self._shares_of_sides(), strict=True)
        return sum(share * each.totals.doubt.total_ms for each, share in pairs if each.totals.doubt)

    def _shares_of_sides(self) -> list[float]:
        earlier = len(self.profiles) - 1
        return [*[1 / earlier] * earlier, 1.0]

    def step_times(self, quantity: StepQuantity) -> Array | None:
        values = [self._step_time(row, quantity) for row in self.rows]
        return None if None in values else np.maximum(np.array(values), 0)

    def _step_time(self, row: StepRow, quantity: StepQuantity) -> float | None:
        if quantity == "wall":
            return row.wall_ms
        if quantity == "data_wait":
            return row.data_wait_ms
        if quantity == "preparation":  # on a GPU most of it is waiting, which only the clock times
            is_known = self.device == "cpu" and any(each.preparation_hook for each in self.profiles)
            return row.preparation.total_ms if is_known and row.preparation else None
        return phase_quantities(row.phases, row.preparation, self.device == "cuda").get(quantity)  # as logged
