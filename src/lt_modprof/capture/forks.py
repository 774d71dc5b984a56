"""Keeps torch's profiler from harming a process that is forked from one that uses it."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress

import torch
from torch.profiler import ProfilerActivity

from lt_modprof.capture import native
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches, once_for_the_process


def protect_forked_children(is_profiling: Callable[[], bool]) -> None:
    """Call before the first profiler opens. It lasts for the life of the process, as Kineto does."""

    def before_fork() -> None:
        # A child's exit would wait for ever for that thread, which it lacks. With a daemon, the thread
        # is the user's, and was running before we came.
        if "KINETO_USE_DAEMON" not in os.environ:
            native.stop_kinetos_polling()

    def in_child() -> None:
        if is_profiling():
            _stop_recording()
            atexit.register(_remove_inherited_profiler)

    def register(_: Patches) -> None:
        os.register_at_fork(before=before_fork, after_in_child=in_child)

    if hasattr(os, "register_at_fork"):
        once_for_the_process(Patch.FORK_HOOK, register)


def _stop_recording() -> None:
    """The child inherits the profiler, and would collect events without end."""
    with suppress(AttributeError):
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
    sys.setprofile(None)


def _remove_inherited_profiler() -> None:
    """torch crashes a process that exits with a profiler's callbacks in place. Removing them logs a line."""
    with suppress(AttributeError, RuntimeError):  # profilers are per thread, and another may have forked
        torch.autograd._toggle_collection_dynamic(False, {ProfilerActivity.CPU})  # type: ignore[attr-defined]
