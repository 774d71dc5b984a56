"""Marks in a GPU's queue of work, which tell later when the GPU got there. Nothing here waits."""

from collections.abc import Sequence

import torch

Mark = torch.cuda.Event


class GpuStream:
    """The current stream of one GPU."""

    def __init__(self, gpu: torch.device) -> None:
        self._index = torch.cuda.current_device() if gpu.index is None else gpu.index

    @classmethod
    def of_first_gpu(cls, gpus: Sequence[torch.device]) -> "GpuStream | None":
        return cls(gpus[0]) if gpus else None

    def is_capturing(self) -> bool:
        """While a CUDA graph is captured no work runs, and any other call here would spoil the capture."""
        return torch.cuda.is_current_stream_capturing()

    def is_empty(self) -> bool:
        return bool(torch.cuda.current_stream(self._index).query())

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._index))
        return event
