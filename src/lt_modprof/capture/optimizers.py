"""Notes the optimizers that a plain loop uses, since it names none. It keeps none of them alive."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lt_modprof.capture import dynamo
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

_seen: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()


def seen_optimizers() -> list[Optimizer]:
    return list(_seen.values())


def watch_optimizers(patches: Patches) -> None:
    """Compiled code checks the step hooks, so ours leaves before anything is compiled.

    `zero_grad` is never compiled, but a loop may call the model's instead.
    """
    patches.wrap(Patch.OPTIMIZERS_IN_USE, Optimizer, "zero_grad", _noting)
    if not dynamo.has_compiled():
        hook = register_optimizer_step_pre_hook(_note)
        patches.add(Patch.OPTIMIZERS_IN_USE, "register_optimizer_step_pre_hook", hook.remove)
        dynamo.around_compilation(patches, before=hook.remove, after=lambda: None)


def _note(optimizer: Optimizer, *arguments: object) -> None:
    if not dynamo.is_compiling():
        _seen[id(optimizer)] = optimizer


def _noting(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original, updated=())
    def zero_grad(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        _note(self)
        original(self, *args, **kwargs)

    return dynamo.uncompiled(zero_grad)
