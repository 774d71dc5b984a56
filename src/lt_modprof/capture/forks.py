"""Keeps torch's profiler from harming a process that is forked from one that uses it."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from lt_modprof.capture import torch_internals


@cache
def protect_forked_children(is_profiling: Callable[[], bool]) -> None:
    """Call before the first profiler opens. It lasts for the life of the process, as Kineto does."""

    def in_child() -> None:
        if is_profiling():
            torch_internals.stop_recording_in_this_process()
        _skip_native_exit_handlers()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def _skip_native_exit_handlers() -> None:
    """Kineto's would wait for ever for a thread that the child lacks, and so hang its `sys.exit`.

    Python still shuts down as usual. Then glibc runs these two first, the last one before the other.
    """
    with suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
