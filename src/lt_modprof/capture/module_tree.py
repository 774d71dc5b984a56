"""Walks a model: each module's path as its author knows it, and which modules can be given a range."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lt_modprof.capture.dynamo import compiled_in_place
from lt_modprof.capture.torch_internals import (
    FLAT_PARAMETER,
    flattened_parameters,
    own_tensors,
)
from lt_modprof.profiles.schema import ROOT
from lt_modprof.trace.metadata import ModuleInfo
from lt_modprof.trace.names import COMPILED_SEGMENT, WRAPPER_SEGMENTS

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass
class WalkedModel:
    infos: list[ModuleInfo] = field(default_factory=list)  # parents first
    timed: list[tuple[str, nn.Module]] = field(default_factory=list)  # the modules to put a range around
    paths: dict[int, str] = field(default_factory=dict)  # by the id of each module and wrapper
    modules: list[nn.Module] = field(default_factory=list)  # those in `paths`


def walk(
    model: nn.Module,
    force_eager: bool = False,
    wrapper: nn.Module | None = None,
    *,
    path: str = ROOT,
    parent: str | None = None,
    earlier_path: Callable[[nn.Module], str | None] = lambda _: None,
) -> WalkedModel:
    """`wrapper` is what a trainer has put around the model. Only FSDP1's knows the root's whole shapes.

    A module that has an `earlier_path`, from another walk, is left out with all below it.
    """
    tree = WalkedModel()
    paths = tree.paths
    children = _Children()
    shapes = _Shapes(model, wrapper, children)
    pending: list[tuple[nn.Module, str, str | None]] = [(model, path, parent)]
    while pending:
        outermost, path, parent = pending.pop()
        *wrappers, module = children.layers(outermost)
        # A shared module goes by its first name, as in named_modules(), and so does a second wrapper of it.
        first = paths.get(id(module), earlier_path(module))
        name = path if first is None else first
        paths |= {id(each): name for each in wrappers}
        tree.modules += wrappers
        tree.timed += [(name, each) for each in wrappers if _runs_something_else(each, children)]
        if first is not None:
            continue
        paths[id(module)] = path
        tree.modules.append(module)
        tree.timed.append((path, module))
        compiled = not force_eager and any(map(children.is_compiled, (*wrappers, module)))
        code_of = _base_with_code(type(module))
        tree.infos.append(
            ModuleInfo(path, type_name(module), parent, *shapes.of(module), compiled, code_of=code_of)
        )
        pending += [
            (child, f"{path}.{name}" if path else name, path)
            for name, child in reversed(children.of(module).items())
        ]
    return tree


def unwrapped(module: nn.Module) -> nn.Module:
    return _Children().layers(module)[-1]


def _runs_something_else(wrapper: nn.Module, children: "_Children") -> bool:
    """Compiled code, or replicas on other threads. Then the wrapper's call stands for the module's."""
    if isinstance(wrapper, nn.DataParallel):
        return len(wrapper.device_ids) > 1
    return children.is_compiled(wrapper)


class _Children:
    """Asks each module for its children once, since that is most of a walk's time."""

    def __init__(self) -> None:
        self._known: dict[int, dict[str, nn.Module]] = {}

    def of(self, module: nn.Module) -> dict[str, nn.Module]:
        if id(module) not in self._known:
            self._known[id(module)] = dict(module.named_children())
        return self._known[id(module)]

    def layers(self, module: nn.Module) -> list[nn.Module]:
        """A module's wrappers from the outside in, and then the module itself."""
        layers = [module]
        while self.of(layers[-1]):
            children = self.of(layers[-1])
            names = {"module"} if isinstance(layers[-1], _PARALLEL_WRAPPERS) else WRAPPER_SEGMENTS
            inner = next((child for name, child in children.items() if name in names), None)
            if inner is None:
                break
            layers.append(inner)
        return layers

    def is_compiled(self, module: nn.Module) -> bool:
        return compiled_in_place(module) or COMPILED_SEGMENT in self.of(module)


def type_name(module: nn.Module) -> str:
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):  # torch is removing TorchScript
        return str(getattr(module, "original_name", "ScriptModule"))
    kind = type(module)
    if any(base.__name__ == "FSDPModule" for base in kind.__bases__):  # fully_shard swaps in a subclass
        return kind.__name__.removeprefix("FSDP")
    return kind.__name__


