"""Student's t-test for a shift in log time, with covariates (an analysis of covariance).

For each series of step times, all at once:

    log(time) = level + shift * (the step is in the later window) + slopes . covariates + noise
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The typical series' noise is known from many, and counts as this many further degrees of freedom.
SHARED_FREEDOM = 6
# A step is an outlier if it is above or below its side's median by this many deviations, and by this factor.
OUTLIER_DEVIATIONS, OUTLIER_FACTOR = 3.0, 1.2
STEPS_PER_OUTLIER = 4  # so that a series with two speeds keeps both
# An earlier window counts as within this factor of the median one.
ODD_WINDOW = 1.1
_ROUNDS = 2  # a far outlier bends the first fit, and so hides nearer ones


@dataclass(frozen=True)
class Noise:
    """Standard deviations of log time. A few samples can agree by luck, so less is never believed."""

    least_between_steps: float
    least_between_windows: float  # what holds for a whole window: clock rates, the layout of memory
    if_unmeasured: float  # with one step on each side
    lasting: float = 0.0  # from a change in the machine's state, which further windows would share


@dataclass(frozen=True)
class Covariate:
    """Its slope is drawn towards `slope`, so that a handful of steps cannot give a wild one."""

    values: Array
    slope: float
    leeway: float  # the standard deviation of that guess


@dataclass(frozen=True)
class Design:
    """What is known of each step, apart from its times."""

    windows: Array  # numbered from 0. The last is the later one, which is compared with all the others
    weights: Array  # in the mean of its window
    noise: Noise
    covariates: Sequence[Covariate] = ()

    @property
    def is_after(self) -> Array:
        return np.asarray(self.windows == self.windows[-1])

    @property
    def centred(self) -> Array:
        columns = [each.values - each.values.mean() for each in self.covariates]
        return np.array(columns).reshape(len(columns), len(self.windows)).T


class Fit:
    """Least squares for each row of `times`, over the steps in which it ran, less outliers."""

    def __init__(self, times: Array, design: Design, steps: Array | None = None) -> None:
        self._design, self._times = design, times
        self._used = self._ran = (times > 0) & (True if steps is None else steps)
        self._solve(np.full(len(times), design.noise.least_between_steps**2))
        for _ in range(_ROUNDS):
            self._used = self._ran & ~self._outliers()
            self._solve(self._step_variance())

    @property
    def shift(self) -> Array:
        return self._coefficients[:, 1]

    @property
    def freedom(self) -> Array:
        return self._freedom + SHARED_FREEDOM

    def variances(self) -> tuple[Array, Array]:
        """Of the shift: the later window's part, and the earlier ones'. Infinite for an empty side."""
        noise, after = self._design.noise, self._design.is_after
        variance = self._step_variance()
        between = np.maximum(self._between_windows(variance), noise.least_between_windows**2)
        count = self._used[:, after].sum(axis=1)
        later = variance / np.maximum(count, 1)
        earlier = np.maximum(variance * self._shift_factor - later, 0) + between / self._design.windows[-1]
        has_both = (count > 0) & self._used[:, ~after].any(axis=1)
        return later + between, np.where(has_both, earlier + noise.lasting**2, np.inf)

    def p_values(self, explained: float = 0.0) -> Array:
        """For the shift's size, less a part that is `explained` otherwise."""
        return p_value(abs(self.shift) - explained, np.add(*self.variances()), self.freedom)

    def predicted_ms(self) -> Array:
        """What the earlier windows' means would be under the later window's covariates."""
        design = self._design
        effect = np.exp(self._coefficients[:, 2:] @ design.centred.T)
        # Of a series that ran in some steps only, those steps' covariates count.
        ran = np.where(self._times > 0, 1.0, 1e-12)
        means, effects = [], []
        for window in range(design.windows[-1] + 1):
            weights = design.weights * (design.windows == window)
            means.append(self._times @ weights)
            effects.append((effect * ran) @ weights / (ran @ weights))
        predictions = np.array(means[:-1]) * effects[-1] / np.array(effects[:-1])
        usual = np.median(predictions, axis=0)
        bounded = np.clip(predictions, usual / ODD_WINDOW, usual * ODD_WINDOW)
        return np.asarray(np.where((usual > 0) & (predictions > 0), bounded, predictions).mean(axis=0))

    def unexplained(self) -> Array:
        """Each step's log time, less the level and the covariates' effects."""
        return np.asarray(self._residuals + np.outer(self.shift, self._design.is_after))

    def _step_variance(self) -> Array:
        """A series that looks steadier than the median one may be so by luck."""
        noise, measured = self._design.noise, self._freedom >= 0.9
        squares = (self._used * self._residuals**2).sum(axis=1)
        own = np.where(measured, squares / np.maximum(self._freedom, 0.9), 0)
        typical = np.median(own[measured]) if measured.any() else noise.if_unmeasured**2
        mixed = (own * self._freedom + typical * SHARED_FREEDOM) / np.maximum(self.freedom, 0.9)
        return np.asarray(np.maximum(np.maximum(own, mixed), noise.least_between_steps**2))

    def _solve(self, variance: Array) -> None:
        design, used = self._design, self._used.astype(float)
        x = np.column_stack([np.ones(len(design.windows)), design.is_after, design.centred])
        size = x.shape[1]
        guess = np.array([0, 0, *(each.slope for each in design.covariates)])
        # Each guess is one more observation (ridge regression). The tiny terms keep empty sides solvable.
        pull = np.outer(variance, [0, 0, *(each.leeway**-2 for each in design.covariates)]) + 1e-9
        y = np.log(np.where(self._times > 0, self._times, 1.0)) - x @ guess
        products = (used @ np.einsum("nk,nl->nkl", x, x).reshape(len(x), -1)).reshape(-1, size, size)
        inverse = np.linalg.inv(products + pull[:, :, None] * np.eye(size))
        correction = np.einsum("skl,sl->sk", inverse, (used * y) @ x)
        self._coefficients: Array = guess + correction
        self._residuals: Array = y - correction @ x.T
        self._freedom: Array = np.maximum(used.sum(axis=1) - np.einsum("skl,slk->s", inverse, products), 0)
        self._shift_factor: Array = inverse[:, 1, 1]

    def _outliers(self) -> Array:
        """Steps that are far slower or quicker than the others of their side."""
        ran, outliers = self._ran, np.zeros_like(self._ran)
        sides = [side for side in (self._design.is_after, ~self._design.is_after) if side.sum() >= 3]
        if not ran.any() or not sides:
            return outliers
        excess = np.zeros(ran.shape)
        for side in sides:
            excess[:, side] = self._residuals[:, side] - _median(self._residuals[:, side], ran[:, side])
        deviation = 1.4826 * _median(abs(excess), ran)  # of a normal distribution
        limit = np.maximum(OUTLIER_DEVIATIONS * deviation, np.log(OUTLIER_FACTOR))
        for side in sides:
            count = (ran & side).sum(axis=1, keepdims=True)
            # Of three steps, the quick one may be the only one without a hiccup.
            distance = np.where(ran & side, np.where(count > 3, abs(excess), excess), 0)
            rank = (-distance).argsort(axis=1).argsort(axis=1)
            outliers |= (distance > limit) & (count >= 3) & (rank < np.maximum(count // STEPS_PER_OUTLIER, 1))
        return outliers

    def _between_windows(self, variance: Array) -> Array:
        """How much more the earlier windows' means vary than the noise of their steps explains."""
        members = self._design.windows[:, None] == np.arange(self._design.windows[-1])
        counts = self._used.astype(float) @ members
        seen = (counts > 0).sum(axis=1)
        means = (self._used * self._residuals) @ members / np.maximum(counts, 1)
        sampling = variance * ((counts > 0) / np.maximum(counts, 1)).sum(axis=1) / np.maximum(seen, 1)
        return np.where(seen >= 3, (means**2).sum(axis=1) / np.maximum(seen - 1, 1) - sampling, 0)


def p_value(shift: Array, variance: Array, freedom: Array) -> Array:
    """One-sided."""
    from scipy import special  # takes a moment, unless Lightning has loaded it

    return np.asarray(special.stdtr(freedom, -shift / np.sqrt(variance)))


def _median(values: Array, used: Array) -> Array:
    """Of each row's used values, as a column."""
    ordered = np.sort(np.where(used, values, np.inf), axis=1)
    count = used.sum(axis=1, keepdims=True)
    low, high = (np.take_along_axis(ordered, place, axis=1) for place in ((count - 1) // 2, count // 2))
    return np.where(count > 0, (low + high) / 2, 0)
