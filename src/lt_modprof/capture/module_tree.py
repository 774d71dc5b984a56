"""Walks a model: each module's path as its author knows it, and which modules can be given a range."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from lt_modprof.capture.torch_internals import compiled_in_place, dynamo_has_compiled
from lt_modprof.schema import ROOT
from lt_modprof.trace.metadata import ModuleInfo
from lt_modprof.trace.names import COMPILED_SEGMENT, WRAPPER_SEGMENTS

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass
class ModuleTree:
    infos: list[ModuleInfo] = field(default_factory=list)  # parents first
    timed: list[tuple[str, nn.Module]] = field(default_factory=list)  # the modules to put a range around


def walk(model: nn.Module, force_eager: bool = False) -> ModuleTree:
    tree = ModuleTree()
    seen: dict[int, str] = {}
    shapes = _Shapes()
    pending: list[tuple[nn.Module, str, str | None, bool]] = [(model, ROOT, None, True)]
    while pending:
        outermost, path, parent, reachable = pending.pop()
        layers = _layers(outermost)
        module = layers[-1]
        compiled = None if force_eager else next(filter(_is_compiled, layers), None)
        if id(module) in seen:  # a shared module goes by its first name, as in named_modules()
            if compiled is not None and reachable and all(each is not compiled for _, each in tree.timed):
                tree.timed.append(
                    (seen[id(module)], compiled)
                )  # such as `self.fast = torch.compile(self.net)`
            continue
        seen[id(module)] = path
        # DataParallel's replicas copy each module's attributes, and ours would call the original.
        replicating = next(
            (e for e in layers if isinstance(e, nn.DataParallel) and len(e.device_ids) > 1), None
        )
        boundary = next((each for each in layers if each is compiled or each is replicating), None)
        if reachable:
            tree.timed.append((path, module if boundary is None else boundary))
        tree.infos.append(
            ModuleInfo(path, _type_name(module), parent, *shapes.of(module), compiled is not None)
        )
        pending += [
            (child, f"{path}.{name}" if path else name, path, reachable and boundary is None)
            for name, child in reversed(list(module.named_children()))
        ]
    if not force_eager and dynamo_has_compiled() and not any(info.compiled for info in tree.infos):
        # A function was compiled, and we cannot see what it calls. Dynamo follows a `__call__` of the
        # module's own into torch's, and would notice our range there.
        tree.timed = [
            (path, module)
            for path, module in tree.timed
            if path == ROOT or type(module).__call__ is nn.Module.__call__ or _is_compiled(module)
        ]
    return tree


def _layers(module: nn.Module) -> list[nn.Module]:
    """A module's wrappers from the outside in, and then the module itself."""
    layers = [module]
    while True:
        children = dict(layers[-1].named_children())
        names = {"module"} if isinstance(layers[-1], _PARALLEL_WRAPPERS) else WRAPPER_SEGMENTS
        inner = next((child for name, child in children.items() if name in names), None)
        if inner is None:
            return layers
        layers.append(inner)


def _is_compiled(module: nn.Module) -> bool:
    return compiled_in_place(module) or any(name == COMPILED_SEGMENT for name, _ in module.named_children())


def _type_name(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", "ScriptModule"))
    kind = type(module)
    if any(base.__name__ == "FSDPModule" for base in kind.__bases__):  # fully_shard swaps in a subclass
        return kind.__name__.removeprefix("FSDP")
    return kind.__name__


class _Shapes:
    """Each module's signature and parameter count, children included."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, int]] = {}

    def of(self, module: nn.Module) -> tuple[str, int]:
        if id(module) not in self._known:
            self._known[id(module)] = ("", 0)  # ends the descent if a module contains its own ancestor
            # A lazy parameter has no shape yet, and is equal to no other.
            own = {
                name: id(each) if nn.parameter.is_lazy(each) else each.shape
                for name, each in module.named_parameters(recurse=False)
            }
            below = {name: self.of(_layers(child)[-1]) for name, child in module.named_children()}
            count = sum(shape.numel() for shape in own.values() if isinstance(shape, torch.Size))
            digest = hashlib.blake2s(repr((_type_name(module), own, below)).encode(), digest_size=6)
            self._known[id(module)] = (digest.hexdigest(), count + sum(each[1] for each in below.values()))
        return self._known[id(module)]


def gpus_of(model: nn.Module) -> set[torch.device]:
    return {
        tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.device.type == "cuda"
    }


def describe_batch(batch: object, depth: int = 0) -> str | None:
    """The shapes of a batch's first few tensors, so that a comparison can point out a change."""
    if isinstance(batch, torch.Tensor):
        return None if batch.is_nested else f"[{','.join(map(str, batch.shape))}]"
    items = list(batch.values()) if isinstance(batch, Mapping) else batch
    if depth > 2 or not isinstance(items, list | tuple):
        return None
    return " ".join(filter(None, (describe_batch(item, depth + 1) for item in items[:4]))) or None


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
