"""The private names that we read from torch's modules, tensors and threads.

Each comes with what happens where it is missing.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lt_modprof.capture.dynamo import CALL_OVERRIDE

MODULE_CALL = "_call_impl"  # without it, a traceback shows a module but not its inputs
FLAT_PARAMETER = "_flat_param"


def range_class() -> Callable[[str], Any]:
    """The fast class costs a tenth of `record_function`, and is no operator for dispatch modes to see."""
    fast = getattr(getattr(torch._C, "_profiler", None), "_RecordFunctionFast", None)
    return fast or torch.profiler.record_function


def only_picks_the_call(module_call: object) -> bool:
    """Whether it is torch's, which runs CALL_OVERRIDE or else `_call_impl`. If not, we add a frame."""
    return module_call is getattr(nn.Module, "_wrapped_call_impl", None) and hasattr(nn.Module, CALL_OVERRIDE)


# Profilers are per thread. Without this, calls on other threads go unnoticed.
this_thread_is_recorded: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)
# Autograd numbers the nodes that each thread makes. Without this, only module calls tell a step's size.
next_sequence_number: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", int)


def flattened_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Size]]:
    """The owner, name and whole shape of each parameter that an FSDP1 wrapper has flattened and sharded."""
    flat = getattr(vars(module).get("_handle"), "flat_param", None)
    shapes: dict[tuple[int, str], torch.Size] = {}
    for info, shape in zip(getattr(flat, "_param_infos", ()), getattr(flat, "_shapes", ()), strict=False):
        shapes[id(info.module), info.param_name] = shape
        yield info.module, info.param_name, shape
    for tied in getattr(flat, "_shared_param_infos", ()):
        yield tied.module, tied.param_name, shapes[id(tied.prim_module), tied.prim_param_name]


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers. The public methods, which it falls back on, take five times as long."""
    try:
        found = (*module._parameters.values(), *module._buffers.values())
    except AttributeError:
        found = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return [each for each in found if each is not None]


# The current stream's address, by the GPU's index. Without it, each look at the stream takes longer.
current_stream_address: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def local_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain tensors that hold its data in this process. An unknown kind counts as plain."""
    shard = getattr(tensor, "ds_tensor", None)  # ZeRO-3
    if isinstance(shard, torch.Tensor):
        yield shard
    elif hasattr(tensor, "__tensor_flatten__"):  # DTensor, and quantized weights
        for name in tensor.__tensor_flatten__()[0]:
            inner = getattr(tensor, name)
            if isinstance(inner, torch.Tensor):
                yield from local_parts(inner)
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    else:
        yield tensor


# Without it, running out of memory in backward names no module.
running_backward_node: Callable[[], Any] = getattr(torch._C, "_current_autograd_node", lambda: None)


# Without these three, no wait is timed inside a backward pass, and under DDP no straggler is found.
running_backward_pass: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)
after_backward_pass: Callable[[Callable[[], None]], object] = getattr(
    getattr(torch.autograd.Variable, "_execution_engine", None), "queue_callback", id
)


def counting_groups(size: int) -> Iterator[Any]:
    """The process groups of so many ranks, but for those whose backend does not count its collectives."""
    c10d: Any = torch.distributed.distributed_c10d
    for group in list(c10d._world.pg_map):
        try:
            collectives_so_far(group)
        except (AttributeError, RuntimeError):
            continue
        if group.size() == size:
            yield group


def collectives_so_far(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def autograd_is_compiled() -> bool:
    """If dynamo does not say, it may be."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and getattr(module, "compiled_autograd_enabled", True)
