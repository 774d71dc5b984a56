"""The module calls that were compiled into one graph, and where in a model they can be."""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from lt_modprof.capture.module_names import ModuleNames
from lt_modprof.trace.graphs import GraphRoot, Member, RootCandidate


class TracedCall(NamedTuple):
    key: str  # names the call on every node that was made during it
    module: nn.Module | None
    reached_from: nn.Module | None  # the local variable that its expression begins with, if a module


@dataclass
class _TracedRoot:
    kind: type
    instance: "weakref.ref[nn.Module]"
    borrowed: bool
    is_attribute: bool  # reached through another module, as `self.teachers[0]`, and so no argument
    paths: dict[int, tuple[str, type]] = field(default_factory=dict)  # of members, from the root


class Members:
    """Holds no module: a graph outlives the model that it was compiled for, and can serve another."""

    def __init__(
        self,
        operations: Iterable[tuple[str, Sequence[TracedCall]]],
        begun: Container[str],
        running: nn.Module | None,
    ) -> None:
        """Each operation comes with the calls around it, outermost first. Earlier graphs hold `begun`.

        `running` is the module whose call led to the compiled function.
        """
        self.index: dict[str, int] = {}
        self.calls: list[Member] = []
        self._roots: dict[int, _TracedRoot] = {}
        below: dict[int, dict[int, str]] = {}
        outline: list[tuple[str, int | None]] = []
        for operation, stack in operations:
            caller = None
            for depth, call in enumerate(stack):
                if call.key not in self.index:
                    self.index[call.key] = len(self.calls)
                    self.calls.append(Member(caller, call.key in begun))
                    candidates = [call.reached_from, *(each.module for each in stack[: depth + 1])]
                    self._add_to_root(call, candidates, below, running)
                caller = self.index[call.key]
            outline.append((operation, caller))
        # The compile cache knows nothing of modules. This tells whether an entry's members are these.
        described = repr((outline, [call.caller for call in self.calls]))
        self.structure = hashlib.blake2s(described.encode(), digest_size=8).hexdigest()

    def _add_to_root(
        self,
        call: TracedCall,
        candidates: list[nn.Module | None],
        below: dict[int, dict[int, str]],
        running: nn.Module | None,
    ) -> None:
        for module in candidates:
            if module is None:
                continue
            if id(module) not in below:
                below[id(module)] = {id(each): path for path, each in module.named_modules()}
            path = below[id(module)].get(id(call.module))
            if path is not None:
                if id(module) not in self._roots:
                    borrowed = _is_borrowed(module, running)
                    is_attribute = call.reached_from is not None and call.reached_from is not module
                    self._roots[id(module)] = _TracedRoot(
                        type(module), weakref.ref(module), borrowed, is_attribute
                    )
                self._roots[id(module)].paths[self.index[call.key]] = (path, type(call.module))
                return

    def roots(self, model: "ModelIndex") -> tuple[GraphRoot, ...]:
        roots = []
        for root in self._roots.values():
            instance = root.instance()
            roots.append(
                GraphRoot(
                    members=tuple(root.paths),
                    placements=model.placements(root),
                    foreign=instance is not None and id(instance) not in model.paths,
                    borrowed=root.borrowed,
                )
            )
        return tuple(roots)


def _is_borrowed(module: nn.Module, running: nn.Module | None) -> bool:
    if running is None or running is module:
        return False
    return type(running) is type(module) or not any(each is module for each in running.modules())


class ModelIndex:
    def __init__(self, names: ModuleNames) -> None:
        self.paths = names.paths()
        self._names = names
        self._of_kind: dict[type, list[nn.Module]] = defaultdict(list)
        for module in names.modules():
            self._of_kind[type(module)].append(module)

    def placements(self, root: _TracedRoot) -> tuple[RootCandidate, ...]:
        found, members = [], list(root.paths.values())
        for candidate in self._of_kind.get(root.kind, ()):
            modules = [_descend(candidate, path) for path, _ in members]
            pairs = zip(modules, members, strict=True)
            if all(type(module) is wanted and id(module) in self.paths for module, (_, wanted) in pairs):
                paths = tuple(self.paths[id(module)] for module in modules)
                found.append(RootCandidate(self.paths[id(candidate)], paths, self._is_apart(candidate, root)))
        return tuple(found)

    def _is_apart(self, candidate: nn.Module, root: _TracedRoot) -> bool:
        """An idle copy of the model, such as an average of its weights, must not make a graph ambiguous."""
        name, compiled_for = self._names.by_id[id(candidate)], self._names.by_id.get(id(root.instance()))
        if compiled_for is None or compiled_for.is_in_model:
            return not name.is_in_model
        if name.is_in_model or not root.is_attribute:
            return name.is_in_model
        # Equal blocks share a graph, and each may hold a module of its own in the same way.
        ours, theirs = name.path.split("."), compiled_for.path.split(".")
        return len(ours) != len(theirs) or ours[-2:] != theirs[-2:]


def _descend(root: nn.Module, path: str) -> nn.Module | None:
    module: nn.Module | None = root
    for name in filter(None, path.split(".")):
        module = None if module is None else module._modules.get(name)
    return module
