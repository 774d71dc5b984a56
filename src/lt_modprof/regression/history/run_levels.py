"""From each run's steps to one time for the run, at the typical batch, with its variance.

    log(time) = the run's level + slopes . the batch's sizes + the step's pace + noise

The slopes are learned within runs only, where no change of code can pass for one of size.
"""

from dataclasses import dataclass

import numpy as np

from lt_modprof.regression.ancova import (
    OUTLIER_DEVIATIONS,
    OUTLIER_FACTOR,
    SHARED_FREEDOM,
    STEPS_PER_OUTLIER,
    Array,
    Noise,
)
from lt_modprof.regression.changes import Key
from lt_modprof.regression.comparison import RUNS_REGULARLY
from lt_modprof.regression.history.robust import DEVIATIONS_PER_MEDIAN, median_of

PACE_ROWS = 6  # fewer cannot outvote a module that changed
_CURVE_LEEWAY = 0.3
_UNSTEADY = 6  # times the usual variance
_ROUNDS = 2  # an outlier bends the first fit


@dataclass(frozen=True)
class SampleTable:
    """NaN is unknown, and 0 did not run. A run's columns lie together, and each run has some."""

    keys: list[Key]
    ms: Array
    runs: Array  # of each column
    weights: Array
    sizes: Array  # by kind and column: logarithms
    is_special: Array  # such columns are neither fitted nor taken for outliers
    sets_pace: Array  # of each row: it is one module's own time in one phase


@dataclass(frozen=True)
class RunLevels:
    """By row and run."""

    keys: list[Key]
    ms: Array  # NaN is unknown
    variance: Array  # of its logarithm, as far as the steps show it
    sizes: Array  # by run and covariate
    slope_covariance: Array  # by row: how far the allowance for sizes could be off
    is_regular: Array  # by row. Rarer work is in some windows and not in others by chance
    sets_pace: Array  # by row
    pace_variance: Array  # by run: of what all rows share


def run_levels(table: SampleTable, noise: Noise) -> RunLevels:
    fit = _SizeFit(table, noise)
    runs, ran, is_known = fit.runs, table.ms > 0, ~np.isnan(table.ms)
    weights = is_known * table.weights
    total = runs.sums(weights)
    ms = runs.sums(weights * ran * np.exp(fit.residuals - fit.excess())) / np.where(total > 0, total, np.nan)
    # A run whose own steps disagree counts for less. It may have had more hiccups than can be left out.
    usual, own = fit.variance[:, None], fit.squares / np.maximum(fit.freedom, 1)
    of_steps = np.where(own > _UNSTEADY * usual, own, usual) / np.maximum(runs.sums(fit.used), 1)
    size_variance = fit.sizes[fit.has_size, 0].var() if fit.has_size.any() else 0.0
    unknown_size = size_variance * runs.sums(~fit.has_size) / runs.counts**2
    return RunLevels(
        keys=table.keys,
        ms=ms,
        variance=of_steps + noise.least_between_windows**2 + unknown_size,
        sizes=(runs.sums(fit.sizes.T) / runs.counts).T,
        slope_covariance=fit.covariance,
        is_regular=_is_regular(ran, is_known, table.is_special, runs),
        sets_pace=table.sets_pace,
        pace_variance=fit.pace.var() / runs.counts + unknown_size,
    )


def hiccups_in(table: SampleTable, noise: Noise) -> Array:
    """By row and column: the time by which an outlier differs from the other steps of its run."""
    return np.asarray(np.nan_to_num(table.ms) * -np.expm1(-_SizeFit(table, noise).excess()))


class _SizeFit:
    def __init__(self, table: SampleTable, noise: Noise) -> None:
        self.runs = runs = _Runs(table.runs)
        self.sizes, leeway = _covariates(table.sizes)
        self.has_size = ~np.isnan(table.sizes[0])
        ran = table.ms > 0
        logs = np.log(np.where(ran, table.ms, 1.0))
        ordinary = ran & ~table.is_special
        self.used = self._usable = np.where(ordinary.any(axis=1, keepdims=True), ordinary, ran)
        guess = np.zeros((len(table.keys), len(leeway)))
        guess[:, 0] = [key != Key(None, "optimizer") for key in table.keys]  # the others are taken as linear
        self.variance: Array = np.full(len(table.keys), noise.if_unmeasured**2)
        for _ in range(_ROUNDS):
            fitted = self.used & self.has_size
            slopes, self.covariance = _slopes(logs, fitted, self.sizes, runs, self.variance, guess, leeway)
            self.residuals = logs - slopes @ self.sizes.T
            self.pace = _pace_of_steps(self.residuals[table.sets_pace], ordinary[table.sets_pace], runs)
            self.residuals -= self.pace
            self.used = self._usable & ~_outliers(self.residuals, self._usable, runs)
            self.squares = runs.sums(self.used * runs.centred(self.residuals, self.used) ** 2)
            self.freedom = np.maximum(runs.sums(self.used) - 1, 0)
            self.variance = _step_variance(self.squares.sum(axis=1), self.freedom.sum(axis=1), noise)

    def excess(self) -> Array:
        """Of outliers, over the other steps of their run. Else 0."""
        return np.where(self._usable & ~self.used, self.runs.centred(self.residuals, self.used), 0.0)


