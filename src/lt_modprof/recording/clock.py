"""Times every step on the host. It never waits for the GPU, and costs about a microsecond."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean, median, quantiles
from time import perf_counter

from lt_modprof.schema import Clock

RECENT_STEPS = 20
_MAX_SAMPLES = 4096
_Sample = tuple[float, float]  # a step's length and its wait for data, in ms


class StepClock:
    def __init__(self) -> None:
        self.recent: deque[_Sample] = deque(maxlen=RECENT_STEPS)
        self.ignore_next = True  # the first step of a run or an epoch pays for start-up
        self._began = self._fetch_began = perf_counter()
        self._waited = 0.0
        self._sees_fetches = False
        self.reset()

    def reset(self) -> None:
        self._samples: list[_Sample] = []  # each the mean of `_stride` steps
        self._pending = (0, 0.0, 0.0)  # the count and sums of the steps since
        self._stride = 1

    def begin(self) -> None:
        self._began = perf_counter()
        self._waited = 0.0

    def begin_fetch(self) -> None:
        self._fetch_began = perf_counter()

    def end_fetch(self) -> None:
        self._waited += (perf_counter() - self._fetch_began) * 1e3
        self._sees_fetches = True

    def lap(self, profiled: bool) -> float:
        """End a step and begin the next. Returns its length in ms."""
        now = perf_counter()
        sample = ((now - self._began) * 1e3, self._waited)
        self._began, self._waited = now, 0.0
        ignored, self.ignore_next = self.ignore_next, False
        if not (profiled or ignored):
            self.recent.append(sample)
            count, wall, wait = self._pending
            count, wall, wait = self._pending = (count + 1, wall + sample[0], wait + sample[1])
            if count == self._stride:
                self._samples.append((wall / count, wait / count))
                self._pending = (0, 0.0, 0.0)
                if len(self._samples) == _MAX_SAMPLES:  # an epoch may be endless
                    self._samples = _block_means(self._samples, 2)
                    self._stride *= 2
        return sample[0]

    def summary(self, cycle: int = 1) -> Clock | None:
        """The median over a few blocks of consecutive steps, each of whole accumulation cycles.

        The median of single steps would miss what comes every few steps: the optimizer under gradient
        accumulation, and batches from several workers, which arrive in bursts.
        """
        count = len(self._samples)
        size = max(count // (5 if count >= 40 else 3), 1)
        if self._stride == 1:
            size = max(size - size % cycle, cycle)
        blocks = _block_means(self._samples, size)
        if not blocks:
            return None
        walls, waits = zip(*blocks, strict=True)
        return Clock(
            steps=count * self._stride + self._pending[0],
            wall_ms=median(walls),
            wall_spread_ms=_spread(walls),
            data_wait_ms=median(waits) if self._sees_fetches else None,
            data_wait_spread_ms=_spread(waits),
        )


def _mean(samples: Sequence[_Sample]) -> _Sample:
    return fmean(wall for wall, _ in samples), fmean(wait for _, wait in samples)


def _block_means(samples: Sequence[_Sample], size: int) -> list[_Sample]:
    return [_mean(samples[first : first + size]) for first in range(len(samples) % size, len(samples), size)]


def _spread(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    first, _, third = quantiles(values, method="inclusive")
    return third - first
