"""Times every step, and never waits for the GPU.

The host may run many steps ahead of a GPU. So there a step lasts from one mark in the GPU's queue to
the next, and its length is read once the GPU has passed both.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import lcm
from statistics import fmean, median, quantiles
from typing import TYPE_CHECKING, NamedTuple

from lt_modprof.profiles.schema import BatchSize, Clock
from lt_modprof.recording.timing.rhythm import TimedStep, find_repeat, find_typical_step

if TYPE_CHECKING:
    from lt_modprof.capture.gpu_stream import GpuStream, Mark

RECENT_STEPS = 20
_MAX_SAMPLES = 4096


class Sample(NamedTuple):
    wall_ms: float
    data_wait_ms: float
    preparation_ms: float = 0.0


class _Samples:
    """The steps of one stretch of training, in bounded memory: an epoch may be endless."""

    def __init__(self) -> None:
        self.means: list[Sample] = []  # each of `stride` steps
        self.stride = 1
        self.rest = (0, 0.0, 0.0, 0.0)  # the count and sums of the steps since
        self.first_steps: list[TimedStep] = []
        self.sized_steps, self.elements, self.samples, self.tokens = 0, 0.0, 0.0, 0.0

    def add(self, sample: Sample, step: _Step) -> None:
        size = step.size
        if len(self.first_steps) < _MAX_SAMPLES:
            self.first_steps.append((step.number, sample[0] - sample[1], size.elements if size else None))
        if size:
            self.sized_steps += 1
            self.elements += size.elements
            self.samples += size.samples
            self.tokens += size.tokens or 0.0
        if self.stride > 1:
            count, wall, wait, preparation = self.rest
            count, wall, wait, preparation = (
                count + 1,
                wall + sample[0],
                wait + sample[1],
                preparation + sample[2],
            )
            if count < self.stride:
                self.rest = count, wall, wait, preparation
                return
            sample = Sample(wall / count, wait / count, preparation / count)
            self.rest = (0, 0.0, 0.0, 0.0)
        self.means.append(sample)
        if len(self.means) == _MAX_SAMPLES:
            self.means = _block_means(self.means, 2)
            self.stride *= 2

    def per_batch(self, total: float) -> float | None:
        return total / self.sized_steps if total else None


@dataclass(slots=True)
class _Step:
    began: float
    start: Mark | None
    number: int = 0
    size: BatchSize | None = None
    waited_ms: float = 0.0  # for data, with the GPU's queue empty throughout
    # Fetches during which the queue ran empty: the mark at the end of each, and its length on the host.
    partly_waited: tuple[tuple[Mark, float], ...] = ()
    prepared_ms: float = 0.0  # on a CPU
    preparations: tuple[tuple[Mark, Mark], ...] = ()  # on a GPU


class StepClock:
    """`start`, then `lap` at the end of each step, and `stop` before anything that is no step."""

    def __init__(self, now: Callable[[], float], gpu: GpuStream | None = None) -> None:
        self._now = now
        self.gpu = gpu
        self.recent: deque[Sample] = deque(maxlen=RECENT_STEPS)
        self.count = 0  # of all samples so far
        self.ignore_next = True  # the first step of a run or an epoch pays for start-up
        self._samples = _Samples()
        self._step: _Step | None = None
        self._queued: deque[tuple[_Step, Mark, _Samples | list[float]]] = deque()
        self._fetch_began = 0.0
        self._gpu_was_idle = True
        self._sees_fetches = False
        self._preparation_began: tuple[_Step, float, Mark | None] | None = None
        self._sees_preparation = False

    @property
    def running(self) -> bool:
        return self._step is not None

    def most_queued_ms(self) -> float:
        """How much work the GPU may have had left when the last step ended, and the next one's."""
        return (len(self._queued) + 1) * max((each.wall_ms for each in self.recent), default=0.0)

    def is_capturing(self) -> bool:
        return self.gpu is not None and self.gpu.is_capturing()

    def start(self) -> None:
        self._step = _Step(self._now(), self.gpu.mark() if self.gpu and not self.is_capturing() else None)

    def stop(self) -> None:
        self._step = None

    def reset(self) -> None:
        """Later summaries hold only the steps that end from now on."""
        self._samples = _Samples()

    def begin_fetch(self) -> None:
        self._gpu_was_idle = self.gpu is None or self.is_capturing() or self.gpu.is_empty()
        self._fetch_began = self._now()

    def end_fetch(self) -> None:
        """A wait for data counts only as far as the GPU had nothing to do."""
        self._sees_fetches = True
        if (step := self._step) is None:
            return
        waited_ms = (self._now() - self._fetch_began) * 1e3
        if self.gpu is None or self._gpu_was_idle:
            step.waited_ms += waited_ms
        elif self.gpu.is_empty():
            step.partly_waited += ((self.gpu.mark(), waited_ms),)

    def begin_preparation(self) -> None:
        """On a GPU it lasts from mark to mark: its own kernels, and the time that the GPU waits for it."""
        if (step := self._step) is not None and not self.is_capturing():
            self._preparation_began = step, self._now(), self.gpu.mark() if self.gpu else None

    def end_preparation(self) -> None:
        self._sees_preparation = True
        began, self._preparation_began = self._preparation_began, None
        if began is None or self.is_capturing():
            return
        step, time, mark = began
        if self.gpu is None or mark is None:
            step.prepared_ms += (self._now() - time) * 1e3
        else:
            step.preparations += ((mark, self.gpu.mark()),)

    def note_batch(self, size: BatchSize) -> None:
        if self._step is not None:
            self._step.size = size.plus(self._step.size)

    def lap(self, number: int, profiled_ms: list[float] | None = None) -> None:
        """End this step and begin the next. A profiled step's length goes only into the given list."""
        step = self._step
        self.start()
        ignored, self.ignore_next = self.ignore_next, False
        if step is None or self._step is None or (ignored and profiled_ms is None):
            return
        step.number = number
        target = self._samples if profiled_ms is None else profiled_ms
        if self._step.start is None:
            wall_ms = (self._step.began - step.began) * 1e3
            self._keep(Sample(wall_ms, step.waited_ms, step.prepared_ms), step, target)
        else:
            self._queued.append((step, self._step.start, target))
            self._read_finished_steps()

    def summary(self, cycle: int = 1, active: int = 3) -> Clock | None:
        """The median over a few blocks of consecutive steps, each of whole cycles.

        The median of single steps would miss what comes every few steps: the optimizer under gradient
        accumulation, other periodic work, and batches from several workers, which arrive in bursts.
        `active` is the length of a window.
        """
        self._read_finished_steps()
        samples = self._samples
        count = len(samples.means)
        repeat = find_repeat(samples.first_steps)
        if repeat and cycle % repeat.period == 0:  # the optimizer, which windows cover anyway
            repeat = None
        if repeat and lcm(cycle, repeat.period) <= count:
            cycle = lcm(cycle, repeat.period)
        size = max(count // (5 if count >= 40 else 3), 1)
        if samples.stride == 1:
            size = max(size - size % cycle, cycle)
        blocks = _block_means(samples.means, size)
        if not blocks:
            return None
        walls, waits, preparations = zip(*blocks, strict=True)
        return Clock(
            steps=count * samples.stride + samples.rest[0],
            wall_ms=median(walls),
            wall_spread_ms=_spread(walls),
            data_wait_ms=median(waits) if self._sees_fetches else None,
            preparation_ms=median(preparations) if self._sees_preparation else None,
            data_wait_spread_ms=_spread(waits),
            preparation_spread_ms=_spread(preparations),
            preparation_by_block_ms=preparations if self._sees_preparation else (),
            wall_by_block_ms=walls,
            data_wait_by_block_ms=waits if self._sees_fetches else (),
            batch_elements=samples.per_batch(samples.elements),
            batch_samples=samples.per_batch(samples.samples),
            batch_tokens=samples.per_batch(samples.tokens),
            repeat=repeat,
            typical_step=find_typical_step(samples.first_steps, active),
        )

    def _read_finished_steps(self) -> None:
        while self._queued and not self.is_capturing() and self._queued[0][1].query():
            step, end, target = self._queued.popleft()
            start = step.start
            # The loop may have changed streams, and then the marks need not be passed in order.
            if start is None or not start.query():
                continue
            wall_ms, lost_ms = start.elapsed_time(end), 0.0
            if step.partly_waited:
                if not all(mark.query() for mark, _ in step.partly_waited):
                    continue
                lost_ms = sum(min(ms, start.elapsed_time(mark)) for mark, ms in step.partly_waited)
            if not all(mark.query() for marks in step.preparations for mark in marks):
                continue
            prepared_ms = sum(max(first.elapsed_time(last), 0.0) for first, last in step.preparations)
            if wall_ms > 0:
                self._keep(Sample(wall_ms, min(step.waited_ms + lost_ms, wall_ms), prepared_ms), step, target)

    def _keep(self, sample: Sample, step: _Step, target: _Samples | list[float]) -> None:
        if isinstance(target, list):
            target.append(sample.wall_ms)
        else:
            target.add(sample, step)
            self.recent.append(sample)
            self.count += 1


def _block_means(samples: Sequence[Sample], size: int) -> list[Sample]:
    blocks = (samples[first : first + size] for first in range(len(samples) % size, len(samples), size))
    return [Sample(*map(fmean, zip(*block, strict=True))) for block in blocks]


def _spread(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    first, _, third = quantiles(values, method="inclusive")
    return third - first
