"""CUPTI stays attached to a process after a window, and slows every launch. This measures and ends that.

Kineto detaches it when a profiler stops while TEARDOWN_CUPTI is 1. It does so on a thread of its own, which
waits for the next CUDA call. A profiler that starts before that thread has ended can record no kernels.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from lt_modprof.capture import own_profiler
from lt_modprof.capture.gpu_graphs import graphs_were_captured
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

GRAPHS = "detaching it is unsafe with CUDA graphs"
_TEARDOWN = "TEARDOWN_CUPTI"
_RELIABLE_FROM = (12, 6)  # before that, attaching again can crash
_TEARDOWN_WAIT_S = 5.0
_BURSTS, _LAUNCHES_PER_BURST = 25, 12  # too few to fill a stream's queue
# Nsight and other injected tools, and dynolog's daemon.
_OTHER_USERS_VARIABLES = ("CUDA_INJECTION64_PATH", "KINETO_USE_DAEMON", "KINETO_CONFIG")
_OTHER_USERS_MODULES = ("cupti", "triton.profiler")
_THREADS = Path("/proc/self/task")


@dataclass
class _Attachment:
    gpu: torch.device | None = None  # of the window that attached it; None while it is detached
    was_detached: bool = False  # at any time
    is_trusted: bool = True  # no window has lost its kernels after that
    free_launch_ms: float | None = None
    added_launch_ms: float = 0.0


_state = _Attachment()


def is_attached() -> bool:
    return _state.gpu is not None


def was_detached() -> bool:
    return _state.was_detached


def added_launch_ms() -> float:
    """How much longer each launch takes now, because we have profiled."""
    return _state.added_launch_ms if is_attached() else 0.0


def before_attaching(gpu: torch.device) -> None:
    if not is_attached():
        _state.free_launch_ms = _launch_ms(gpu)
    _state.gpu = gpu


def after_window() -> None:
    if _state.gpu is None or not _state.free_launch_ms:
        return
    attached_ms = _launch_ms(_state.gpu)
    if attached_ms:
        _state.added_launch_ms = max(attached_ms - _state.free_launch_ms, 0.0)


def note_window_without_kernels() -> None:
    if _state.was_detached:
        _state.is_trusted = False


def obstacle() -> str | None:
    """Why CUPTI has to stay attached, if it has to."""
    if _TEARDOWN in os.environ:
        return f"{_TEARDOWN} is set"
    version = tuple(int(part) for part in (torch.version.cuda or "0").split(".")[:2])
    if version < _RELIABLE_FROM or not _THREADS.exists():
        return "detaching it needs CUDA 12.6 and Linux"
    if not _state.is_trusted:
        return "a window had no kernels after it was detached"
    if any(name in os.environ for name in _OTHER_USERS_VARIABLES) or any(
        name in sys.modules for name in _OTHER_USERS_MODULES
    ):
        return "another tool uses it"
    if graphs_were_captured():
        return GRAPHS
    return None


def detach() -> None:
    """Stops an empty profiler with the variable set. No other may be open."""
    profiler = own_profiler.new_profiler(trace_only=True, activities=[torch.profiler.ProfilerActivity.CUDA])
    profiler.prepare_trace()
    profiler.start_trace()
    # Only now, since preparing a profiler would detach too. Kineto's thread reads it once more as it ends.
    with Patches() as patches:
        patches.add(Patch.CUPTI_TEARDOWN, _TEARDOWN, lambda: os.environ.pop(_TEARDOWN))
        os.environ[_TEARDOWN] = "1"
        with torch.cuda.device(_state.gpu), seeing_teardown_through():  # torch waits for the current GPU
            profiler.stop_trace()


@contextmanager
def seeing_teardown_through() -> Iterator[None]:
    """Put it around stopping a profiler."""
    if os.environ.get(_TEARDOWN) != "1" or not is_attached():
        yield
        return
    before = _native_threads()
    yield
    kinetos = _native_threads() - before
    stream, deadline = torch.cuda.current_stream(_state.gpu), time.monotonic() + _TEARDOWN_WAIT_S
    while kinetos & _native_threads() and time.monotonic() < deadline:
        stream.query()  # the call in which CUPTI is detached
        time.sleep(0.001)
    _state.gpu, _state.was_detached = None, True


def _native_threads() -> set[str]:
    with suppress(OSError):
        return set(os.listdir(_THREADS)) - {str(thread.native_id) for thread in threading.enumerate()}
    return set()


def _launch_ms(gpu: torch.device) -> float | None:
    """The host's time for launching an empty kernel, on a stream with no backlog."""
    if torch.version.cuda is None or torch.cuda.is_current_stream_capturing():
        return None
    bursts = []
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        for _ in range(_BURSTS):
            began = time.perf_counter()
            for _ in range(_LAUNCHES_PER_BURST):
                torch.cuda._sleep(0)
            bursts.append(time.perf_counter() - began)
    return sorted(bursts)[_BURSTS // 4] * 1e3 / _LAUNCHES_PER_BURST  # other work only ever adds time
