"""A rank's history as it travels: a header, and a row for each of its latest cycles.

A cycle is the steps from one point at which all ranks wait for each other to the next: one step, or
with gradient accumulation several.
"""

from collections.abc import Sequence
from struct import Struct

CYCLES = 64
WAIT_SLOTS = 4  # a cycle's waits are dealt out to these in turn

HEADER = Struct("<I")  # the number of ranks
ROW = Struct(f"<IHHf{3 + WAIT_SLOTS}e")
# The same for numpy. Times are in seconds, since 16 bits end at 65,504.
ROW_FIELDS = [
    ("key", "<u8"),  # of the first three numbers, which are equal on ranks that ran the same cycle
    ("elements", "<f4"),  # in its batches, or NaN
    ("wall", "<f2"),
    ("loading", "<f2"),
    ("collection", "<f2"),
    ("waits", "<f2", (WAIT_SLOTS,)),
]
MOST_STEPS = 0xFFFF  # in a cycle
_MOST_SECONDS = 65504.0


def pack_row(last_step: int, steps: int, collectives: int, elements: float, times: Sequence[float]) -> bytes:
    """`times` are the fields from `wall` on."""
    if max(times) > _MOST_SECONDS:
        return b""
    return ROW.pack(last_step & 0xFFFFFFFF, steps, collectives & 0xFFFF, elements, *times)


def last_step_and_steps(key: int) -> tuple[int, int]:
    return key & 0xFFFFFFFF, key >> 32 & 0xFFFF
