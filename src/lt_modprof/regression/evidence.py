"""What one window, or several in a row, say of one series' slowdown."""

from math import expm1
from typing import NamedTuple

AGREES = 0.5  # of two increases, the smaller must be this much of the larger


class Evidence(NamedTuple):
    shift: float  # in log time, without outliers
    own_variance: float  # of the shift: what further windows average out
    baseline_variance: float  # and what they do not, as all are compared with the same baseline
    windows: int = 1

    @property
    def increase_pct(self) -> float:
        return 100 * expm1(self.shift)

    @property
    def variance(self) -> float:
        return self.own_variance + self.baseline_variance

    def after(self, earlier: "Evidence | None") -> "Evidence":
        """The mean of both, weighted by precision. Windows that disagree are not of one slowdown."""
        if earlier is None or min(self.shift, earlier.shift) < AGREES * max(self.shift, earlier.shift):
            return self
        share = earlier.own_variance / (earlier.own_variance + self.own_variance)
        return Evidence(
            share * self.shift + (1 - share) * earlier.shift,
            share * self.own_variance,
            share * self.baseline_variance + (1 - share) * earlier.baseline_variance,
            earlier.windows + 1,
        )
