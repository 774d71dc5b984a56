"""Tells what a window cost from stalls that only fell into it, such as a stopped process or a late rank."""

from collections.abc import Callable, Sequence
from statistics import median_low
from time import process_time

_STALL_S = 1.0  # none of our calls is off the CPU for this long by itself
_MOST_OVER_QUICKEST = 2


class Stopwatch:
    """Times our own work on the training thread."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._wall_s = now()
        self._cpu_s = process_time()

    def read_ms(self, foreign_ms: float = 0.0) -> float:
        """`foreign_ms` is known to have been spent waiting for the user's work."""
        wall_s = max(self._now() - self._wall_s - foreign_ms / 1e3, 0.0)
        cpu_s = process_time() - self._cpu_s
        return 1e3 * (cpu_s if wall_s - cpu_s > _STALL_S else wall_s)


def stretch_ms(profiled_ms: Sequence[float], recorded: int, usual_ms: float, own_ms: float) -> float:
    """How much longer the profiler made its steps, of which the last `recorded` were no warm-up.

    It slows every recorded step alike, and a warm-up step less. What only some steps took is not its doing.
    """
    witnesses = profiled_ms[-recorded:]
    if not witnesses:
        return 0.0
    longest_ms = min(median_low(witnesses), _MOST_OVER_QUICKEST * min(witnesses))
    if len(witnesses) == 1:  # none to compare with, but recording a step costs less than exporting it
        longest_ms = min(longest_ms, usual_ms + own_ms)
    return max(sum(min(ms, longest_ms) - usual_ms for ms in profiled_ms), 0.0)
