"""Times Python's garbage collector."""

import gc
from time import perf_counter

from lt_modprof.capture.dynamo import hide_from_dynamo
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches


class CollectionTimer:
    """A collection holds the interpreter's lock, so it stops training on whichever thread it runs."""

    def __init__(self) -> None:
        self.total_s = 0.0
        self._began: float | None = None

    def install(self, patches: Patches) -> None:
        hide_from_dynamo(CollectionTimer._note.__code__)
        self._began = None
        gc.callbacks.append(self._note)
        patches.add(Patch.COLLECTIONS, "callbacks", self._remove)

    def _remove(self) -> None:
        if self._note in gc.callbacks:
            gc.callbacks.remove(self._note)

    def _note(self, phase: str, info: object) -> None:
        if phase == "start":
            self._began = perf_counter()
        elif self._began is not None:
            self.total_s += perf_counter() - self._began
