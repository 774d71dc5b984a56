"""How long the training thread may still be kept waiting."""

from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any

from lt_modprof.recording.pipeline.background import LazyTimer, finishes

HURRIED_S = 0.7  # for analyses after an exception or a signal. Writing their files comes on top
SLICE_S = 0.05  # between two looks at whether a signal has come


class Deadline:
    """Far off while training goes well. Once it is hurried, all waits together end with it."""

    def __init__(self, is_interrupted: Callable[[], bool]) -> None:
        self.is_interrupted = is_interrupted
        self._end: float | None = None

    def hurry(self, seconds: float = HURRIED_S) -> None:
        """The first call counts, unless a later one leaves no time at all."""
        if self._end is None or not seconds:
            self._end = monotonic() + seconds

    @property
    def is_hurried(self) -> bool:
        return self._end is not None

    @property
    def has_passed(self) -> bool:
        """A signal ends a wait at once: Lightning saves its emergency checkpoint only after us."""
        if self._end is None:
            return self.is_interrupted()
        return monotonic() >= self._end

    def wait(self, future: "Future[Any]", seconds: float, timer: LazyTimer | None = None) -> bool:
        """Whether the future is done within so many seconds, by `timer` if that runs already."""
        timer = timer or LazyTimer().start()
        while not future.done():
            if timer.passed(seconds) or self.has_passed:
                return False
            finishes(future, SLICE_S)
        return True
