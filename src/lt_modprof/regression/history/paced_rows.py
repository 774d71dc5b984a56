"""Each row's times by run, without what the batches and the machine did to them, and where they may step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from lt_modprof.profiles.schema import Device
from lt_modprof.regression.ancova import Array, Noise
from lt_modprof.regression.changes import Key
from lt_modprof.regression.conditions import SLOW_SPELL
from lt_modprof.regression.history.pace import machine_pace
from lt_modprof.regression.history.robust import FLOOR_FREEDOM, variance_factors
from lt_modprof.regression.history.run_levels import RunLevels, run_levels
from lt_modprof.regression.history.run_sample import RunSample
from lt_modprof.regression.history.step_tables import StepTables
from lt_modprof.regression.history.transitions import LogTimes, Transition, cheapest_steps


class Unsteadiness(NamedTuple):
    noise: Noise  # what it says of windows holds for a whole run
    spell: float  # in log time: how far a machine can move a level that lasts only briefly


_OF_DEVICE: dict[Device, Unsteadiness] = {
    "cuda": Unsteadiness(Noise(0.01, 0.01, 0.02, 0.005), 0.0),
    "cpu": Unsteadiness(Noise(0.03, 0.03, 0.1, 0.02), SLOW_SPELL),
}
# The clock's times are not of the moment at which the pace was seen.
_OF_CLOCK: dict[Device, Unsteadiness] = {
    "cuda": Unsteadiness(Noise(0.01, 0.02, 0.02, 0.01), SLOW_SPELL),
    "cpu": Unsteadiness(Noise(0.03, 0.07, 0.05, 0.03), SLOW_SPELL),
}
_OF_PROFILED_HOST = Unsteadiness(Noise(0.03, 0.07, 0.1, 0.1), inf)
_UNKNOWN_PACE: dict[Device, float] = {"cuda": 0.005, "cpu": 0.1}  # a lasting deviation
# Modules differ in what a slower pace costs them.
_PACE_LEEWAY: dict[Device, float] = {"cuda": 0.12, "cpu": 0.2}
_HOST_SHARE_OF_STEP = 0.02  # a short wait for data doubles on a busy host
_LASTING_RUNS = 3
_NEGLIGIBLE = 0.25  # of the least change that matters. Times below it count as equal, also 0


class PacedRows:
    def __init__(self, runs: Sequence[RunSample]) -> None:
        self._device = device = runs[0].measuring.device
        tables = StepTables(runs, _OF_DEVICE[device].noise)
        self.without_periodic_work = tables.without_periodic_work
        self.clocked = tables.clocked.keys
        self._least_ms = tables.least_ms
        self._of_host = {*tables.clocked.keys, *tables.of_host.keys}
        self.floor_ms = _NEGLIGIBLE * tables.least_ms
        self.ms: dict[Key, Array] = {}
        self.times: dict[Key, LogTimes] = {}  # of the rows that can be tested
        self.steps: dict[Key, list[Transition]] = {}  # of those that have any
        self.spells: dict[Key, Array] = {}  # likewise. By run: whether it lies in a passing spell
        self._wait_ms = np.array([fmean(each.wait_ms for each in run.windows) for run in runs])
        self._wait_shares = self._wait_ms / [
            fmean(each.wall_ms for each in run.windows) or inf for run in runs
        ]
        self._wall_ms = median(window.wall_ms for run in runs for window in run.windows)
        levels = run_levels(tables.of_device, _OF_DEVICE[device].noise)
        self.pace = machine_pace(levels, device)
        self._add(levels, _OF_DEVICE[device])
        for table, unsteadiness in ((tables.clocked, _OF_CLOCK[device]), (tables.of_host, _OF_PROFILED_HOST)):
            if table.keys:
                self._add(run_levels(table, unsteadiness.noise), unsteadiness)

    def least_ms(self, key: Key) -> float:
        """A smaller change does not matter."""
        if key not in self._of_host:
            return self._least_ms
        return max(self._least_ms, _HOST_SHARE_OF_STEP * self._wall_ms)

    def without_spells(self, key: Key) -> LogTimes:
        times = self.times[key]
        return replace(times, weights=times.weights * ~self.spells[key]) if key in self.spells else times

    def _add(self, levels: RunLevels, unsteadiness: Unsteadiness) -> None:
        pace, leeway = self.pace.logs, _PACE_LEEWAY[self._device]
        ms = levels.ms / np.exp(pace)
        lacks_pace = (ms[:, ~self.pace.is_known] > 0).any(axis=1)
        lasting = np.maximum(unsteadiness.noise.lasting, lacks_pace * _UNKNOWN_PACE[self._device])
        self.ms.update(zip(levels.keys, ms, strict=True))
        logs = np.log(np.maximum(np.nan_to_num(ms) / self.floor_ms, 1))
        variance = levels.variance + (leeway * pace) ** 2 + self._wait_shares**2
        factors, differences = variance_factors(logs, variance, ms > self.floor_ms)
        weights = ~np.isnan(ms) / (factors[:, None] * variance)
        covariates = np.column_stack([levels.sizes, pace])
        covariances = np.pad(levels.slope_covariance, ((0, 0), (0, 1), (0, 1)))
        covariances[:, -1, -1] = leeway**2
        regular = np.flatnonzero(levels.is_regular)
        for row, steps in zip(regular, cheapest_steps(logs[regular], weights[regular]), strict=True):
            key, freedom = levels.keys[row], differences[row] + FLOOR_FREEDOM
            self.times[key] = LogTimes(
                logs[row], weights[row], covariates, covariances[row], pace, lasting[row], freedom
            )
            if steps:  # nothing says which modules waited for a core, so any may hold all the waits
                left = 1 - self._wait_ms / np.fmax(levels.ms[row], self.floor_ms)
                self._keep_steps(key, steps, unsteadiness.spell - np.log(np.maximum(left, 1e-9)))

    def _keep_steps(self, key: Key, steps: list[Transition], spell: Array) -> None:
        while (in_spell := _brief_levels(self.without_spells(key), steps, spell)).any():
            self.spells[key] = in_spell | self.spells.get(key, False)
            times = self.without_spells(key)
            (steps,) = cheapest_steps(times.values[None], times.weights[None])
        if steps:
            self.steps[key] = steps


def _brief_levels(times: LogTimes, steps: list[Transition], spell: Array) -> Array:
    """By run. A stair between a lower level and a higher one is none: it may belong to a creep."""
    is_brief = np.zeros(len(times.values), bool)
    sizes = [shift.size for shift in times.shifts(steps)]
    starts = [0, *(step.first_after for step in steps), len(is_brief)]
    for place, (start, stop) in enumerate(pairwise(starts) if steps else ()):
        around = sizes[max(place - 1, 0) : place + 1]
        is_stair = len(around) == 2 and around[0] * around[1] > 0
        is_known = times.weights[start:stop] > 0
        if (
            is_known.sum() < _LASTING_RUNS
            and not is_stair
            and min(map(abs, around)) < spell[start:stop].min()
        ):
            is_brief[start:stop] = is_known
    return is_brief
