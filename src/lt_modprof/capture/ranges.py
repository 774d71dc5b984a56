"""Named ranges around module calls, for the length of one window. Nothing is stored on a module.

We replace `nn.Module.__call__` with a descriptor. Through the class it still shows torch's own function,
which is what dynamo's guards look at. Hooks would be copied with the module, cause recompilations, and
turn off the fast path of a frozen TransformerEncoderLayer.

For a module that has hooks, newer versions of dynamo look into the class's dictionary instead. Once such
code is compiled, we leave `__call__` alone, and step in where it asks the module for its compiled call.
That is the slower way, since it passes every attribute of every module through Python.
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from lt_modprof.capture import dynamo, torch_internals
from lt_modprof.capture.dynamo import is_compiling
from lt_modprof.capture.module_names import ModuleName, ModuleNames
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.trace.metadata import ThreadCall
from lt_modprof.trace.names import FETCH_RANGE

_CALLS_PER_CHECK = 256
_MAX_THREAD_CALLS = 50_000


class Ranges:
    """Counts module calls from the start, and gives them ranges once `recording` is set."""

    def __init__(self, names: ModuleNames, check_size: Callable[[], None], device_type: str) -> None:
        """`check_size` is called every so many calls on the training thread, and may `remove` us."""
        self._device_type = device_type
        self.recording = False
        self.calls = 0
        self.calls_without_grad = 0
        self.autocast: torch.dtype | None = None  # if any module was called under it
        self.thread_calls: list[ThreadCall] = []
        self.input_elements: dict[str, list[int]] = defaultdict(list)  # by path, for each recorded call
        self._new = torch_internals.range_class()
        self._open: dict[Any, nn.Module | None] = {}  # in order of opening, each with its module
        self._fetch: object = None  # the range of the latest
        self._check_size = check_size
        self._names = names
        self._original = nn.Module.__call__
        self._descriptor = _InstanceMethod(self._module_call(), self._original)
        offer = _offering_as_compiled_call(self._descriptor.ours, self._original)
        # No plain function, or a strict export would refuse every module.
        self._get_attribute = _InstanceMethod(offer, object.__getattribute__)
        self._patches = Patches()
        self._until_removed = Patches()
        self._is_wanted = False

    def install(self) -> None:
        ours = self._descriptor.ours, self._get_attribute.ours
        for function in (_InstanceMethod.__get__, *ours, self._call_unrecorded):
            dynamo.hide_from_dynamo(function.__code__)
        # Dynamo would trace into our function if it saw it, and compile again once that has gone.
        stand_aside, come_back = partial(self._want, False), partial(self._want, True)
        self._until_removed.add(Patch.MODULE_CALLS, "__call__", stand_aside)
        dynamo.around_compilation(self._until_removed, stand_aside, come_back)
        come_back()

    def renew(self) -> None:
        """torch.fx and torch.export replace `__call__` too, and put back torch's function, not ours."""
        in_place, original = vars(nn.Module), self._original
        if not self._is_wanted or in_place["__call__"] is not original or "__getattribute__" in in_place:
            return
        if torch_internals.only_picks_the_call(original) and dynamo.is_guarded(original):
            self._patches.set(Patch.MODULE_CALLS, nn.Module, "__getattribute__", self._get_attribute)
        else:
            self._patches.set(Patch.MODULE_CALLS, nn.Module, "__call__", self._descriptor)

    def begin(self, name: str) -> object:
        self.renew()
        opened = self._new(name)
        opened.__enter__()
        self._open[opened] = None
        if name == FETCH_RANGE:
            self._fetch = opened
        return opened

    def end(self, opened: Any) -> None:
        if opened in self._open:
            del self._open[opened]
            opened.__exit__(None, None, None)

    def remove(self) -> None:
        """A range that outlived its profiler would write into freed memory, so end them all now."""
        self.recording = False
        self._until_removed.undo()
        for opened in reversed(list(self._open)):
            self.end(opened)

    def _want(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self._patches.undo()
        self.renew()

    def _module_call(self) -> Callable[..., Any]:
        names, original, training_thread = self._names.by_id, self._original, threading.get_ident()
        called = self._names.called
        name_new_module = dynamo.unseen_by_dynamo(self._name_new_module)
        is_recorded, override = torch_internals.this_thread_is_recorded, dynamo.CALL_OVERRIDE
        is_torchs = torch_internals.only_picks_the_call(original)

        # It takes the place of torch's frame where it can, so a deep model recurses no deeper with us.
        # Dynamo may be watching, and only this frame is hidden from it: hence no `begin` and `end`.
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():  # an export, which calls no callback of dynamo's
                return original(module, *args, **kwargs)
            call: Callable[..., Any] = MethodType(original, module)
            if is_torchs:
                call = getattr(module, override)
                if call is None:
                    call = module._call_impl
            found = names.get(id(module)) or names.get(id(module.__dict__.get("_forward_hooks")))
            if found is None or not found.is_in_model:
                if self._fetch in self._open:  # a dataset's transforms are a part of loading
                    return call(*args, **kwargs)
                if found is None and self.recording and is_recorded():
                    found = name_new_module(module)
            if found is None or found.range is None:
                return call(*args, **kwargs)
            called.add(found.path)
            self.calls += 1
            self.calls_without_grad += not torch.is_grad_enabled()
            if self.autocast is None and torch.is_autocast_enabled(self._device_type):
                self.autocast = torch.get_autocast_dtype(self._device_type)
            if (
                self.recording
                and not self.calls % _CALLS_PER_CHECK
                and threading.get_ident() == training_thread
            ):
                self._check_size()
            if not self.recording:
                return call(*args, **kwargs)
            elements = 0
            for value in (*args, *kwargs.values()):
                if type(value) is torch.Tensor:  # a subclass would run code of its own
                    elements += torch.numel(value)  # the method would add a node to a `jit.trace`
            self.input_elements[found.path].append(elements)
            if not is_recorded():
                return self._call_unrecorded(found.path, call, args, kwargs)
            opened = self._new(found.range)
            opened.__enter__()
            self._open[opened] = module
            try:
                return call(*args, **kwargs)
            finally:
                if opened in self._open:
                    del self._open[opened]
                    opened.__exit__(None, None, None)

        return __call__

    def _name_new_module(self, module: nn.Module) -> ModuleName | None:
        callers = [each for each in list(self._open.values()) if each is not None]
        return self._names.name_at_call(module, callers[-1] if callers else None)

    def _call_unrecorded(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """torch.profiler sees no operator on other threads, only their kernels. So note the call here."""
        next_node = torch_internals.next_sequence_number
        first_node, start = next_node(), time.time_ns()
        try:
            return call(*args, **kwargs)
        finally:
            end, ids = time.time_ns(), (threading.get_native_id(), threading.get_ident())
            if len(self.thread_calls) < _MAX_THREAD_CALLS:
                self.thread_calls.append(ThreadCall(path, *ids, start, end, first_node, next_node()))


def _offering_as_compiled_call(ours: Callable[..., Any], module_call: Any) -> Callable[[nn.Module, str], Any]:
    """A `__getattribute__` that gives `ours` to torch's `__call__`, and the truth to everyone else."""
    override, get = dynamo.CALL_OVERRIDE, object.__getattribute__
    asker = getattr(module_call, "__code__", None)

    def __getattribute__(module: nn.Module, name: str) -> Any:
        if name != override:
            return get(module, name)
        caller: Any = sys._getframe(1)
        while caller.f_code.co_name == "__getattribute__":  # a subclass's own
            caller = caller.f_back
        return MethodType(ours, module) if caller.f_code is asker else get(module, name)

    return __getattribute__


class _InstanceMethod:
    """Ours through an instance, and the original through the class."""

    def __init__(self, ours: Callable[..., Any], original: Callable[..., Any]) -> None:
        self.ours = ours
        self._original = original

    def __get__(self, module: nn.Module | None, owner: type = nn.Module) -> Callable[..., Any]:
        if module is None:
            if is_compiling():
                return self._original
            caller = sys._getframe(1).f_code  # a module's own `__call__` may name its base class
            is_override = caller.co_name == "__call__" and owner.__name__ in caller.co_names
            return self.ours if is_override else self._original
        return MethodType(self._original if is_compiling() else self.ours, module)
