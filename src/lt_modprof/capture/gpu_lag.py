"""How far the GPUs are behind the host, measured without making the host wait for them."""

import time
from collections.abc import Sequence

import torch

from lt_modprof.capture.gpu_stream import GpuStream


class GpuLag:
    def __init__(self, gpus: Sequence[torch.device]) -> None:
        self._gpus = gpus
        self._marks: dict[torch.device, tuple[torch.cuda.Event, float]] = {}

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

    def lag_at_mark_ms(self) -> float | None:
        """How long after `mark` the last GPU reached it. Call it after `drain`."""
        lags = []
        for gpu, (first, first_queued) in self._marks.items():
            last, last_queued = _record_event(gpu)  # an idle GPU reaches it at once
            last.synchronize()
            lags.append(max((last_queued - first_queued) * 1e3 - first.elapsed_time(last), 0.0))
        return max(lags, default=None)


def _record_event(gpu: torch.device) -> tuple[torch.cuda.Event, float]:
    return GpuStream(gpu).mark(), time.perf_counter()
