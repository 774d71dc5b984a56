"""Work off the training thread, and the timers that bound every wait for it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from lt_modprof.errors import describe, warn

_Result = TypeVar("_Result")
IDLE_POLL_S = 0.2


class Background:
    """Runs tasks on daemon threads: an executor's threads would hold up the end of the process."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._problems: deque[str] = deque()

    def start(self, action: str, task: Callable[[], _Result]) -> "Future[_Result | None]":
        """A task that raises gives None, and a warning that we could not `action`."""
        future: Future[_Result | None] = Future()

        def run() -> None:
            result = None
            try:
                with self.noting_failure(action):
                    result = task()
            finally:
                future.set_result(result)

        thread = threading.Thread(target=run, name="lt_modprof", daemon=True)
        thread.start()
        with self._lock:
            self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        return future

    def call(self, action: str, task: Callable[[], _Result], seconds: float) -> _Result | None:
        """The task's result, or None if it takes longer than this."""
        future = self.start(action, task)
        return future.result() if finishes(future, seconds) else None

    def join(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(until - time.monotonic(), 0))

    def note(self, problem: str) -> None:
        """Warnings are left for the training thread, whose filters and handlers the user has set."""
        self._problems.append(problem)

    @contextmanager
    def noting_failure(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(f"could not {action} ({describe(error)}).")

    def tell_problems(self) -> None:
        while self._problems:
            warn(self._problems.popleft())


def finishes(future: "Future[Any]", seconds: float) -> bool:
    return not wait([future], max(seconds, 0)).not_done


class LazyTimer:
    """Time that runs only from when a result is needed. Until then, the work on it may take its time."""

    def __init__(self) -> None:
        self.cancelled = False
        self._since: float | None = None
        self._started = threading.Event()
        self._ended = threading.Event()

    def start(self) -> "LazyTimer":
        if self._since is None:
            self._since = time.monotonic()
            self._started.set()
        return self

    def cancel(self) -> None:
        self.cancelled = True
        self._started.set()
        self._ended.set()

    def passed(self, seconds: float) -> bool:
        return self.cancelled or (self._since is not None and time.monotonic() - self._since > seconds)

    def pause(self, longest_s: float = 1.0, idle_s: float | None = None) -> None:
        """Between two polls: briefly just after the start, and longer as an answer grows less likely."""
        if self._since is None:
            self._started.wait(idle_s or IDLE_POLL_S)
        else:
            self._ended.wait(min(max((time.monotonic() - self._since) / 20, 0.002), longest_s))
