"""Grows the heap before a window, so that no module is charged for that.

The profiler's events take over free memory that a step's tensors would have used again. So the heap grows
in every recorded step, and the page faults hit whichever operator runs when memory peaks: on a CPU, a loss
can seem ten times as slow. Later windows find the memory that the first one has freed.
"""

import mmap
from contextlib import suppress

_CHUNK = 64 << 10  # below the size from which malloc maps memory, which it gives back when that is freed
_CHUNKS_PER_LOOK = 16
_MOST_FREE = 256 << 20  # bytes that the heap has free already, and that we must fill before it grows
_grown = 0  # bytes, in this process


def make_room(size: int) -> object:
    """Keep the result until the window ends: it lies above the room, which malloc would else give back."""
    global _grown
    missing, _grown = size - _grown, max(size, _grown)
    chunks: list[bytearray] = []
    with suppress(OSError, MemoryError):  # only Linux tells what is resident
        wanted = _resident_bytes() + missing
        while missing > 0 and _resident_bytes() < wanted and len(chunks) * _CHUNK < missing + _MOST_FREE:
            chunks += (bytearray(_CHUNK) for _ in range(_CHUNKS_PER_LOOK))
    return chunks[-1:]


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(100).split()[1]) * mmap.PAGESIZE
