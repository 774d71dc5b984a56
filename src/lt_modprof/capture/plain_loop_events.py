"""What a plain loop does beside its steps: it evaluates, saves, and leaves its process group."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial, wraps
from operator import getitem
from threading import get_ident
from types import MethodType
from typing import Any

import torch
from torch import nn

from lt_modprof.capture.dynamo import dynamo_is_watching, is_compiling
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

is_grad_enabled = torch.is_grad_enabled


class _FollowedMethod:
    """In a class. cloudpickle saves a script's classes whole, and then gets only the method."""

    def __init__(self, follow: Callable[[nn.Module], None], method: Callable[..., Any]) -> None:
        @wraps(method)
        def followed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = method(module, *args, **kwargs)
            follow(module)
            return result

        self._method, self._followed = method, followed

    def __get__(self, module: nn.Module | None, owner: type) -> Callable[..., Any]:
        if module is None:
            return self._method
        return MethodType(self._method if is_compiling() else self._followed, module)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self._method], 0)


class PlainLoopEvents:
    """Tells only of calls on the thread and in the process that made it, and of none in compiled code."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._caller = os.getpid(), get_ident()
        self._classes: set[type] = set()
        # Each model's mode as we last saw it: a wrapper may set `training` before it calls `train`.
        self._modes: dict[int, bool] = {}

    def watch_modes(self, models: Iterable[nn.Module], changed: Callable[[bool], None]) -> None:
        """In place of the models watched so far, which it does not keep alive. `changed` gets the mode."""

        def follow(module: nn.Module) -> None:
            if self._is_ours() and modes.get(id(module), module.training) != module.training:
                modes[id(module)] = module.training
                changed(module.training)

        modes = self._modes
        modes.clear()
        for model in models:
            modes[id(model)] = model.training
            if type(model) not in self._classes:  # not nn.Module's: some loops call `train()` in every step
                self._classes.add(type(model))
                self._patches.wrap(Patch.MODEL_MODES, type(model), "train", partial(_FollowedMethod, follow))

    def around_saving(self, around: Callable[[], AbstractContextManager[object]]) -> None:
        def timing(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def save(*args: Any, **kwargs: Any) -> Any:
                if not self._is_ours():
                    return original(*args, **kwargs)
                with around():
                    return original(*args, **kwargs)

            save.__module__ = "torch"  # where pickle must find it
            return save

        self._patches.wrap(Patch.PLAIN_LOOP_CALLS, torch, "save", timing)

    def before_leaving_the_group(self, leave: Callable[[], None]) -> None:
        """Its store may end with it."""

        def preceded(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def destroy_process_group(group: Any = None) -> Any:
                if self._is_ours() and group in (None, torch.distributed.group.WORLD):
                    leave()
                return original(group)

            destroy_process_group.__module__ = "torch.distributed"
            return destroy_process_group

        self._patches.wrap(Patch.PLAIN_LOOP_CALLS, torch.distributed, "destroy_process_group", preceded)

    def _is_ours(self) -> bool:
        return not (is_compiling() or dynamo_is_watching()) and (os.getpid(), get_ident()) == self._caller
