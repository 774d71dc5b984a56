"""Finds the models that a job trains, among the modules that it has made. It keeps none of them alive."""

import weakref
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

_made: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()  # oldest first


def note_new_modules(patches: Patches) -> None:
    """Those that get a child or a parameter, and those that are copied or unpickled."""

    def noting(original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def __setstate__(self: nn.Module, state: Any) -> None:
            original(self, state)
            _note(self)

        return __setstate__

    for register in (register_module_module_registration_hook, register_module_parameter_registration_hook):
        patches.add(Patch.NEW_MODULES, register.__name__, register(_note).remove)
    patches.wrap(Patch.NEW_MODULES, nn.Module, "__setstate__", noting)


def trained_models(optimizers: Iterable[Optimizer]) -> list[nn.Module]:
    """The outermost modules that hold the optimizers' parameters, or else any that need a gradient."""
    stepped = {id(each) for one in optimizers for group in one.param_groups for each in group["params"]}
    outermost = _outermost_modules()
    trained = [model for model in outermost if any(id(each) in stepped for each in model.parameters())]
    if not trained:  # there is no optimizer, or it steps copies of the parameters
        trained = [model for model in outermost if any(each.requires_grad for each in model.parameters())]
    return _without_views(trained)


def _note(module: nn.Module, *added: object) -> None:
    if not is_compiling():
        _made[id(module)] = module


def _outermost_modules() -> list[nn.Module]:
    whole = [module for module in list(_made.values()) if "_modules" in vars(module)]
    children = {id(child) for module in whole for child in module.children()}
    return [module for module in whole if id(module) not in children]


def _without_views(models: list[nn.Module]) -> list[nn.Module]:
    """A second wrapper, a slice, or an optimizer's list of layers only strings together another's modules."""
    below = {id(model): {id(each) for each in model.modules() if each is not model} for model in models}
    kept: list[nn.Module] = []
    for model in sorted(models, key=lambda each: -len(below[id(each)])):
        own = below[id(model)]
        if not own or not any(own <= below[id(other)] for other in kept):
            kept.append(model)
    return [model for model in models if any(model is each for each in kept)]
