"""CUDA and HIP graphs, beside which some profilers fail."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.errors import InputError

# HIP's version has a build number in third place.
_DEADLOCKING_ROCM = re.compile(r"7\.2(\.0|\.\d{3,})?(?![.\d])")
_DEADLOCK = "on ROCm 7.2.0, replaying a graph under the profiler can deadlock"
_DEFAULT_POOL = (0, 0)

_saw_a_capture = False


def watch_gpu_graphs(patches: Patches) -> None:
    def note() -> None:
        global _saw_a_capture
        _saw_a_capture = True

    patches.wrap(Patch.GRAPH_CAPTURES, torch.cuda.CUDAGraph, "capture_end", _preceded_by(note))


def graphs_were_captured() -> bool:
    """Before a run too: `torch.cuda.graph` keeps its stream, and a graph's tensors lie in a pool apart."""
    if _saw_a_capture or torch.cuda.graph.default_capture_stream is not None:
        return True
    if not torch.cuda.is_initialized():
        return False
    try:
        segments = torch.cuda.memory_snapshot()
    except RuntimeError:  # only torch's own allocator has pools
        return False
    return any(tuple(segment["segment_pool_id"]) != _DEFAULT_POOL for segment in segments)


def avoid_deadlock(patches: Patches, give_up: Callable[[Exception], None]) -> None:
    """Raises if a window is unsafe now, and has `give_up` called just before it would become so."""
    if not _DEADLOCKING_ROCM.match(getattr(torch.version, "rocm", None) or torch.version.hip or ""):
        return
    if graphs_were_captured():
        raise InputError(_DEADLOCK)
    giving_up = _preceded_by(lambda: give_up(InputError(_DEADLOCK)))
    for name in ("capture_begin", "replay"):
        patches.wrap(Patch.ROCM_GRAPHS, torch.cuda.CUDAGraph, name, giving_up)


def _preceded_by(ours: Callable[[], None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def wrapper_of(original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> None:
            ours()
            original(*args, **kwargs)

        return call

    return wrapper_of