def _base_with_code(kind: type) -> str | None:
    """A subclass that only sets itself up differently runs the same lines as its base."""
    base = kind
    while len(base.__bases__) == 1 and base.__bases__[0] is not nn.Module and not _has_methods(base):
        base = base.__bases__[0]
    return None if base is kind else base.__name__


def _has_methods(kind: type) -> bool:
    """Whatever binds to an instance counts, such as a property."""
    return any(hasattr(type(value), "__get__") for name, value in vars(kind).items() if name != "__init__")


class _Shapes:
    """Each module's signature and parameter count, children included, as they are before any sharding."""

    def __init__(self, model: nn.Module, wrapper: nn.Module | None, children: _Children) -> None:
        self._children = children
        self._known: dict[int, tuple[str, int]] = {}
        self._sizes: dict[int, dict[int, int]] = defaultdict(dict)  # with children, by each parameter's id
        self._sharded: dict[int, dict[str, torch.Size]] = {}
        children_first: list[nn.Module] = []
        pending = [(each, False) for each in (model, wrapper) if each is not None]
        while pending:  # no recursion: a model may be nested as deeply as Python can call it
            module, is_expanded = pending.pop()
            if is_expanded:
                children_first.append(module)
            elif id(module) not in self._known:
                self._known[id(module)] = ("", 0)  # ends the descent if a module contains its own ancestor
                for owner, name, shape in flattened_parameters(module):
                    self._sharded.setdefault(id(owner), {})[name] = shape
                pending += [(module, True), *((child, False) for child in children.of(module).values())]
        for module in children_first:
            self._known[id(module)] = self._measure(module)

    def of(self, module: nn.Module) -> tuple[str, int]:
        """A tied weight counts once."""
        return self._known[id(module)][0], sum(self._sizes[id(module)].values())

    def _measure(self, module: nn.Module) -> tuple[str, int]:
        # A lazy parameter has no shape yet, and is equal to no other.
        found: dict[str, tuple[int, object]] = {
            name: (id(each), id(each) if is_lazy(each) else getattr(each, "ds_shape", each.shape))  # ZeRO-3
            for name, each in module.named_parameters(recurse=False)
            if name != FLAT_PARAMETER
        }
        found |= {name: (id(shape), shape) for name, shape in self._sharded.get(id(module), {}).items()}
        own, sizes, below = {name: shape for name, (_, shape) in found.items()}, self._sizes[id(module)], {}
        sizes |= {key: shape.numel() for key, shape in found.values() if isinstance(shape, torch.Size)}
        for name, child in self._children.of(module).items():
            inner = id(self._children.layers(child)[-1])
            below[name] = self._known[inner]
            sizes |= self._sizes[inner]
        # Stored signatures were made with this count, in which a tied weight is there for each use.
        count = sum(shape.numel() for shape in own.values() if isinstance(shape, torch.Size))
        described = repr((type_name(module), sorted(own.items()), below))
        digest = hashlib.blake2s(described.encode(), digest_size=6)
        return digest.hexdigest(), count + sum(each[1] for each in below.values())


def gpus_of(model: nn.Module, device: torch.device | None) -> list[torch.device]:
    """Those that hold the model, and `device` if that is one."""
    devices = {tensor.device for module in model.modules() for tensor in own_tensors(module)} | {device}
    return sorted((each for each in devices if each is not None and each.type == "cuda"), key=str)


def describe_batch(batch: object) -> str | None:
    """The shapes of a batch's first few tensors, so that a comparison can point out a change."""
    return describe_shapes(batch_shapes(batch))


def describe_shapes(shapes: Sequence[Sequence[int]]) -> str | None:
    return " ".join(f"[{','.join(map(str, shape))}]" for shape in shapes) or None


def batch_shapes(batch: object, depth: int = 0) -> list[torch.Size]:
    """It runs in every step, hence the short cut for a plain tensor."""
    items: Iterable[object]
    if isinstance(batch, (list, tuple)):
        items = batch[:4]
    elif type(batch) is not dict and isinstance(batch, torch.Tensor):
        return [] if batch.is_nested else [batch.shape]
    elif isinstance(batch, (dict, Mapping)):
        items = islice(batch.values(), 4)
    else:
        return []
    shapes = []
    for item in items if depth <= 2 else ():
        if type(item) is torch.Tensor and not item.is_nested:
            shapes.append(item.shape)
        else:
            shapes += batch_shapes(item, depth + 1)
    return shapes
