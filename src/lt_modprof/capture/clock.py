"""Times every step on the host. It never waits for the GPU, and costs about a microsecond."""

from collections import deque
from collections.abc import Sequence
from statistics import median, quantiles
from time import perf_counter

from lt_modprof.model import Clock

RECENT_STEPS = 20
_MAX_SAMPLES = 4096


class StepClock:
    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=RECENT_STEPS)  # in ms
        self._began = self._fetch_began = perf_counter()
        self._waited: float | None = None
        self._first: tuple[float, float | None] | None = None
        self._is_first = True
        self.reset()

    def reset(self) -> None:
        self._samples: list[tuple[float, float | None]] = []
        self._count = 0
        self._stride = 1
        self._first = None

    def begin(self) -> None:
        self._began = perf_counter()
        self._waited = None

    def begin_fetch(self) -> None:
        self._fetch_began = perf_counter()

    def end_fetch(self) -> None:
        self._waited = (self._waited or 0.0) + (perf_counter() - self._fetch_began) * 1e3

    def lap(self, profiled: bool) -> float:
        """End a step and begin the next. Returns its length in ms."""
        now = perf_counter()
        sample = ((now - self._began) * 1e3, self._waited)
        self._began, self._waited = now, None
        is_first, self._is_first = self._is_first, False
        if profiled:
            return sample[0]
        if is_first:  # it pays for start-up, so it counts only if there is no other
            self._first = sample
            return sample[0]
        self.recent.append(sample[0])
        self._count += 1
        if self._count % self._stride == 0:
            self._samples.append(sample)
            if len(self._samples) == _MAX_SAMPLES:  # keep an even sample of an endless epoch
                del self._samples[::2]
                self._stride = 2 * self._stride + 1  # odd, so as not to fall in with an accumulation cycle
        return sample[0]

    def summary(self) -> Clock | None:
        samples = self._samples or ([self._first] if self._first else [])
        if not samples:
            return None
        walls = [wall for wall, _ in samples]
        waits = [wait for _, wait in samples if wait is not None]
        return Clock(
            steps=self._count or 1,
            wall_ms=median(walls),
            wall_spread_ms=_spread(walls),
            data_wait_ms=median(waits) if waits else None,
            data_wait_spread_ms=_spread(waits),
        )


def _spread(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    first, _, third = quantiles(values, method="inclusive")
    return third - first
