"""Follows a run window by window: a slowdown counts once a second window has confirmed it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lt_modprof.regression.baseline import Baseline
from lt_modprof.regression.busy import has_host_times_only, was_busy
from lt_modprof.regression.changes import Change, Key
from lt_modprof.regression.evidence import Evidence
from lt_modprof.schema import ProfileData

if TYPE_CHECKING:
    from lt_modprof.regression.comparison import Comparison


@dataclass(frozen=True)
class Judgement:
    comparison: "Comparison"
    confirmed: list[Change]
    unconfirmed: list[Change]  # suspects, for the next window to confirm or clear
    is_open: bool  # it would be wrong to say that no module is slower

    @property
    def culprits(self) -> list[Change]:
        return self.comparison.tree.culprits(each for each in self.confirmed if each.module is not None)


class Judge:
    """It replaces its collections instead of changing them, so that a shallow copy can try a window out."""

    def __init__(self) -> None:
        self.baseline = Baseline()
        self.last_good: ProfileData | None = None
        self.suspects: dict[Key, Evidence] = {}  # as of the last window that was judged
        self.confirmed: set[Key] = set()
        self._all_suspected = False
        self._held_back: ProfileData | None = None  # joins the baseline if the next window clears it

    def look_at(
        self, profile: ProfileData, baseline: Sequence[ProfileData], with_clock: bool
    ) -> Judgement | None:
        """Remembers nothing. None if the window cannot be judged."""
        from lt_modprof.regression.comparison import Comparison  # reports do without numpy

        if not baseline or not _is_steady(profile):
            return None
        comparison = Comparison(baseline, profile, self.suspects, with_clock)
        conditions = comparison.conditions
        confirmed = [each for each in comparison.suspects if self._is_confirmed(each, comparison)]
        unconfirmed = [each for each in comparison.suspects if not self._is_confirmed(each, comparison)]
        modules = (each for each in unconfirmed if each.module is not None)
        awaited = any(each.significant or comparison.evidence[each.key].windows > 1 for each in modules)
        is_open = awaited or conditions.may_all_be_slower or bool(conditions.doubts)
        return Judgement(comparison, confirmed, unconfirmed, is_open)

    def remember(self, profile: ProfileData, judgement: Judgement | None, may_join: bool) -> None:
        may_join = may_join and not why_no_baseline(profile)
        if judgement is None:
            if may_join:
                self._admit(profile)
            return
        conditions = judgement.comparison.conditions
        suspects = judgement.comparison.evidence
        confirmed = {change.key for change in judgement.confirmed}
        if conditions.doubts:  # nothing is cleared by a window that may hide it
            self.suspects, self.confirmed = self.suspects | suspects, self.confirmed | confirmed
            if may_join and conditions.has_new_sizes and not self.confirmed:
                self._admit(profile, has_new_sizes=True)
            return
        # A quantity of the step, such as the wait for data, can be slow while the modules are not.
        is_repeated = any(key.module is not None for key in suspects.keys() & self.suspects.keys())
        is_repeated |= bool(confirmed) or (conditions.may_all_be_slower and self._all_suspected)
        if self._held_back is not None and not is_repeated:
            self._admit(self._held_back)
        self.suspects, self.confirmed, self._held_back = suspects, confirmed, None
        self._all_suspected = conditions.may_all_be_slower
        was_slower = any(each.module is not None for each in judgement.comparison.changes["slower"])
        if may_join and not (is_repeated or was_slower):
            if suspects or self._all_suspected:
                self._held_back = profile
            else:
                self._admit(profile)

    def _is_confirmed(self, change: Change, comparison: "Comparison") -> bool:
        goes_on = change.key in self.confirmed and comparison.evidence[change.key].windows > 1
        return goes_on or change.key in comparison.established

    def _admit(self, profile: ProfileData, has_new_sizes: bool = False) -> None:
        self.last_good = profile
        self.baseline = self.baseline.with_window(profile, has_new_sizes)


def _is_steady(profile: ProfileData) -> bool:
    is_cold = profile.run.cold or any(finding.code == "cold-step" for finding in profile.findings)
    return not (is_cold or profile.lacks_kernels or has_host_times_only(profile))


def why_no_baseline(profile: ProfileData) -> list[str]:
    """Why other windows cannot be compared with this one, if that is so."""
    if has_host_times_only(profile):
        return ["They hold no GPU records."]
    if not _is_steady(profile):
        return ["They lost GPU records." if profile.lacks_kernels else "They hold start-up work: raise wait."]
    return ["The machine is too busy."] if was_busy(profile) else []
