"""Saves the time that Python spends on collecting and freeing a trace's objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_kept: list[object] | None = None


def leave_freeing_to_exit() -> None:
    """For a process that ends once it has reported. Freeing a trace takes a twentieth of its time."""
    global _kept
    _kept = []


def keep_for_exit(analysed: object) -> None:
    """In place of what was kept before. Elsewhere than in such a process, it keeps nothing."""
    if _kept is not None:
        _kept[:] = analysed, _kept  # the cycle outlasts the clearing of this module at exit


@contextmanager
def without_gc() -> Iterator[None]:
    """The analysis makes millions of objects and no garbage; collections would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
