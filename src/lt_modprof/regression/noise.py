"""Tells a slowdown from noise (docs/alerts.md explains the method and gives its measured error rates)."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist, median
from typing import TypeVar

from lt_modprof.schema import Device

_Key = TypeVar("_Key", bound=Hashable)
Samples = Sequence[float]

FALSE_ALARM_RATE = 0.001  # shared among all the series of one comparison
MIN_INCREASE = 0.05
MIN_SHARE_OF_STEP = 0.0075
MIN_MS = 0.01
# How far the whole machine may drift between two windows: in its own standard deviations, and at most.
# A CPU core runs at two thirds of its speed while its hyperthread sibling is busy.
DRIFT_ALLOWANCE = 100.0
MAX_DRIFT: dict[Device, float] = {"cuda": 1.05, "cpu": 1.6}
# What differs between two windows but not within one (memory layout, clocks), in typical spreads.
BETWEEN_WINDOWS = 0.5
_SPREAD_OF_ONE_STEP: dict[Device, float] = {"cuda": 0.01, "cpu": 0.05}
_MAD_TO_DEVIATION = 1.4826
_MEDIAN_INEFFICIENCY = 1.25


@dataclass(frozen=True)
class Pace:
    """How slow each step was as a whole, and how much the steps differ in that."""

    factors: list[float]
    spread: float


def pace(series: Sequence[Samples], steps: int, device: Device) -> Pace:
    """From the median module, so that no single module moves it."""
    relative = [[value / middle for value in each] for each in series if (middle := median(each)) > 0]
    if len(relative) < 5:
        return Pace([1.0] * steps, 0.0)
    factors = [median(column) or 1.0 for column in zip(*relative, strict=True)]
    # Other work on the machine can only slow a CPU down, so its quickest step is the truest.
    reference = min(factors) if device == "cpu" else 1.0
    return Pace([factor / reference for factor in factors], _deviation(_residuals(factors)))


def significant_increases(
    series: Mapping[_Key, tuple[Samples, Samples]], device: Device, step_ms: float, drift: float
) -> set[_Key]:
    """The keys whose second samples are slower than their first by more than noise and `drift` explain."""
    floor = max(MIN_SHARE_OF_STEP * step_ms, MIN_MS)
    medians = {key: (median(before), median(after)) for key, (before, after) in series.items()}
    large = [key for key, pair in medians.items() if min(pair) > 0 and max(pair) >= floor]
    if not large:
        return set()
    spreads = {key: _spread(*series[key], device) for key in large}
    # A few steps can agree by luck, so no series is believed to be steadier than the typical one.
    typical = median(spreads.values())
    threshold = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / len(large))
    significant = set()
    for key in large:
        before, after = series[key]
        expected = medians[key][0] * drift
        sampling = _MEDIAN_INEFFICIENCY * max(spreads[key], typical) * sqrt(1 / len(before) + 1 / len(after))
        error = sqrt(sampling**2 + (BETWEEN_WINDOWS * typical) ** 2)
        if medians[key][1] - expected >= max(floor, expected * max(MIN_INCREASE, threshold * error)):
            significant.add(key)
    return significant


def allowed_drift(ratios: Sequence[float], spread: float, device: Device) -> float:
    """The slowdown that all modules share, as far as the machine's own unsteadiness accounts for it."""
    return (
        min(max(median(ratios), 1.0), 1 + DRIFT_ALLOWANCE * spread, MAX_DRIFT[device])
        if len(ratios) >= 5
        else 1.0
    )


def _spread(before: Samples, after: Samples, device: Device) -> float:
    residuals = _residuals(before) + _residuals(after)
    return _deviation(residuals) if residuals else _SPREAD_OF_ONE_STEP[device]


def _residuals(samples: Samples) -> list[float]:
    middle = median(samples)
    # The smallest is the median's distance from itself, or a repeat of its neighbour's.
    return sorted(abs(value / middle - 1) for value in samples)[1:]


def _deviation(residuals: list[float]) -> float:
    return _MAD_TO_DEVIATION * median(residuals) if residuals else 0.0
