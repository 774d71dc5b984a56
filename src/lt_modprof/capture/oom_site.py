"""Where a run was when it ran out of memory, read from the exception. Nothing is recorded beforehand."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch
from torch import nn

from lt_modprof.capture import torch_internals
from lt_modprof.capture.dynamo import unseen_by_dynamo
from lt_modprof.capture.module_tree import describe_batch
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches, once_for_the_process
from lt_modprof.profiles.schema import ROOT, Phase

_MESSAGES = ("out of memory", "DefaultCPUAllocator: ", "_STATUS_ALLOC_FAILED")
_AUTOGRAD = torch.autograd.__file__
_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step", "compute_loss")
# The nodes that may lie between an operator and the parameter that it uses.
_PASSING_NODES = ("TBackward0", "ToCopyBackward0")
_NODES_SEARCHED = 200


@dataclass(frozen=True)
class FailedAllocation:
    gpu: int
    asked_bytes: int
    used_bytes: int
    node: str | None = None  # the backward node that was running
    parameter: int | None = None  # the id of the nearest one that forward used up to that node
    is_direct: bool = False  # the node itself uses it


@dataclass(frozen=True)
class OomSite:
    phase: Phase | None = None
    module: str | None = None
    is_exact: bool = True  # else it is that module, or one that ran soon after it in forward
    inputs: str | None = None  # the module's
    model_inputs: str | None = None  # the outermost module's
    allocation: FailedAllocation | None = None


_last_failure: list[FailedAllocation] = []


def out_of_memory_in(error: BaseException) -> BaseException | None:
    """The error itself, or the one that it was raised from."""
    for each in (error.__cause__, error):
        if isinstance(each, RuntimeError) and any(part in str(each) for part in _MESSAGES):
            return each
    return None


def watch_failed_allocations() -> None:
    """Backward runs in C++, so its traceback names no module. The allocator can tell us as it fails."""

    def attach(_: Patches) -> None:
        observe = unseen_by_dynamo(_note_failure)  # an allocation may fail inside a compiled function
        with suppress(AttributeError, RuntimeError):  # other allocators refuse
            torch._C._cuda_attach_out_of_memory_observer(observe)  # type: ignore[attr-defined]

    once_for_the_process(Patch.ALLOCATOR_OBSERVER, attach)


def site_of(frames: Iterable[FrameType], paths: Mapping[int, str], have_ended: bool = False) -> OomSite:
    """The innermost frame that says something wins: Lightning runs forward inside the optimizer's step."""
    place = OomSite()
    for frame in frames:
        code = frame.f_code
        if code.co_filename == _AUTOGRAD:
            place = OomSite("backward")
        elif code.co_filename.startswith(_OPTIMIZERS):
            place = OomSite("optimizer")
        elif code.co_name in _STEP_METHODS:
            place = OomSite("forward", ROOT)
        elif code.co_name in (torch_internals.MODULE_CALL, "forward"):
            module, inputs = _module_and_inputs(frame, have_ended)
            path = paths.get(module)
            if path is None or (path == place.module and not inputs):
                continue
            if place.phase in ("backward", "recompute"):
                place = OomSite("recompute", path, True, inputs)
            else:
                place = OomSite("forward", path, True, inputs, place.model_inputs or inputs)
    return place


def find_place(error: BaseException, model: nn.Module, paths: Mapping[int, str]) -> OomSite:
    place = site_of(_ended_frames(error), paths, have_ended=True)
    if not (_last_failure and isinstance(error, torch.cuda.OutOfMemoryError)):
        return place
    failure = _last_failure.pop()
    if failure.node and place.phase == "backward":
        owners = (
            m for m in model.modules() for p in m.parameters(recurse=False) if id(p) == failure.parameter
        )
        place = OomSite("backward", paths.get(id(next(owners, None))), failure.is_direct)
    return replace(place, allocation=failure)


def _ended_frames(error: BaseException) -> Iterator[FrameType]:
    """The first frame is the one that caught the error, and it still runs."""
    return (frame for index, (frame, _) in enumerate(walk_tb(error.__traceback__)) if index)


def _module_and_inputs(frame: FrameType, has_ended: bool) -> tuple[int, str | None]:
    variables = frame.f_locals
    module, given = id(variables.get("self")), variables.get("args") or variables.get("kwargs")
    # Before Python 3.13 it is a copy, which `clear_frames` would not clear.
    if has_ended and type(variables) is dict:
        variables.clear()
    return module, describe_batch(given)


def _note_failure(gpu: int, asked_bytes: int, *_: int) -> None:
    """It must not raise, for that would replace the user's exception. It keeps no node and no tensor."""
    _last_failure.clear()
    with suppress(Exception):
        used_bytes = torch.cuda.memory_stats_as_nested_dict(gpu)["allocated_bytes"]["all"]["current"]
        node = torch_internals.running_backward_node()
        found = (node.name(), *_nearest_parameter(node)) if node is not None else (None, None, False)
        _last_failure.append(FailedAllocation(gpu, asked_bytes, used_bytes, *found))


def _nearest_parameter(start: Any) -> tuple[int | None, bool]:
    nodes = [(start, True)]
    for node, is_direct in nodes:
        if node.name().startswith("CompiledFunction"):  # one node for all the modules in it
            continue
        variable = getattr(node, "variable", None)
        if isinstance(variable, nn.Parameter):
            return id(variable), is_direct
        if len(nodes) < _NODES_SEARCHED:
            passes_on = is_direct and (node is start or node.name() in _PASSING_NODES)
            nodes += [(each, passes_on) for each, _ in node.next_functions if each is not None]
    return None, False
