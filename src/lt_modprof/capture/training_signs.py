"""Tells of each backward pass and each optimizer step in this process, once it has ended."""

import os
from collections.abc import Callable
from functools import partial, wraps
from threading import get_ident
from types import CodeType, FunctionType
from typing import Any, Literal, Protocol, cast

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lt_modprof.capture import dynamo
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

_NO_THREAD = -1


class SignListener(Protocol):
    """No method may raise."""

    def trained(self, optimizer: Optimizer | None, was_skipped: bool) -> None:
        """A step of the optimizer has ended, or with None a backward pass."""

    def loader_began(self) -> None: ...
    def will_compile(self) -> None: ...


def _call(function: Callable[..., None], *args: object) -> None:
    function(*args)


class TrainingSigns:
    """Only the outermost calls count: a closure or a checkpoint runs backward inside another."""

    def __init__(self, listener: SignListener) -> None:
        self._listener = listener
        self._is_inside = False  # a call that counts
        self._has_stepped = False  # an optimizer, in that call
        self._trainer: int | None = None  # the thread of the first sign
        self._wrapper_code: CodeType | None = None  # which all of them share
        self._unseen_by_dynamo: Callable[..., None] | None = None  # until anything is compiled

    def install(self, patches: Patches) -> None:
        """Before the first optimizer is made."""
        follow_backward = partial(self._followed, "backward")
        patches.wrap(Patch.TRAINING_SIGNS, torch.autograd, "_engine_run_backward", follow_backward)
        patches.wrap(Patch.TRAINING_SIGNS, torch.amp.GradScaler, "step", partial(self._followed, "scaler"))
        patches.wrap(Patch.TRAINING_SIGNS, torch, "compile", self._following_compile)
        patches.wrap(Patch.TRAINING_SIGNS, DataLoader, "__iter__", self._following_loader)
        if hasattr(os, "register_at_fork"):  # asking for the process's id would cost a microsecond a call
            patches.add(Patch.TRAINING_SIGNS, "register_at_fork", lambda: None)
            os.register_at_fork(after_in_child=self._forked)
        # A step hook would run inside the optimizer's range, where no step of ours can end.
        add_hooks = Optimizer.profile_hook_step
        ours = staticmethod(lambda step: self._followed("step", add_hooks(step)))
        patches.set(Patch.TRAINING_SIGNS, Optimizer, "profile_hook_step", ours)

    def _forked(self) -> None:
        """What trains is the parent's, if it has begun."""
        if self._trainer is not None:
            self._trainer = _NO_THREAD

    def _following_loader(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def __iter__(loader: object) -> Any:
            if not dynamo.is_compiling():
                (self._unseen_by_dynamo or _call)(self._listener.loader_began)
            return original(loader)

        return __iter__

    def _following_compile(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def compile(*args: Any, **kwargs: Any) -> Any:
            compiled = original(*args, **kwargs)
            if not dynamo.is_compiling() and self._wrapper_code is not None:  # only now is dynamo loaded
                dynamo.hide_from_dynamo(self._wrapper_code)
                self._unseen_by_dynamo = dynamo.uncompiled(_call)
                self._listener.will_compile()
            return compiled

        return compile

    def _followed(
        self, kind: Literal["backward", "step", "scaler"], original: Callable[..., Any]
    ) -> Callable[..., Any]:
        # Dynamo may be watching, and only this frame is hidden from it. So it calls nothing of ours directly.
        @wraps(original)
        def followed(*args: Any, **kwargs: Any) -> Any:
            unseen = self._unseen_by_dynamo
            if unseen is not None and dynamo.is_compiling():
                return original(*args, **kwargs)
            if get_ident() != self._trainer:
                if self._trainer is not None:
                    return original(*args, **kwargs)
                self._trainer = get_ident()
            if self._is_inside:
                self._has_stepped |= kind == "step"
                return original(*args, **kwargs)
            self._is_inside, self._has_stepped = True, kind == "step"
            try:
                result = original(*args, **kwargs)
            finally:
                self._is_inside = False
            optimizer = None
            if kind == "step":
                optimizer = args[0]
            elif kind == "scaler":
                optimizer = args[1] if args[1:] else kwargs["optimizer"]
            elif not kwargs.get("accumulate_grad"):  # `autograd.grad`, as for a gradient penalty
                return result
            if unseen is None:
                self._listener.trained(optimizer, not self._has_stepped)
            else:
                unseen(self._listener.trained, optimizer, not self._has_stepped)
            return result

        self._wrapper_code = cast("FunctionType", followed).__code__
        return followed
