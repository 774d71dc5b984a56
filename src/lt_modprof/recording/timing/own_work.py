"""Keeps our own work off the step clock, and charges it to a window and to the budget."""

from collections.abc import Iterator
from contextlib import contextmanager

from lt_modprof.recording.machine import Capture
from lt_modprof.recording.timing.budget import Budget
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.recording.timing.overhead import Stopwatch
from lt_modprof.recording.window import Window


class OwnWork:
    def __init__(self, clock: StepClock, budget: Budget, capture: Capture) -> None:
        self._clock = clock
        self._budget = budget
        self._capture = capture

    @contextmanager
    def on(self, window: Window) -> Iterator[None]:
        """A wait for the user's own kernels is no cost of ours."""
        stopwatch = Stopwatch(self._budget.now)
        earlier_backlog_ms = self._capture.backlog_ms
        with self.between_steps():
            yield
        window.own_ms += stopwatch.read_ms(foreign_ms=self._capture.backlog_ms - earlier_backlog_ms)

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """The running step begins anew afterwards."""
        with self._budget.profiler:
            yield
        if self._clock.running:
            self._clock.start()

    def profiler_opened(self) -> None:
        self._budget.marks_everything = True
        self._clock.gpu = self._capture.gpu  # a plain loop may have moved its model since the start

    def profiler_closed(self) -> None:
        self._budget.marks_everything = False

    def emptied_the_gpus_queue(self) -> None:
        """The next step then lacks its overlap with the one before."""
        self._clock.ignore_next = self._clock.gpu is not None
