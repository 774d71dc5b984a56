"""The sizes of a model's parameters, gradients and optimizer state. No value is read, and no tensor kept."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from lt_modprof.capture import torch_internals
from lt_modprof.capture.optimizers import seen_optimizers
from lt_modprof.trace.metadata import HOST, ModelState, ModuleState

_PARAMETERS, _BUFFERS, _GRADIENTS, _OPTIMIZER = range(4)


def measure_state(
    model: nn.Module,
    paths: Mapping[int, str],
    optimizers: Sequence[Any] | None,
    gradients: Literal["present", "whole", "estimate"],
) -> ModelState:
    """`paths` names each module by its id. Without `optimizers`, those that the run has used count.

    `gradients` asks for those that are "present"; for those of a "whole" backward pass, estimated where
    they have been cleared; or for an "estimate" of all, since backward may have stopped halfway.
    """
    owners: dict[int, tuple[nn.Module, torch.Tensor]] = {}  # a tied parameter counts for its first module
    buffers: dict[int, tuple[nn.Module, torch.Tensor]] = {}
    for module in model.modules():
        for found, tensors in ((owners, module.parameters(False)), (buffers, module.buffers(False))):
            for tensor in tensors:
                if id(module) in paths and not nn.parameter.is_lazy(tensor):
                    found.setdefault(id(tensor), (module, tensor))
    sizes: dict[tuple[str, int], list[int]] = defaultdict(lambda: [0] * 4)

    def add(module: nn.Module, column: int, value: object) -> None:
        for device, size in _sizes(value):
            sizes[paths[id(module)], device][column] += size

    for column, found in ((_PARAMETERS, owners), (_BUFFERS, buffers)):
        for module, tensor in found.values():
            add(module, column, tensor)
    candidates = seen_optimizers() if optimizers is None else map(_innermost, optimizers)
    ours = [each for each in candidates if any(id(tensor) in owners for tensor in _parameters_of(each))]
    states = {
        id(state): (key, state) for each in ours for key, state in each.state.items() if id(key) in owners
    }
    for key, state in states.values():
        add(owners[id(key)][0], _OPTIMIZER, state)
    parameters = [tensor for _, tensor in owners.values()]
    cleared = set() if gradients == "present" else _to_estimate(parameters, ours, gradients == "estimate")
    for module, tensor in owners.values():
        if id(tensor) not in cleared:
            add(module, _GRADIENTS, _gradient_of(tensor))
        elif getattr(module, "sparse", False) is not True:  # a sparse one's size depends on the batch
            add(module, _GRADIENTS, tensor)
    rows = tuple(ModuleState(*key, *columns) for key, columns in sizes.items())
    return ModelState(rows, has_optimizer=bool(ours), gradients_estimated=bool(cleared))


def _to_estimate(parameters: Sequence[torch.Tensor], optimizers: Sequence[Any], always: bool) -> set[int]:
    """The ids of the parameters whose gradients `zero_grad` has taken away, or `always` all that get one."""
    cleared: set[int] = set()
    groups = [(list(_parameters_of(each)), each.state) for each in optimizers] or [(list(parameters), {})]
    for group, state in groups:
        if always or all(_gradient_of(each) is None for each in group):
            # An optimizer keeps state for just those that have had a gradient, but L-BFGS all under one.
            used = {id(key) for key, value in state.items() if value}
            cleared |= used if len(used) > 1 else {id(each) for each in group if each.requires_grad}
    return cleared


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    return parameter.grad if parameter.is_leaf else None  # else torch would warn


def _parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])


def _innermost(optimizer: Any) -> Any:
    """ZeroRedundancyOptimizer keeps this rank's state in an optimizer of its own."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def _sizes(value: object, depth: int = 0) -> Iterator[tuple[int, int]]:
    """The GPU's index or HOST, and the bytes, of each tensor in it."""
    if isinstance(value, torch.Tensor):
        for part in torch_internals.local_parts(value):
            if not part.is_meta:
                yield part.device.index if part.is_cuda else HOST, part.numel() * part.element_size()
    elif depth < 3 and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _sizes(item, depth + 1)
