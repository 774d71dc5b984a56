"""Marks in a GPU's queue of work, which tell later when the GPU got there. Nothing here waits."""

import torch

from lt_modprof.capture.torch_internals import current_stream_address

Mark = torch.cuda.Event


class GpuStream:
    """The current stream of one GPU."""

    # While a CUDA graph is captured no work runs, and any other call here would spoil the capture.
    is_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    def __init__(self, gpu: torch.device) -> None:
        self._index = torch.cuda.current_device() if gpu.index is None else gpu.index
        self._last: tuple[int | None, torch.cuda.Stream] | None = None

    def is_empty(self) -> bool:
        return bool(self._current().query())

    def address(self) -> int:
        """Tells one stream from another."""
        return int(self._current().cuda_stream)

    def mark(self, spent: Mark | None = None) -> Mark:
        """`spent` is a mark of this GPU that nobody reads again. Moving it saves making a new one."""
        event = spent or torch.cuda.Event(enable_timing=True)
        event.record(self._current())
        return event

    def _current(self) -> torch.cuda.Stream:
        """torch makes a new object each time, which costs more than the call that it is for."""
        address = None if current_stream_address is None else current_stream_address(self._index)
        if self._last is None or address is None or address != self._last[0]:
            self._last = address, torch.cuda.current_stream(self._index)
        return self._last[1]
