"""A name for every module that runs in a window. It keeps none of them alive.

A module of the model has its path. Any other is named by the attribute that holds it, or else by its class.
No name depends on an address or on which call came first, so that steps, windows, ranks and runs agree.
"""

import hashlib
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from msgspec.structs import replace
from torch import nn

from lt_modprof.capture.dynamo import is_compilers_own
from lt_modprof.capture.held_modules import Held, attributes_of, held_in
from lt_modprof.capture.module_tree import WalkedModel, type_name, unwrapped, walk
from lt_modprof.profiles.schema import ROOT
from lt_modprof.trace.metadata import ModuleInfo
from lt_modprof.trace.names import module_range

# Of names that a window adds while it records. Later modules count as a part of their callers.
MAX_LATE_NAMES = 5000
_MOST_OBJECTS = 2  # on the way from a holder to a module


@dataclass(slots=True)
class ModuleName:
    path: str
    range: str | None  # None if its calls get none
    is_in_model: bool
    references: "list[weakref.ref[object]]"  # the module's first. Each takes the name out when it dies


@dataclass(frozen=True)
class _Holder:
    reference: "weakref.ref[object]"
    prefix: str  # of the names of what it holds
    row: str | None  # its own, if it is a module


class ModuleNames:
    def __init__(
        self,
        model: nn.Module,
        wrapper: nn.Module | None,
        holders: Sequence[object],
        marks_root: bool,
        force_eager: bool,
    ) -> None:
        """`holders` are a trainer and then its callbacks. With `marks_root`, the root gets no range here."""
        # Also by the id of a module's dictionary of hooks. Shallow copies share that, so a DataParallel
        # replica goes by its original's name.
        self.by_id: dict[int, ModuleName] = {}
        self.infos: dict[str, ModuleInfo] = {}  # parents first
        self.called: set[str] = set()
        self._with_parameters: list[ModuleName] = []
        self._model = weakref.ref(model)
        self._marks_root = marks_root
        self._force_eager = force_eager
        self._origins: dict[str, object] = {}  # who has claimed each name at the top of the tree
        # Where modules of each class were held. One that is made anew may have taken its place there.
        self._places: dict[str, dict[tuple[str, str], _Holder]] = defaultdict(dict)
        self._unheld: set[tuple[str | None, str]] = set()  # a holder's row, and a class that it lacked
        self._most_names = sys.maxsize
        tree = walk(model, force_eager, wrapper)
        self._add(tree, is_in_model=True)
        if wrapper is not None and id(wrapper) not in self.by_id:  # such as DeepSpeed's engine
            self._register(wrapper, ROOT, is_timed=False, is_in_model=True)
        self._origins |= {name: id(model) for name, _ in attributes_of(unwrapped(model))}
        trainers = [
            _Holder(weakref.ref(each), f"{type(each).__name__}." if index else "", None)
            for index, each in enumerate(holders)
            if type(each).__weakrefoffset__
        ]
        scripts = [
            _Holder(weakref.ref(sys.modules[name]), "", None)
            for name in (type(unwrapped(model)).__module__, "__main__")
            if isinstance(sys.modules.get(name), ModuleType)
        ]
        self._outer_holders = [*trainers, *scripts]
        self._search([*map(self._holder_of, tree.modules), *trainers])
        self._search(scripts)  # last, since a variable may be only a second name for something
        self._most_names = len(self.infos) + MAX_LATE_NAMES

    def modules(self) -> Iterator[nn.Module]:
        """Those that are alive, with their wrappers."""
        for key, name in list(self.by_id.items()):
            module = name.references[0]()
            if isinstance(module, nn.Module) and id(module) == key:
                yield module

    def paths(self) -> dict[int, str]:
        """By the id of each module and wrapper."""
        return {id(module): self.by_id[id(module)].path for module in self.modules()}

    def never_called(self) -> Iterator[tuple[str, nn.Module]]:
        """So far. A module whose parent was called is left out: the parent uses its parameters."""
        for name in self._with_parameters:
            if name.path not in self.called:
                parent, module = self.infos[name.path].parent, name.references[0]()
                if isinstance(module, nn.Module) and (parent == ROOT or parent not in self.called):
                    yield name.path, module

    def name_at_call(self, module: nn.Module, caller: nn.Module | None) -> ModuleName | None:
        """For one that was made since the window began, or that no attribute held then. It never raises."""
        try:
            self._name_by_attribute(module, self._model() if caller is None else caller)
            if id(module) not in self.by_id:
                self._name_by_class(module)
            if id(module) not in self.by_id:
                self._register(module, ROOT, is_timed=False, is_in_model=False)
        except Exception:  # a module with ways of its own stays a part of its caller
            return None
        return self.by_id[id(module)]

    def name_as(self, module: nn.Module, name: str) -> None:
        """Unless it has a name, or only strings together modules that have, like `self.layers[:3]`."""
        is_slice = type(module) is nn.Sequential and all(id(child) in self.by_id for child in module)
        if id(module) not in self.by_id and not is_slice:
            self._add(self._walk(module, self._claim(name, origin=None), None), is_in_model=False)

    def _search(self, holders: Sequence[_Holder]) -> None:
        """Names all that these hold. The most direct way to a module gives its name."""
        seen = {id(holder.reference()) for holder in (*holders, *self._outer_holders)}
        found = [
            (holder, each)
            for holder in holders
            for name, value in attributes_of(holder.reference())
            if id(value) not in self.by_id
            for each in held_in(name, value, _MOST_OBJECTS, seen)
        ]
        added: list[nn.Module] = []
        for holder, each in sorted(found, key=lambda pair: pair[1].objects):
            added += self._add_held(holder, each)
        if added:
            self._search([*map(self._holder_of, added)])

    def _holder_of(self, module: nn.Module) -> _Holder:
        path = self.by_id[id(module)].path
        return _Holder(weakref.ref(module), f"{path}." if path else "", path)

    def _name_by_attribute(self, module: nn.Module, caller: nn.Module | None) -> None:
        """It runs inside a step. So it looks where such modules were, and elsewhere in vain just once."""
        kind = type(module).__name__
        for (_, attribute), holder in list(self._places.get(kind, {}).items()):
            if self._finds(module, holder, attribute):
                return
        callers = [self._holder_of(caller)] if caller is not None and id(caller) in self.by_id else []
        for holders in (callers, self._outer_holders):
            if holders and (holders[0].row, kind) not in self._unheld:
                if any(self._finds(module, holder, None) for holder in holders):
                    return
                self._unheld.add((holders[0].row, kind))

    def _finds(self, module: nn.Module, holder: _Holder, attribute: str | None) -> bool:
        """Names the new modules in one attribute, or else those that lie near the surface of any."""
        for name, value in attributes_of(holder.reference()):
            if attribute in (None, name):
                for each in held_in(name, value, _MOST_OBJECTS if attribute else 0, set()):
                    self._add_held(holder, each)
        return id(module) in self.by_id

    def _name_by_class(self, module: nn.Module) -> None:
        inner = unwrapped(module)
        name = type_name(inner)
        if is_compilers_own(inner):
            return
        if type(inner) is nn.Sequential:
            # The class says nothing, and two of them would mix their rows `0` and `1`.
            outline = " ".join(map(type_name, inner.modules()))
            name += f"-{hashlib.blake2s(outline.encode(), digest_size=2).hexdigest()}"
        self.name_as(module, name)

    def _add_held(self, holder: _Holder, held: Held) -> list[nn.Module]:
        """Returns the modules that it has named."""
        if id(held.module) in self.by_id:
            return []
        attribute = held.way[0].name
        path, parent = holder.prefix + attribute, holder.row
        if holder.row is None:
            path = self._claim(path, origin=id(holder.reference()))
        containers = []
        for segment, following in zip(held.way, held.way[1:], strict=False):
            containers.append(ModuleInfo(path, segment.type, parent))
            path, parent = f"{path}.{following.name}", path
        try:
            tree = self._walk(held.module, path, parent)
        except Exception:  # half made, or with ways of its own
            return []
        if tree.infos:  # else it only wraps a module that has a name
            tree.infos[:0] = containers
        for module in tree.modules:
            self._places[type(module).__name__][holder.prefix, attribute] = holder
        self._add(tree, is_in_model=False)
        return tree.modules

    def _claim(self, name: str, origin: object) -> str:
        """The model's own attributes come first, and a trainer may have one of the same name."""
        while self._origins.setdefault(name, origin) != origin:
            name += "_"
        return name

    def _walk(self, module: nn.Module, path: str, parent: str | None) -> WalkedModel:
        def earlier_path(each: nn.Module) -> str | None:
            name = self.by_id.get(id(each))
            return None if name is None else name.path

        return walk(module, self._force_eager, path=path, parent=parent, earlier_path=earlier_path)

    def _add(self, tree: WalkedModel, is_in_model: bool) -> None:
        if len(self.infos) >= self._most_names and any(info.name not in self.infos for info in tree.infos):
            return
        for info in tree.infos:
            first = self.infos.setdefault(info.name, replace(info, in_model=is_in_model))
            kinds = set(first.type.split("/"))
            if info.type not in kinds:  # modules of several classes have taken turns under this name
                self.infos[info.name] = replace(first, type="/".join(sorted({*kinds, info.type})[:4]))
        timed = {id(module) for path, module in tree.timed if path != ROOT or not self._marks_root}
        for module in tree.modules:
            if id(module) not in self.by_id:
                path = tree.paths[id(module)]
                self._register(module, path, id(module) in timed, self.infos[path].in_model)
                if module._parameters:
                    self._with_parameters.append(self.by_id[id(module)])

    def _register(self, module: nn.Module, path: str, is_timed: bool, is_in_model: bool) -> None:
        name = ModuleName(path, module_range(path) if is_timed else None, is_in_model, [])
        for key in (module, module._forward_hooks):
            # Code that clears a module's hooks may leave a plain dict, which has no weak references.
            if type(key).__weakrefoffset__ and self.by_id.setdefault(id(key), name) is name:
                # Python reuses ids. No Python function may run here, since dynamo would compile it.
                name.references.append(weakref.ref(key, partial(self.by_id.pop, id(key))))
