"""CUDA and HIP graphs, beside which some profilers fail."""

import gc
import re
from collections.abc import Callable
from typing import Any

import torch

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.errors import InputError

_DEADLOCKING_ROCM = re.compile(
    r"7\.2(\.0|\.\d{3,})?(?![.\d])"
)  # HIP's version has a build number in third place


def graphs_exist() -> bool:
    """It searches the heap."""
    kind = torch.cuda.CUDAGraph
    return any(issubclass(type(each), kind) for each in gc.get_referrers(kind, *kind.__subclasses__()))


def avoid_deadlock(patches: Patches, give_up: Callable[[Exception], None]) -> None:
    """Raises if a window is unsafe now, and has `give_up` called just before it would become so."""
    if not _DEADLOCKING_ROCM.match(getattr(torch.version, "rocm", None) or torch.version.hip or ""):
        return
    refusal = "on ROCm 7.2.0, replaying a graph under the profiler can deadlock"
    if graphs_exist():
        raise InputError(refusal)
    original = torch.cuda.CUDAGraph.capture_begin

    def capture_begin(*args: Any, **kwargs: Any) -> None:
        give_up(InputError(refusal))
        original(*args, **kwargs)

    patches.set(Patch.GPU_GRAPHS, torch.cuda.CUDAGraph, "capture_begin", capture_begin)
