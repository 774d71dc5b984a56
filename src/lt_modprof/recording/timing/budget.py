"""Where the whole run's wall time goes. Whatever no other activity claims is training.

On a GPU the host may be far ahead, so that an activity costs nothing, or seems to cost what earlier kernels
take. There it costs the time between two marks in the GPU's queue: its own kernels, and the idle time that
it causes. Marks take some microseconds, so a quick activity gets them only now and then.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep
from typing import TYPE_CHECKING, get_args

from lt_modprof.profiles.schema import BudgetKind, BudgetRow
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.reporters.metrics import BUDGET_PREFIX

if TYPE_CHECKING:
    from lt_modprof.capture.gpu_stream import Mark

_SLOW_S = 0.0005
_IDLE_MARK_S = 0.05
_MARKED_CALLS = 3  # at first, and at least so many after a slow one
_SLOW_S_PER_MARKED_CALL = 0.002  # so the marks cost about a hundredth of the call that they look out for


@dataclass(eq=False, slots=True)
class Activity:
    """Use it in `with`. Activities inside it are not counted as its own."""

    budget: Budget
    kind: BudgetKind
    name: str
    seconds: float = 0.0
    marked_calls: int = _MARKED_CALLS  # it gets marks until the GPU has shown so many calls to be quick
    share: float = 1.0  # of its host time that the last marked call cost the GPU

    def was_slow(self, seconds: float) -> None:
        """It may be so again, as a callback is that works in every tenth step. Our windows are foreseen."""
        calls = 0 if self.kind == "profiler" else int(seconds / _SLOW_S_PER_MARKED_CALL)
        self.marked_calls = max(self.marked_calls, _MARKED_CALLS, calls)

    def __enter__(self) -> None:
        self.budget.begin(self)

    def __exit__(self, *exception: object) -> None:
        self.budget.end(self)


class Budget:
    def __init__(self, now: Callable[[], float], began: float | None = None) -> None:
        self.now = now
        self.clock = StepClock(now)  # the recorder puts its own here
        self.marks_everything = False  # in a window, to notice a quick activity that queues long kernels
        self.steps = self._worker_starts = 0
        self.is_resumed = False  # the run had steps before this budget began
        self.began = began or now()
        # Of other activities, what we caused: a logger takes our metrics, a step waits for rank 0's export.
        self.caused_seconds = 0.0
        self._activities: dict[tuple[BudgetKind, str], Activity] = {}
        self._open: list[tuple[Activity, float, Mark | None]] = []
        self._queued: deque[tuple[Activity, Activity, float, Mark, Mark]] = deque()
        self._stalls: deque[tuple[Activity, float]] = deque()
        self._logged: Counter[str] = Counter()
        self._unseen = {"data"}  # kinds of which nothing has told, so that their time is unknown
        self.train = self.phase = self.activity("train")
        self.data, self.profiler = self.activity("data"), self.activity("profiler")
        self.worker_start = self.activity("start_up", "worker start")
        self.compilation = self.activity("start_up", "compilation")
        self._first_step = self.activity("start_up", "first step")
        self.setup = self.phase = self.activity("start_up", "setup")
        self._open.append((self.setup, self.began, None))

    @property
    def own_seconds(self) -> float:
        """What the run would have been spared without us, as far as it is known by now."""
        return self.profiler.seconds + self.caused_seconds

    def activity(self, kind: BudgetKind, name: str = "") -> Activity:
        if (kind, name) not in self._activities:
            self._activities[kind, name] = Activity(self, kind, name)
        return self._activities[kind, name]

    def running_activity(self) -> Activity:
        """Any thread may ask."""
        return next((activity for activity, _, _ in self._open[-1:]), self.train)

    def book_stall(self, activity: Activity, seconds: float) -> None:
        """So much of the activity's time was without progress. Any thread may call it."""
        self._stalls.append((activity, seconds))

    def switch(self, phase: Activity) -> None:
        """Ends all that is open. The run is in this phase until the next switch."""
        if self._open:
            self.end(self._open[0][0], outermost=True)
        self.phase = phase
        if phase is self.worker_start:
            self._worker_starts += 1
        if phase is not self.train:
            self.begin_rare(phase)

    def leave_epoch(self) -> None:
        """Its batches have run."""
        if self.phase.kind != "other":
            self.switch(self.activity("other"))

    def begin_rare(self, activity: Activity) -> None:
        """Always gets marks, since any call may meet the GPU's backlog."""
        activity.marked_calls = _MARKED_CALLS
        self.begin(activity)

    def fetch_began(self) -> None:
        """Waiting for the first batch of new workers is part of their start."""
        self._unseen.discard("data")
        if self.phase is not self.worker_start:
            self.step_began()
            self.begin(self.data)

    def step_began(self) -> None:
        phase = self.train if self.steps else self._first_step
        if self.phase is not phase:
            self.switch(phase)

    def step_ended(self) -> None:
        self.steps += 1
        if self.phase is not self.train:
            self.switch(self.train)

    def begin(self, activity: Activity) -> None:
        is_marked = self.clock.gpu is not None and (activity.marked_calls or self.marks_everything)
        self._open.append((activity, self.now(), self._mark(activity) if is_marked else None))

    def end(self, activity: Activity, outermost: bool = False) -> None:
        """Also ends what was begun inside it. Does nothing if a switch has ended it."""
        opened = self._open
        if outermost or not opened or opened[-1][0] is not activity:
            places = [place for place, each in enumerate(opened) if each[0] is activity]
            if not places:
                return
            while len(opened) - 1 > places[0 if outermost else -1]:
                self.end(opened[-1][0])
        _, began, start = opened.pop()
        seconds, around = self.now() - began, opened[-1][0] if opened else self.train
        if self.clock.gpu is not None and activity is not self.compilation:
            if start is not None and (finish := self._mark(activity)) is not None:
                self._queued.append((activity, around, seconds, start, finish))
                with suppress(RuntimeError):  # as in `_mark`
                    self._read_finished()
                return
            if seconds < _SLOW_S:
                seconds *= activity.share
            else:  # unforeseen, so leave out all that it may have spent waiting for earlier kernels
                activity.was_slow(seconds)
                seconds = max(seconds - self.clock.most_queued_ms() / 1e3, 0.0)
        self._charge(activity, around, seconds)

    def rows(self) -> tuple[BudgetRow, ...]:
        """The run so far, the largest part first."""
        self._read_finished()
        while self._stalls:
            self._charge(self.activity("other", "stalls"), *self._stalls.popleft())
        now, around = self.now(), self.train
        seconds = {activity: activity.seconds for activity in self._activities.values()}
        for activity, began, start in self._open:
            so_far = now - began if start is None else self._seconds_since(start, now - began)
            seconds[activity] += so_far
            seconds[around] -= so_far
            around = activity
        # Below zero only while the GPU has passed an inner activity's marks and not yet the outer one's.
        claimed = {
            activity: value for activity, value in seconds.items() if value > 0 and activity is not self.train
        }
        scale = min((now - self.began) / (sum(claimed.values()) or 1), 1.0)
        seconds = {activity: value * scale for activity, value in claimed.items()}
        train = max(now - self.began - sum(seconds.values()), 0.0)
        if self._first_step in seconds:  # only what it took beyond a usual step is start-up
            usual = min(
                train / (self.steps - 1) if self.steps > 1 else float("inf"), seconds[self._first_step]
            )
            seconds[self._first_step] -= usual
            train += usual
        return tuple(
            BudgetRow(
                kind=activity.kind,
                name=activity.name,
                seconds=round(value, 6),
                starts=self._worker_starts if activity is self.worker_start else None,
            )
            for activity, value in sorted((seconds | {self.train: train}).items(), key=lambda item: -item[1])
            if round(value, 6) > 0
        )

    def take_metrics(self, peek: bool = False) -> dict[str, float]:
        """Each kind's seconds since the last call that did not only `peek`."""
        totals: Counter[str] = Counter()
        for row in self.rows():
            totals[row.kind] += row.seconds  # type: ignore[assignment]
        since = totals - self._logged
        if not peek:
            self._logged |= totals
        return {
            f"{BUDGET_PREFIX}{kind}_s": float(since[kind])
            for kind in get_args(BudgetKind)
            if kind not in self._unseen
        }

    def _charge(self, activity: Activity, around: Activity, seconds: float) -> None:
        activity.seconds += seconds
        around.seconds -= seconds
        if around is self.profiler and activity is not around:
            self.caused_seconds += seconds

    def _mark(self, activity: Activity) -> Mark | None:
        gpu = self.clock.gpu
        try:
            return None if gpu is None or activity is self.compilation or gpu.is_capturing() else gpu.mark()
        except RuntimeError:  # after a device-side assert every call fails, and `on_exception` must still run
            return None

    def _seconds_since(self, start: Mark, host_s: float) -> float:
        gpu = self.clock.gpu
        if gpu is None or gpu.is_capturing():
            return host_s
        if not start.query():
            return 0.0
        if gpu.is_empty():  # so it passes a new mark at once
            now, deadline = gpu.mark(), monotonic() + _IDLE_MARK_S
            while not (is_passed := now.query()) and monotonic() < deadline:
                sleep(0)
            if is_passed:
                return min(start.elapsed_time(now) / 1e3, host_s)
        return host_s

    def _read_finished(self) -> None:
        while self._queued and not self.clock.is_capturing() and all(m.query() for m in self._queued[0][3:]):
            activity, around, host_s, start, finish = self._queued.popleft()
            seconds = max(start.elapsed_time(finish) / 1e3, 0.0)
            self._charge(activity, around, seconds)
            activity.share = min(seconds / host_s, 1.0) if host_s else 1.0
            activity.marked_calls = max(activity.marked_calls - 1, 0)
            if max(seconds, host_s) >= _SLOW_S:
                activity.was_slow(max(seconds, host_s))
