"""Follows a run window by window: a slowdown counts once further windows have confirmed it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lt_modprof.analysis.step.odd_step import holds_start_up
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.regression.baseline import Baseline
from lt_modprof.regression.changes import CLOCKED, FACTOR_FROM_PCT, MIN_CHANGE, Change, Key
from lt_modprof.regression.evidence import AGREES, MOST_LOOKS, Evidence

if TYPE_CHECKING:
    from lt_modprof.regression.comparison import Comparison

SPIKE = 0.1  # of the step: a module's increase that cannot be passed over, though few steps hold it
# Slow windows of new batch sizes join the baseline only after this many, by when an alert has gone out.
NEW_SIZES_WAIT = 3


@dataclass(frozen=True)
class Judgement:
    comparison: "Comparison"
    confirmed: list[Change]
    unconfirmed: list[Change]  # suspects, for the next window to confirm or clear
    with_clock: bool

    @property
    def spikes(self) -> list[Change]:
        """Modules that took twice as long, but only in steps that the test left out."""
        if self.comparison.conditions.doubts:  # the figures may not be scaled
            return []
        least_ms = SPIKE * self.comparison.step_ms
        unclear = _of_modules(self.comparison.changes["unclear"])
        return [each for each in unclear if each.increase_ms >= max(least_ms, each.before_ms)]

    @property
    def regression_pct(self) -> float | None:
        """The worst confirmed slowdown of a module. None if a far worse one may be there."""
        comparison = self.comparison
        awaited = [
            each
            for each in _of_modules(self.unconfirmed)
            if each.increase_pct >= 100 * MIN_CHANGE
            and (each.significant or 1 < comparison.evidence[each.key].windows <= MOST_LOOKS)
        ]
        worst = _worst_pct(comparison.tree.culprits(_of_modules(self.confirmed)))
        is_in_doubt = comparison.conditions.may_all_be_slower or comparison.conditions.doubts
        if AGREES * _worst_pct([*awaited, *self.spikes]) > worst or (is_in_doubt and not worst):
            return None
        return worst


class Judge:
    """It replaces its collections instead of changing them, so that a shallow copy can try a window out."""

    def __init__(self) -> None:
        self.baseline = Baseline()
        self.last_good: ProfileData | None = None
        self.suspects: dict[Key, Evidence] = {}  # as of the last window that was judged
        self.confirmed: set[Key] = set()
        self._all_suspected = False
        self._of_new_sizes = 0  # windows in a row
        self._held_back: ProfileData | None = None  # joins the baseline if the next window clears it

    def look_at(
        self, profile: ProfileData, baseline: Sequence[ProfileData], with_clock: bool
    ) -> Judgement | None:
        """Remembers nothing. None if the window cannot be judged."""
        from lt_modprof.regression.comparison import Comparison  # reports do without numpy

        if not baseline or why_not_judged(profile):
            return None
        comparison = Comparison(
            baseline, profile, self.suspects, with_clock, baseline is self.baseline.windows
        )
        confirmed = [each for each in comparison.suspects if self._is_confirmed(each, comparison)]
        unconfirmed = [each for each in comparison.suspects if not self._is_confirmed(each, comparison)]
        return Judgement(comparison, confirmed, unconfirmed, with_clock)

    def remember(self, profile: ProfileData, judgement: Judgement | None, may_join: bool) -> None:
        may_join = may_join and not why_not_judged(profile)
        if judgement is None:
            if may_join:
                self._admit(profile)
            return
        comparison = judgement.comparison
        conditions, suspects = comparison.conditions, comparison.evidence
        confirmed = {change.key for change in judgement.confirmed}
        was_slower = bool(_of_modules(comparison.changes["slower"]) or judgement.spikes)
        self._of_new_sizes = self._of_new_sizes + 1 if conditions.has_new_sizes else 0
        if conditions.doubts:  # nothing is cleared by a window that may hide it
            self.suspects, self.confirmed = self.suspects | suspects, self.confirmed | confirmed
            wait = NEW_SIZES_WAIT if self.confirmed or was_slower else 1
            if may_join and self._of_new_sizes >= wait:
                self._admit(profile, has_new_sizes=True)
            elif may_join and self.baseline.is_disturbed and not (suspects or was_slower):
                self._admit(profile)
            return
        # Recorded steps cannot clear what the clock saw: the slow steps may lie elsewhere in the epoch.
        unseen = {
            key: evidence
            for key, evidence in self.suspects.items()
            if key.quantity in CLOCKED and not judgement.with_clock
        }
        # A quantity of the step, such as the wait for data, can be slow while the modules are not.
        module_again = any(key.module is not None for key in suspects.keys() & self.suspects.keys())
        all_again = conditions.may_all_be_slower and self._all_suspected
        is_repeated = module_again or all_again or bool(confirmed or unseen)
        if self._held_back is not None and not is_repeated:
            self._admit(self._held_back)
        self.suspects, self.confirmed = unseen | suspects, confirmed | (self.confirmed & unseen.keys())
        self._all_suspected, self._held_back = conditions.may_all_be_slower, None
        if may_join and not (is_repeated or was_slower):
            if suspects or self._all_suspected:
                self._held_back = profile
            else:
                self._admit(profile)

    def _is_confirmed(self, change: Change, comparison: "Comparison") -> bool:
        goes_on = change.key in self.confirmed and comparison.evidence[change.key].windows > 1
        return goes_on or change.key in comparison.established

    def _admit(self, profile: ProfileData, has_new_sizes: bool = False) -> None:
        if profile.was_disturbed and self.baseline.windows and not self.baseline.is_disturbed:
            return
        self.last_good = profile
        self.baseline = self.baseline.with_window(profile, has_new_sizes)


def _of_modules(changes: Iterable[Change]) -> list[Change]:
    return [each for each in changes if each.module is not None]


def _worst_pct(changes: Iterable[Change]) -> float:
    return max((each.increase_pct if each.before_ms else FACTOR_FROM_PCT for each in changes), default=0.0)


def why_not_judged(profile: ProfileData) -> str | None:
    """Such a window is neither compared with others, nor are they with it."""
    if profile.has_host_times_only:
        return "They hold no GPU records."
    if profile.lacks_kernels:
        return "They lost GPU records."
    if profile.run.cold or holds_start_up(profile):
        return "They hold start-up work: raise wait."
    return None
