"""What all modules of a run share: the machine's pace, unless it changes too much for that."""

from dataclasses import dataclass
from math import log

import numpy as np

from lt_modprof.profiles.schema import Device
from lt_modprof.regression.ancova import SHARED_FREEDOM, Array
from lt_modprof.regression.conditions import PACE_DRIFT
from lt_modprof.regression.history.robust import median_of, variance_factors
from lt_modprof.regression.history.run_levels import PACE_ROWS, RunLevels
from lt_modprof.regression.history.transitions import LogTimes, Shift, cheapest_steps

_FALSE_CHANGE_RATE = 0.002
_LEAST_DEVIATION: dict[Device, float] = {"cuda": 0.02, "cpu": PACE_DRIFT}  # between runs
_MOST_BY_MACHINE: dict[Device, float] = {"cuda": 0.0, "cpu": log(2)}
_REACH = 3  # times the median distance
_LEAST_UNSETTLED = log(1.1)


@dataclass(frozen=True)
class MachinePace:
    logs: Array  # by run
    is_known: Array  # by run
    unsettled: tuple[Shift, ...] = ()  # lasting changes that were put down to the machine, and may not be


def machine_pace(levels: RunLevels, device: Device) -> MachinePace:
    count = levels.ms.shape[1]
    rows = np.flatnonzero(levels.sets_pace & levels.is_regular & ((levels.ms > 0).mean(axis=1) > 0.5))
    # A run in which the model was compiled as a whole may have too few of them.
    is_known = (levels.ms[rows] > 0).sum(axis=0) >= PACE_ROWS
    if is_known.sum() < 2:
        return MachinePace(np.zeros(count), np.zeros(count, bool))
    shared = _median_module(levels.ms[rows] * is_known)
    variance = (_LEAST_DEVIATION[device] ** 2 + levels.pace_variance)[None]
    factors, differences = variance_factors(shared[None], variance, np.ones((1, count), bool))
    weights = 1 / (factors[0] * variance[0])
    times = LogTimes(
        values=shared,
        weights=weights,
        covariates=levels.sizes,
        slope_covariance=np.median(levels.slope_covariance[rows], axis=0),
        pace=np.zeros(count),
        lasting=0.0,
        freedom=differences[0] + SHARED_FREEDOM,
    )
    (steps,) = cheapest_steps(shared[None], weights[None])
    unsettled = []
    for shift in times.significant_shifts(steps, _FALSE_CHANGE_RATE):
        if abs(shift.size) > _MOST_BY_MACHINE[device]:
            shared = shared - shift.size * shift.transition.progress(np.arange(count))
        elif abs(shift.size) >= _LEAST_UNSETTLED:
            unsettled.append(shift)
    return MachinePace(shared - np.median(shared), is_known, tuple(unsettled))


def _median_module(ms: Array) -> Array:
    """Of those that went with the others: a slower block would drag the median along, and look less slow."""
    ran = ms > 0
    logs = np.log(np.where(ran, ms, 1.0))
    pace = median_of((logs - median_of(logs, ran)[:, None]).T, ran.T)
    own = logs - median_of(logs - pace, ran)[:, None]
    unsteadiness = (ran * (own - pace) ** 2).sum(axis=1) / np.maximum(ran.sum(axis=1), 1)
    steadiest = np.argsort(unsteadiness)[: max(len(ms) * 2 // 3, PACE_ROWS)]
    own, ran = own[steadiest], ran[steadiest]
    pace = median_of(own.T, ran.T)
    # Their mean is steadier than their median, if it cannot be pulled far.
    reach = _REACH * median_of(abs(own - pace).ravel(), ran.ravel())
    return np.asarray(
        pace + (ran * np.clip(own - pace, -reach, reach)).sum(axis=0) / np.maximum(ran.sum(axis=0), 1)
    )
