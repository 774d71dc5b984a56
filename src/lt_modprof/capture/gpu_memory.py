"""The GPU's peak memory, from the allocator's own counter. That is the user's too, so we never reset it."""

from collections.abc import Sequence
from contextlib import suppress
from operator import gt

import torch


class PeakMemory:
    """Make it as early in the run as possible."""

    def __init__(self) -> None:
        self.gpus: Sequence[torch.device] = ()
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        self._earlier = {index: _peak_and_current(index)[0] for index in range(count)}
        self._highest: int | None = None
        self._readable: list[int] = []

    def step_ended(self) -> None:
        """A counter that shows no more than is in use has just been reset, and says nothing of steps."""
        indexes = [torch.cuda.current_device() if gpu.index is None else gpu.index for gpu in self.gpus]
        self._readable = [index for index in indexes if gt(*_peak_and_current(index))]
        self.so_far()

    def so_far(self) -> int | None:
        """On the fullest GPU. None while the counter shows only what happened before the run."""
        for index in self._readable:
            peak, _ = _peak_and_current(index)
            if peak != self._earlier.get(index):
                self._highest = max(peak, self._highest or 0)
        return self._highest


def _peak_and_current(index: int) -> tuple[int, int]:
    with suppress(KeyError, RuntimeError):  # an allocator that the user has plugged in may not count
        counters = torch.cuda.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]
        return counters["peak"], counters["current"]
    return 0, 0
