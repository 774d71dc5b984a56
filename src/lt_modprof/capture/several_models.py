"""Puts several models under one root, so that each one's name begins its modules' names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from torch import nn

from lt_modprof.capture.module_tree import type_name, unwrapped


class Models(nn.Module):
    """It is never called. Unlike a ModuleDict, it takes a name such as "train"."""

    def __init__(self, by_name: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(by_name)


def as_one_model(given: object) -> nn.Module:
    """From what the user has passed as `model`. Raises if that is not a module, or several."""
    if isinstance(given, nn.Module):
        return given
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise TypeError(
            f"model must be a torch.nn.Module, or a dict or list of them, not {_described(given)}"
        )
    models = list(given.values() if isinstance(given, Mapping) else given)
    for model in models:
        if not isinstance(model, nn.Module):
            raise TypeError(f"each model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(given, Mapping):
        return named_by_class(models, {})
    for key in given:
        if not isinstance(key, str) or not key or "." in key:
            raise ValueError(f"a model's name must be text without a dot, not {key!r}")
    return Models(given)


def named_by_class(models: Sequence[nn.Module], known: Mapping[int, str]) -> nn.Module:
    """A single model is the root itself. `known` has better names, by the id of the unwrapped model."""
    if len(models) == 1:
        return models[0]
    names = [known.get(id(inner)) or type_name(inner) for inner in map(unwrapped, models)]
    by_name = {}
    for position, (name, model) in enumerate(zip(names, models, strict=True)):
        by_name[name if names.count(name) == 1 else f"{name}_{position}"] = model
    return Models(by_name)


def names_of_models(variables: Iterable[tuple[str, object]]) -> dict[int, str]:
    """The first variable that holds each, by the id of the unwrapped model."""
    names: dict[int, str] = {}
    for name, value in variables:
        if issubclass(type(value), nn.Module):  # `isinstance` could run a proxy's code
            names.setdefault(id(unwrapped(cast("nn.Module", value))), name)
    return names


def separate_models(root: nn.Module) -> list[nn.Module]:
    """Without their wrappers."""
    return [unwrapped(each) for each in (root.children() if isinstance(root, Models) else [root])]


def _described(given: object) -> str:
    is_empty = isinstance(given, Mapping | list | tuple)
    return f"an empty {type(given).__name__}" if is_empty else type(given).__name__
