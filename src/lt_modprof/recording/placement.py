"""Learns from each window's clock where the next should lie, so that it stands for training as a whole."""

from dataclasses import replace

import msgspec

from lt_modprof.analysis.step.coverage import is_untypical
from lt_modprof.profiles.schema import ProfileData, Repeat
from lt_modprof.recording.plan import Plan, UpcomingBatches, plan_window
from lt_modprof.recording.timing.rhythm import MIN_CYCLES

_MISSES_BEFORE_FORGETTING = 2  # a noisy clock can hide periodic work once


class Placement:
    """It learns from merged profiles only, so all ranks come to the same plans."""

    def __init__(self) -> None:
        self._repeat: Repeat | None = None
        self._misses = 0
        self._epoch_start = 0  # of the epoch in which `_repeat` was seen
        self._restarts = True  # it follows the batch's index in its epoch, and not the step
        self._typical_offset = 0
        self._origin = 0  # the step that `_typical_offset` counts from: where the schedule began last
        self._this_epoch_start = 0

    def plan(
        self, wanted: Plan, upcoming: UpcomingBatches, step: int, is_extra: bool
    ) -> tuple[Plan, Repeat | None]:
        """`step` is the next batch's number. Also returns the periodic work that is expected."""
        self._this_epoch_start = step - upcoming.index
        repeat = self._repeat
        if repeat and self._restarts:
            repeat = _shifted(repeat, self._this_epoch_start - self._epoch_start)
        if not is_extra:
            self._origin = step
            wanted = replace(wanted, wait=max(wanted.wait, self._typical_offset - wanted.warmup))
        return plan_window(wanted, upcoming, repeat and _shifted(repeat, -step)), repeat

    def learn(self, profile: ProfileData) -> None:
        """Of the window that was planned last."""
        if (clock := profile.clock) is None:
            return
        known, epoch_start = self._repeat, self._this_epoch_start
        if clock.repeat:
            if (
                known
                and known.period == clock.repeat.period
                and (epoch_start - self._epoch_start) % known.period
            ):
                self._restarts = known.steps != clock.repeat.steps
            self._repeat, self._epoch_start, self._misses = clock.repeat, epoch_start, 0
        elif known and clock.steps > MIN_CYCLES * known.period:
            self._misses += 1
            if self._misses == _MISSES_BEFORE_FORGETTING:
                self._repeat = None
        if clock.typical_step is not None and profile.run.reason == "schedule" and is_untypical(profile):
            self._typical_offset = clock.typical_step - self._origin


def _shifted(repeat: Repeat, steps: int) -> Repeat:
    return msgspec.structs.replace(
        repeat, steps=tuple(sorted((each + steps) % repeat.period for each in repeat.steps))
    )
