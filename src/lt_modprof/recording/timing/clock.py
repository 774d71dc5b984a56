"""Times every step, and never waits for the GPU.

The host may run many steps ahead of a GPU. So there a step lasts from one mark in the GPU's queue to
the next, and its length is read once the GPU has passed both.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from lt_modprof.profiles.schema import BatchSize, Clock
from lt_modprof.recording.timing.stretch import Sample, Stretch

if TYPE_CHECKING:
    from lt_modprof.capture.gpu_stream import GpuStream, Mark

RECENT_STEPS = 20
_KEPT_STEPS = 256


class _Marks(Struct):
    """Of one step on a GPU."""

    start: Mark
    # Fetches during which the queue ran empty: the mark at the end of each, and its length on the host.
    partly_waited: tuple[tuple[Mark, float], ...] = ()
    preparations: tuple[tuple[Mark, Mark], ...] = ()


class _Queued(Struct):
    """A step that has ended on the host."""

    step: Sample
    marks: _Marks
    end: Mark
    target: Stretch | list[float]


class StepClock:
    """`start`, then `lap` at the end of each step, and `stop` before anything that is no step."""

    def __init__(self, now: Callable[[], float], gpu: GpuStream | None = None) -> None:
        self._now = now
        self.gpu = gpu
        self.recent: deque[Sample] = deque(maxlen=_KEPT_STEPS)  # any thread may copy it, with `list`
        self.count = 0  # of all samples so far
        self.ignore_next = True  # the first step of a run or an epoch pays for start-up
        self.running = False
        self.began = 0.0  # the running step, on the host
        self.sees_fetches = False
        self._stretch = Stretch()
        self._step = Sample()
        self._marks: _Marks | None = None
        self._queued: deque[_Queued] = deque()
        self._spent: Mark | None = None
        self._fetch_began = 0.0
        self._gpu_was_idle = True
        self._preparation_began: tuple[Sample, float, _Marks | None, Mark | None] | None = None
        self._sees_preparation = False

    @property
    def queued_steps(self) -> int:
        """That have ended on the host, and not on the GPU as far as is known."""
        return len(self._queued)

    def last_steps_ms(self) -> list[float]:
        return [each.wall_ms for each in list(self.recent)[-RECENT_STEPS:]]

    def most_queued_ms(self) -> float:
        """How much work the GPU may have had left when the last step ended, and the next one's."""
        return (self.queued_steps + 1) * max(self.last_steps_ms(), default=0.0)

    def is_capturing(self) -> bool:
        return self.gpu is not None and self.gpu.is_capturing()

    def start(self) -> None:
        gpu = self.gpu
        self.running, self.began, self._step = True, self._now(), Sample()
        self._marks = None
        if gpu is not None and not gpu.is_capturing():
            spent, self._spent = self._spent, None
            self._marks = _Marks(gpu.mark(spent))

    def stop(self) -> None:
        self.running = False

    def reset(self, since: int | None = None) -> None:
        """Later summaries hold only the steps that end from now on, and the recent ones from `since` on."""
        if since is None:
            self._stretch = Stretch()
            return
        self._stretch = Stretch(each for each in self.recent if each.number >= since)
        self._redirect_queued(self._stretch)

    def forget_since(self, step: int) -> None:
        """The next summary is of the steps before this one."""
        self._read_finished_steps()
        self._stretch.forget_since(step)
        self._redirect_queued(Stretch())

    def begin_fetch(self) -> None:
        gpu = self.gpu
        self._gpu_was_idle = gpu is None or gpu.is_capturing() or gpu.is_empty()
        self._fetch_began = self._now()

    def end_fetch(self) -> None:
        """A wait for data counts only as far as the GPU had nothing to do."""
        self.sees_fetches = True
        if not self.running:
            return
        waited_ms = (self._now() - self._fetch_began) * 1e3
        if self.gpu is None or self._gpu_was_idle:
            self._step.data_wait_ms += waited_ms
        elif self._marks is not None and self.gpu.is_empty():
            self._marks.partly_waited += ((self.gpu.mark(), waited_ms),)

    def begin_preparation(self) -> None:
        """On a GPU it lasts from mark to mark: its own kernels, and the time that the GPU waits for it."""
        if self.running and not self.is_capturing():
            mark = self.gpu.mark() if self.gpu else None
            self._preparation_began = self._step, self._now(), self._marks, mark

    def end_preparation(self) -> None:
        self._sees_preparation = True
        began, self._preparation_began = self._preparation_began, None
        if began is None or self.is_capturing():
            return
        step, time, marks, mark = began
        if self.gpu is None or mark is None:
            step.preparation_ms += (self._now() - time) * 1e3
        elif marks is not None:
            marks.preparations += ((mark, self.gpu.mark()),)

    def note_batch(self, size: BatchSize) -> None:
        if self.running:
            self._step.size = size.plus(self._step.size)

    def lap(self, number: int, profiled_ms: list[float] | None = None) -> None:
        """End this step and begin the next. A profiled step's length goes only into the given list."""
        step, marks, began = self._step, self._marks, self.began
        is_kept = self.running and (profiled_ms is not None or not self.ignore_next)
        self.start()
        self.ignore_next = False
        if not is_kept:
            return
        step.number = number
        target = self._stretch if profiled_ms is None else profiled_ms
        if self._marks is None:
            step.wall_ms = (self.began - began) * 1e3
            self._keep(step, target)
        elif marks is not None:
            self._queued.append(_Queued(step, marks, self._marks.start, target))
            self._read_queue()

    def summary(self, cycle: int = 1, active: int = 3) -> Clock | None:
        """Of the steps since the last reset. `active` is the length of a window."""
        self._read_finished_steps()
        return self._stretch.typical_step(cycle, active, self.sees_fetches, self._sees_preparation)

    def _redirect_queued(self, stretch: Stretch) -> None:
        for each in self._queued:
            if isinstance(each.target, Stretch):
                each.target = stretch

    def _read_finished_steps(self) -> None:
        if self._queued and not self.is_capturing():
            self._read_queue()

    def _read_queue(self) -> None:
        """Not while a graph is captured."""
        while self._queued and self._queued[0].end.query():
            queued = self._queued.popleft()
            step, marks, start = queued.step, queued.marks, queued.marks.start
            # The loop may have changed streams, and then the marks need not be passed in order.
            if not start.query():
                continue
            if marks.partly_waited:
                if not all(mark.query() for mark, _ in marks.partly_waited):
                    continue
                step.data_wait_ms += sum(
                    min(ms, start.elapsed_time(mark)) for mark, ms in marks.partly_waited
                )
            if marks.preparations:
                if not all(mark.query() for pair in marks.preparations for mark in pair):
                    continue
                step.preparation_ms = sum(max(a.elapsed_time(b), 0.0) for a, b in marks.preparations)
            step.wall_ms = start.elapsed_time(queued.end)
            self._spent = start  # the step that it ended was read before this one
            step.data_wait_ms = min(step.data_wait_ms, step.wall_ms)
            if step.wall_ms > 0:
                self._keep(step, queued.target)

    def _keep(self, step: Sample, target: Stretch | list[float]) -> None:
        if isinstance(target, list):
            target.append(step.wall_ms)
            return
        target.new.append(step)
        self.recent.append(step)
        self.count += 1
        if self.count % _KEPT_STEPS == 0:
            target.fold()
