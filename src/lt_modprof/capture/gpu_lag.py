"""How far the GPUs are behind the host, measured without making the host wait for them."""

import time
from collections.abc import Sequence

import torch

from lt_modprof.capture.gpu_stream import GpuStream

_BRIEF_WAIT_S = 0.4


class GpuLag:
    def __init__(self, gpus: Sequence[torch.device]) -> None:
        self._gpus = gpus
        self._marks: dict[torch.device, tuple[torch.cuda.Event, float]] = {}
        self._is_busy = False

    def mark(self) -> None:
        """Queue an event behind all the work so far."""
        if self._gpus and not torch.cuda.is_current_stream_capturing():
            self._marks = {gpu: _record_event(gpu) for gpu in self._gpus}

    def drain(self) -> float:
        """Wait for all queued work, and return how many ms that took."""
        began = time.perf_counter()
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        return (time.perf_counter() - began) * 1e3

    def drain_briefly(self) -> float:
        """After an exception, when a GPU may be stuck in a collective. Returns how many ms it waited."""
        began = time.perf_counter()
        ends = [GpuStream(gpu).mark() for gpu in self._gpus]
        self._is_busy = not _all_pass(ends, _BRIEF_WAIT_S)
        return (time.perf_counter() - began) * 1e3

    def lag_at_mark_ms(self) -> float | None:
        """How long after `mark` the last GPU reached it. Call it after `drain`."""
        lags = []
        for gpu, (first, first_queued) in self._marks.items():
            with torch.cuda.stream(torch.cuda.Stream(gpu) if self._is_busy else None):
                last, last_queued = _record_event(gpu)  # an idle stream reaches it at once
            if not self._is_busy:
                last.synchronize()
            elif not _all_pass([first, last], _BRIEF_WAIT_S / 10):
                return None
            lags.append(max((last_queued - first_queued) * 1e3 - first.elapsed_time(last), 0.0))
        return max(lags, default=None)


def _all_pass(events: Sequence[torch.cuda.Event], seconds: float) -> bool:
    deadline = time.perf_counter() + seconds
    while not all(event.query() for event in events):
        if time.perf_counter() > deadline:
            return False
        time.sleep(0.002)
    return True


def _record_event(gpu: torch.device) -> tuple[torch.cuda.Event, float]:
    return GpuStream(gpu).mark(), time.perf_counter()
