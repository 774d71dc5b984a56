"""Counts what steps pay after a window because CUPTI is still attached. capture/cupti_cost.py weighs it."""

from statistics import median

from lt_modprof.errors import warn_on_failure
from lt_modprof.recording.deadline import Deadline
from lt_modprof.recording.machine import Capture
from lt_modprof.recording.timing.budget import Budget
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.recording.timing.own_work import OwnWork
from lt_modprof.recording.window import Window


class LastingCost:
    def __init__(
        self, clock: StepClock, budget: Budget | None, capture: Capture, own_work: OwnWork, deadline: Deadline
    ) -> None:
        """`budget` is None unless the clock's steps are its training."""
        self._clock = clock
        self._budget = budget
        self._capture = capture
        self._own_work = own_work
        self._deadline = deadline
        self._unweighed: Window | None = None
        self._cost_ms = 0.0  # of each step
        self._counted_steps = 0
        self._untaken_ms = 0.0

    def window_ended(self, window: Window) -> None:
        self._count()
        self._unweighed = window if self._clock.gpu else None

    def update(self) -> None:
        """Call after a step, at least now and then. Any stage's window may have led to detaching."""
        window = self._unweighed
        if window is not None and window.own.done() and not self._deadline.has_passed:
            self._unweighed = None
            with self._own_work.on(window), warn_on_failure("detach CUPTI"):
                self._weigh(window)
        if self._cost_ms:
            self._count()
            if not self._capture.has_lasting_cost():
                self._cost_ms = 0.0

    def take_ms(self) -> float:
        """The cost since the last call."""
        self._count()
        ms, self._untaken_ms = self._untaken_ms, 0.0
        return ms

    def _weigh(self, window: Window) -> None:
        profile = window.own_profile
        steps_ms = self._clock.last_steps_ms()
        if not steps_ms:
            steps_ms = [profile.totals.wall_ms if profile else 0.0]
        cost_ms = self._capture.weigh_lasting_cost(profile, median(steps_ms))
        if cost_ms is not None:
            self._cost_ms = cost_ms

    def _count(self) -> None:
        """Charges the steps since the last call."""
        ms = self._cost_ms * (self._clock.count - self._counted_steps)
        self._counted_steps = self._clock.count
        self._untaken_ms += ms
        if self._budget and ms:  # apart from the windows' cost, since fewer windows would not lower it
            self._budget.activity("profiler", "CUPTI").seconds += ms / 1e3
