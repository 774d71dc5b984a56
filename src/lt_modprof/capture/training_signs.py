"""Tells of each backward pass and each optimizer step in this process, once it has ended."""

import os
from collections.abc import Callable
from functools import wraps
from threading import get_ident
from types import CodeType, FunctionType
from typing import Any, Protocol, cast

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lt_modprof.capture import dynamo
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

_NO_THREAD = -1


class SignListener(Protocol):
    """No method may raise."""

    def backward_ended(self) -> None: ...
    def optimizer_ended(self, optimizer: Optimizer, was_skipped: bool) -> None: ...
    def loader_began(self) -> None: ...
    def will_compile(self) -> None: ...


def _call(function: Callable[..., None], *args: object) -> None:
    function(*args)


class TrainingSigns:
    """Only the outermost calls count: a closure or a checkpoint runs backward inside another."""

    def __init__(self, listener: SignListener) -> None:
        self._listener = listener
        self._depth = 0
        self._steps = 0
        self._trainer: int | None = None  # the thread of the first sign
        self._wrapper_code: CodeType | None = None  # which all of them share
        self._unseen_by_dynamo: Callable[..., None] | None = None  # until anything is compiled

    def install(self, patches: Patches) -> None:
        """Before the first optimizer is made."""
        patches.wrap(Patch.TRAINING_SIGNS, torch.autograd, "_engine_run_backward", self._following_backward)
        patches.wrap(Patch.TRAINING_SIGNS, torch.amp.GradScaler, "step", self._following_scaler)
        patches.wrap(Patch.TRAINING_SIGNS, torch, "compile", self._following_compile)
        patches.wrap(Patch.TRAINING_SIGNS, DataLoader, "__iter__", self._following_loader)
        if hasattr(os, "register_at_fork"):  # asking for the process's id would cost a microsecond a call
            patches.add(Patch.TRAINING_SIGNS, "register_at_fork", lambda: None)
            os.register_at_fork(after_in_child=self._forked)
        # A step hook would run inside the optimizer's range, where no step of ours can end.
        add_hooks = Optimizer.profile_hook_step
        ours = staticmethod(lambda step: self._following_step(add_hooks(step)))
        patches.set(Patch.TRAINING_SIGNS, Optimizer, "profile_hook_step", ours)

    def _forked(self) -> None:
        """What trains is the parent's, if it has begun."""
        if self._trainer is not None:
            self._trainer = _NO_THREAD

    def _following_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def tell(args: Any, kwargs: Any, steps: int) -> None:
            if kwargs.get("accumulate_grad"):  # else it is `autograd.grad`, as for a gradient penalty
                self._listener.backward_ended()

        return self._followed(original, tell)

    def _following_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def tell(args: Any, kwargs: Any, steps: int) -> None:
            self._listener.optimizer_ended(args[0], was_skipped=False)

        return self._followed(original, tell, is_step=True)

    def _following_scaler(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def tell(args: Any, kwargs: Any, steps: int) -> None:
            self._listener.optimizer_ended(
                args[1] if args[1:] else kwargs["optimizer"], was_skipped=not steps
            )

        return self._followed(original, tell)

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
        self, original: Callable[..., Any], tell: Callable[[Any, Any, int], None], is_step: bool = False
    ) -> Callable[..., Any]:
        """`tell` gets the call's arguments, and the number of optimizer steps that it held."""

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
            earlier_steps = self._steps
            self._steps += is_step
            self._depth += 1
            try:
                result = original(*args, **kwargs)
            finally:
                self._depth -= 1
            if self._depth:
                return result
            if unseen is None:
                tell(args, kwargs, self._steps - earlier_steps)
            else:
                unseen(tell, args, kwargs, self._steps - earlier_steps)
            return result

        self._wrapper_code = cast("FunctionType", followed).__code__
        return followed
