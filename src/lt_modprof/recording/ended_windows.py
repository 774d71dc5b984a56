"""The windows that have ended and are not published yet, and the timing that each is published with."""

from collections import deque
from collections.abc import Callable, Iterator

from lt_modprof.profiles.schema import Clock, ProfileData
from lt_modprof.recording.distributed.ranks import SHORT_WAIT_S, Timing
from lt_modprof.recording.machine import Capture
from lt_modprof.recording.pipeline.background import finishes
from lt_modprof.recording.pipeline.window_pipeline import Pipeline
from lt_modprof.recording.timing.budget import Budget
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.recording.timing.lasting_cost import LastingCost
from lt_modprof.recording.timing.overhead import stretch_ms
from lt_modprof.recording.window import State, Window

_MAX_PENDING = 16  # on a rank whose epochs end far ahead of the recording ranks'


class EndedWindows:
    """A window is ready once it is due, analysed and merged, and the ranks have agreed on its timing."""

    def __init__(
        self,
        pipeline: Pipeline,
        capture: Capture,
        clock: StepClock,
        lasting_cost: LastingCost,
        budget: Budget | None,
        clock_so_far: Callable[[], Clock | None],
    ) -> None:
        """`budget` is None unless these windows' steps are its training."""
        self.pending: deque[Window] = deque()
        self._pipeline = pipeline
        self._capture = capture
        self._clock = clock
        self._lasting_cost = lasting_cost
        self._budget = budget
        self._clock_so_far = clock_so_far

    def add(self, window: Window) -> None:
        window.since_end.start()
        self.pending.append(window)
        self._lasting_cost.window_ended(window)

    def count_lasting_cost(self) -> None:
        self._lasting_cost.update()

    def mark_due(self, reset_clock: bool) -> None:
        """The steps since the last reset make up the clock of every window that has ended."""
        ended = [window for window in self.pending if window.state is State.ENDED]
        if not ended:
            return
        clock = self._clock_so_far()
        if reset_clock:
            self._clock.reset()
        for window in ended:
            window.move_to(State.DUE)
            window.clock = clock
            window.lasting_ms = self._lasting_cost.take_ms()
            window.since_needed.start()
            if self._budget:
                self._budget.profiler.seconds += _stretch_ms(window, clock) / 1e3

    def wait_for(self, window: Window) -> ProfileData | None:
        """Its merged profile, if that comes within a bounded time."""
        self._pipeline.wait_for(window)
        return window.merged_profile

    def wait_for_all(self) -> None:
        for window in self.pending:
            if not self._pipeline.wait_for(window):
                return

    def take(self, wait: bool) -> Iterator[Window]:
        """Those that are ready or dropped, oldest first. With `wait`, none stays for want of its timing."""
        pending = self.pending
        while len(pending) > _MAX_PENDING:
            yield self._drop_oldest()
        while pending and pending[0].state is State.DUE and any(each.merged.done() for each in pending):
            window = pending[0]
            if not window.merged.done():  # the other ranks have gone on to a later one
                yield self._drop_oldest()
                continue
            if window.agreed_timing is None:
                window.agreed_timing = self._pipeline.agree_on(window.label, self.own_timing(window))
            if wait:
                finishes(window.agreed_timing, SHORT_WAIT_S)
            elif not window.agreed_timing.done():
                return
            window.move_to(State.READY)
            self._pipeline.background.tell_problems()
            yield pending.popleft()
        self._pipeline.background.tell_problems()

    def drop_all(self) -> Iterator[Window]:
        while self.pending:
            yield self._drop_oldest()

    def own_timing(self, window: Window) -> Timing:
        """This rank's. It has no clock before the window is due."""
        return self._timing(window, window.clock)

    def timing_so_far(self, window: Window) -> Timing:
        """This rank's, for a look at a window that may not be due yet."""
        return self._timing(window, window.clock or self._clock_so_far())

    def agreed_timing_so_far(self, window: Window, step: int) -> Timing:
        """For a look that all ranks take at this step."""
        own = self.timing_so_far(window)
        agreed = self._pipeline.agree_on(f"{window.label}/{step}", own)
        if not finishes(agreed, SHORT_WAIT_S):
            return own
        return agreed.result() or own

    def _timing(self, window: Window, clock: Clock | None) -> Timing:
        """The overhead is our own calls, and how much longer we made the steps."""
        overhead_ms = window.own_ms + _stretch_ms(window, clock) + window.lasting_ms
        return Timing(clock, overhead_ms, self._capture.recompiles(), self._capture.peak_memory_bytes())

    def _drop_oldest(self) -> Window:
        window = self.pending.popleft()
        window.move_to(State.DROPPED)
        window.since_needed.cancel()
        return window


def _stretch_ms(window: Window, clock: Clock | None) -> float:
    if clock is None:
        return 0.0
    return stretch_ms(window.profiled_ms, len(window.stepped), clock.wall_ms, window.own_ms)
