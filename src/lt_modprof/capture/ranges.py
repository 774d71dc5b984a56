"""Named ranges around modules and methods, for the length of one window.

Modules get theirs through the attribute that `module.compile()` uses, rather than through hooks.
Dynamo goes straight to `forward`, so nothing is compiled again; and a hook would turn off the
fast path of a frozen TransformerEncoderLayer, which changes its results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lt_modprof.capture import torch_internals
from lt_modprof.capture.patches import Patches

_is_compiling = torch.compiler.is_compiling


class Ranges:
    def __init__(self) -> None:
        self.active = True
        self.new = torch_internals.range_class()
        self.open: dict[Any, None] = {}  # in order of opening
        self._patches = Patches()
        self._hooks: list[Any] = []
        torch_internals.hide_from_dynamo(_InRange.__call__.__code__)

    def around_module(self, module: nn.Module, name: str) -> None:
        call = torch_internals.overridable_call(module)
        if call is not None:
            self._patches.set(module, torch_internals.CALL_OVERRIDE, _ModuleInRange(self, name, call))
        elif not isinstance(module, torch.jit.ScriptModule):  # those refuse hooks
            entered: list[Any] = []
            begin = _Hook(lambda: entered.append(self.begin(name)))
            end = _Hook(lambda: self.end(entered.pop() if entered else None))
            self._hooks.append(module.register_forward_pre_hook(begin, prepend=True))
            self._hooks.append(module.register_forward_hook(end, always_call=True))

    def around_method(self, owner: object, method: str, name: str) -> None:
        self._patches.set(owner, method, _InRange(self, name, getattr(owner, method)))

    def begin(self, name: str) -> object:
        opened = self.new(name)
        opened.__enter__()
        self.open[opened] = None
        return opened

    def end(self, opened: Any) -> None:
        if opened in self.open:
            del self.open[opened]
            opened.__exit__(None, None, None)

    def remove(self) -> None:
        """A range that outlived its profiler would write into freed memory, so end them all now."""
        self.active = False
        self._patches.undo()
        while self._hooks:
            self._hooks.pop().remove()
        for opened in reversed(list(self.open)):
            self.end(opened)


class _InRange:
    def __init__(self, ranges: Ranges, name: str, call: Callable[..., Any]) -> None:
        self._ranges = ranges
        self._name = name
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Calls nothing of ours: only this one frame is hidden from dynamo.
        ranges = self._ranges
        if _is_compiling() or not ranges.active:
            return self._call(*args, **kwargs)
        opened = ranges.new(self._name)
        opened.__enter__()
        ranges.open[opened] = None
        try:
            return self._call(*args, **kwargs)
        finally:
            if opened in ranges.open:
                del ranges.open[opened]
                opened.__exit__(None, None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._call,)


class _ModuleInRange(_InRange):
    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy it becomes None, the attribute's default, and a pickle needs nothing of ours to load."""
        return dict.get, ({}, "")


class _Hook:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, *args: object) -> None:
        if not _is_compiling():
            self._action()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (bool,)  # does nothing in a copy
