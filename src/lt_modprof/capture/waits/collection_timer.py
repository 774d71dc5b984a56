"""Times Python's garbage collector."""

import gc
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, repeat
from operator import itemgetter, sub
from time import perf_counter

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches


class CollectionTimer:
    """A collection holds the interpreter's lock, so it stops training on whichever thread it runs.

    The callback is put together from C functions. In Python code a pending signal's handler would run, and
    the collector would swallow its KeyboardInterrupt or SystemExit. Before Python 3.12, such code would also
    let other threads run in the middle of any C function that allocates.
    """

    def __init__(self) -> None:
        self._began, self._total_s = deque([0.0], maxlen=1), deque([0.0], maxlen=1)
        now = iter(perf_counter, None)
        lengths = map(sub, now, map(itemgetter(0), repeat(self._began)))
        phases = {
            "start": _advancing(map(self._began.append, now)),
            "stop": _advancing(map(self._total_s.append, accumulate(lengths))),
        }
        # The collector passes the phase's name and a dict, which `getattr` takes as its default.
        self._note = partial(getattr, type("Phases", (), phases)())

    @property
    def total_s(self) -> float:
        return self._total_s[0]

    def install(self, patches: Patches) -> None:
        self._began.append(perf_counter())  # another thread may be in the middle of a collection
        gc.callbacks.append(self._note)
        patches.add(Patch.COLLECTIONS, "callbacks", self._remove)

    def _remove(self) -> None:
        if self._note in gc.callbacks:
            gc.callbacks.remove(self._note)


def _advancing(steps: Iterator[None]) -> property:
    """Reading it takes the next step."""
    return property(partial(next, steps))