class _Runs:
    """Sums and medians over each run's columns."""

    def __init__(self, of_column: Array) -> None:
        self.of_column = of_column
        self.counts = np.bincount(of_column)
        self._starts = np.cumsum(self.counts) - self.counts
        # Runs with equally many columns are handled at once, as an array by run and place.
        self.blocks = [
            self._starts[self.counts == count, None] + np.arange(count) for count in np.unique(self.counts)
        ]

    def sums(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, axis=-1, dtype=float)

    def centred(self, values: Array, used: Array) -> Array:
        means = self.sums(used * values) / np.maximum(self.sums(used), 1)
        return np.asarray(values - means[..., self.of_column])

    def from_median(self, values: Array, used: Array) -> Array:
        result = np.zeros(values.shape)
        for block in self.blocks:
            part = values[:, block]
            result[:, block] = part - median_of(part, used[:, block])[..., None]
        return result


def _covariates(logs: Array) -> tuple[Array, Array]:
    """As `diff` has them: the size, the length and a curve. An unknown size is taken as the typical one."""
    is_known = ~np.isnan(logs)
    centred = np.where(is_known, logs - median_of(logs, is_known)[:, None], 0.0)
    return np.column_stack([*centred, centred[0] ** 2]), np.array([*[1.0] * len(logs), _CURVE_LEEWAY])


def _slopes(
    logs: Array, used: Array, sizes: Array, runs: _Runs, variance: Array, guess: Array, leeway: Array
) -> tuple[Array, Array]:
    """Ridge regression with a level for each run. Also gives the slopes' covariance."""
    count = len(leeway)
    products = used @ np.einsum("nk,nl->nkl", sizes, sizes).reshape(len(sizes), -1)
    sums = np.stack([runs.sums(used * column) for column in sizes.T], axis=2)
    means = sums / np.maximum(runs.sums(used), 1)[:, :, None]
    within = products.reshape(-1, count, count) - np.einsum("srk,srl->skl", sums, means)
    covariance = np.linalg.inv(within / variance[:, None, None] + np.diag(leeway**-2))
    unexplained = (used * runs.centred(logs - guess @ sizes.T, used)) @ sizes
    return guess + np.einsum("skl,sl->sk", covariance, unexplained / variance[:, None]), covariance


def _pace_of_steps(residuals: Array, used: Array, runs: _Runs) -> Array:
    """What the median module lost in each step, against the other steps of its run."""
    if len(residuals) < PACE_ROWS:
        return np.zeros(residuals.shape[1])
    pace = median_of(runs.centred(residuals, used).T, used.T)
    has_pace = np.asarray(used.any(axis=0))
    return np.asarray(has_pace * runs.from_median(pace[None], has_pace[None])[0])


def _outliers(residuals: Array, usable: Array, runs: _Runs) -> Array:
    """Steps that are far slower or quicker than the others of their run."""
    excess = runs.from_median(residuals, usable)
    deviation = DEVIATIONS_PER_MEDIAN * median_of(abs(excess), usable & (excess != 0))
    limit = np.maximum(OUTLIER_DEVIATIONS * deviation, np.log(OUTLIER_FACTOR))[:, None, None]
    outliers = np.zeros(usable.shape, bool)
    for block in runs.blocks:
        count = usable[:, block].sum(axis=2, keepdims=True)
        # Of up to three steps, the quick one may be the only one without a hiccup.
        distance = usable[:, block] * np.where(count > 3, abs(excess[:, block]), excess[:, block])
        rank = (-distance).argsort(axis=2).argsort(axis=2)
        outliers[:, block] = (distance > limit) & (rank < np.maximum(count // STEPS_PER_OUTLIER, 1))
    return outliers


def _step_variance(squares: Array, freedom: Array, noise: Noise) -> Array:
    """A row that looks steadier than the median one may be so by luck."""
    own = squares / np.maximum(freedom, 1)
    typical = np.median(own[freedom > 0]) if (freedom > 0).any() else noise.if_unmeasured**2
    mixed = (squares + typical * SHARED_FREEDOM) / (freedom + SHARED_FREEDOM)
    return np.asarray(np.maximum(np.maximum(own, mixed), noise.least_between_steps**2))


def _is_regular(ran: Array, is_known: Array, is_special: Array, runs: _Runs) -> Array:
    could_run = is_known & (runs.sums(ran) > 0)[:, runs.of_column]
    is_regular = np.zeros(len(ran), bool)
    for steps in (is_special, ~is_special):
        chances = could_run[:, steps].sum(axis=1)
        is_regular |= (chances > 0) & (ran[:, steps].sum(axis=1) >= RUNS_REGULARLY * chances)
    return is_regular
