"""The windows that later ones are compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

from lt_modprof.analysis.step.coverage import misses_repeat
from lt_modprof.profiles.merging import without_details
from lt_modprof.profiles.schema import ProfileData

# The first windows, and not the latest: a slow creep must not become the norm.
ENOUGH_WINDOWS, ENOUGH_STEPS = 3, 24
MAX_WINDOWS = 12  # with those that bring new batch sizes


@dataclass(frozen=True)
class Baseline:
    windows: Sequence[ProfileData] = ()

    @property
    def is_disturbed(self) -> bool:
        return any(each.was_disturbed for each in self.windows)

    def with_window(self, profile: ProfileData, has_new_sizes: bool = False) -> "Baseline":
        """The window must be known not to be slower than those before."""
        kept = [*self.windows, without_details(profile)]
        if all(each.was_disturbed for each in kept):  # one still shows a change beyond its waits
            return Baseline([min(kept, key=lambda each: each.core_wait_ms)])
        # Windows that say less make way for those that say more.
        for is_better, needed in ((_is_calm, 1), (_covers_repeat, 1), (_has_facts, ENOUGH_WINDOWS)):
            if sum(map(is_better, kept)) >= needed:
                kept = list(filter(is_better, kept))
        like = [each for each in kept[:-1] if _has_facts(each) == _has_facts(profile)]
        is_full = len(like) >= ENOUGH_WINDOWS and sum(each.steps for each in like) >= ENOUGH_STEPS
        if len(like) >= MAX_WINDOWS and has_new_sizes:
            del kept[ENOUGH_WINDOWS]  # sizes that keep growing: keep the first and the latest
        return Baseline(kept) if has_new_sizes or (len(like) < MAX_WINDOWS and not is_full) else self


def _is_calm(profile: ProfileData) -> bool:
    return not profile.was_disturbed


def _covers_repeat(profile: ProfileData) -> bool:
    return not misses_repeat(profile)


def _has_facts(profile: ProfileData) -> bool:
    """Without them, no comparison can allow for the batches' sizes."""
    return any(row.batch or row.host for row in profile.step_rows)
