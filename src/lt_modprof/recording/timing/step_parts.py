"""Follows the fetching and the preparing of a batch, for the clock, the budget and an open window."""

from lt_modprof.recording.machine import Capture
from lt_modprof.recording.timing.budget import Budget
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.trace.names import FETCH_RANGE, PREPARE_PREFIX


class StepParts:
    def __init__(self, clock: StepClock, budget: Budget | None, capture: Capture) -> None:
        """`budget` is None unless the clock's steps are its training."""
        self.in_batch = False
        self._clock = clock
        self._budget = budget
        self._capture = capture
        self._fetches: list[object] = []  # their ranges. A dataset may have a loader of its own
        self._preparations: list[object] = []  # one of the user's methods may call another

    def begin_fetch(self) -> None:
        if self._fetches:
            self._fetches.append(None)
            return
        if self._budget:
            self._budget.fetch_began()
        if self._preparations:  # a fetch inside a preparation still counts as a fetch
            self._clock.end_preparation()
        self._clock.begin_fetch()
        self._fetches.append(self._capture.begin_range(FETCH_RANGE))

    def end_fetch(self, batch: object, batch_sampler: object) -> None:
        if not self._fetches:
            return
        self._capture.end_range(self._fetches.pop())
        if self._fetches:
            return
        self._clock.end_fetch()
        if self._preparations:
            self._clock.begin_preparation()
        if self._budget:
            self._budget.end(self._budget.data)
        if batch is not None:
            self.note_batch(batch, batch_sampler)

    def begin_preparation(self, method: str) -> None:
        if not self._preparations:
            self._clock.begin_preparation()
        self._preparations.append(self._capture.begin_range(PREPARE_PREFIX + method))

    def end_preparation(self) -> None:
        if not self._preparations:
            return
        self._capture.end_range(self._preparations.pop())
        if not self._preparations:
            self._clock.end_preparation()

    def begin_batch(self) -> None:
        if self._budget:
            self._budget.step_began()

    def note_batch(self, batch: object, batch_sampler: object) -> None:
        self.in_batch = True
        size = self._capture.note_batch(batch, batch_sampler)
        if size:
            self._clock.note_batch(size)

    def end_batch(self) -> None:
        self.in_batch = False
        if self._budget:
            self._budget.step_ended()
