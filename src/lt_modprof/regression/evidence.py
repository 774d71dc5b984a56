"""What one window, or several in a row, say of one series' slowdown."""

from math import expm1, log, sqrt
from typing import NamedTuple

# Of two increases, the smaller must be this much of the larger, or of a large one.
AGREES, LARGE = 0.5, log(1.5)
MOST_LOOKS = 4  # windows in a row, after which a suspect that is still open is no longer waited for
# The earlier windows count as no more than this many, so that a creep is followed. After a rise by so many
# standard deviations they count as one.
MEMORY, JUMP = 4, 2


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
        """Their most precise mean. Windows that disagree are not of one slowdown."""
        if earlier is None:
            return self
        smaller, larger = sorted((self.shift, earlier.shift))
        if smaller < AGREES * min(larger, LARGE):
            return self
        has_jumped = self.shift - earlier.shift > JUMP * sqrt(self.own_variance + earlier.own_variance)
        earlier_own = max(earlier.own_variance, self.own_variance / (1 if has_jumped else MEMORY))
        # The baseline's errors go together, so deviations add. A window more like the baseline counts more.
        now, then = sqrt(self.baseline_variance), sqrt(earlier.baseline_variance)
        share = (earlier_own + then * (then - now)) / (earlier_own + self.own_variance + (then - now) ** 2)
        share = min(max(share, 0.0), 1.0)
        return Evidence(
            share * self.shift + (1 - share) * earlier.shift,
            share**2 * self.own_variance + (1 - share) ** 2 * earlier_own,
            (share * now + (1 - share) * then) ** 2,
            2 if has_jumped else earlier.windows + 1,
        )
