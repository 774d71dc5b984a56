"""A fixed block of shared memory in which each DataLoader worker keeps its latest spans."""

import ctypes
import struct
from multiprocessing.sharedctypes import RawArray

CAPACITY = 16384  # spans per worker
_COUNTER = struct.Struct("q")
_SPAN = struct.Struct("qq112s")
_LANE_BYTES = _COUNTER.size + CAPACITY * _SPAN.size

TimedSpan = tuple[str, int, int]  # name, start and end in ns since the Unix epoch


class SpanRing:
    """One writer for each lane, and no lock: a stopped worker must not be able to block anyone."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._memory = RawArray(ctypes.c_char, workers * _LANE_BYTES)

    def write(self, worker: int, name: str, start: int, end: int) -> None:
        base = worker * _LANE_BYTES
        (count,) = _COUNTER.unpack_from(self._memory, base)
        offset = base + _COUNTER.size + count % CAPACITY * _SPAN.size
        _SPAN.pack_into(self._memory, offset, start, end, name.encode(errors="replace"))
        _COUNTER.pack_into(self._memory, base, count + 1)

    def read(self, worker: int) -> tuple[list[TimedSpan], bool]:
        """The spans in the order they ended, and whether older ones have been overwritten."""
        base = worker * _LANE_BYTES
        (count,) = _COUNTER.unpack_from(self._memory, base)
        first_span = base + _COUNTER.size
        copy = bytes(memoryview(self._memory)[first_span : first_span + min(count, CAPACITY) * _SPAN.size])
        # The worker went on while we copied, and may be in the middle of one more.
        oldest = max(_COUNTER.unpack_from(self._memory, base)[0] + 1 - CAPACITY, 0)
        records = (_SPAN.unpack_from(copy, index % CAPACITY * _SPAN.size) for index in range(oldest, count))
        spans = [(name.rstrip(b"\0").decode(errors="ignore"), start, end) for start, end, name in records]
        return spans, oldest > 0
