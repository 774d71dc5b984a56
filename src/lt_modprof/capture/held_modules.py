"""Finds the modules that an object holds in its attributes, without running any code of the user's."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

_MODULES_OWN = frozenset(vars(nn.Module()))
# Dynamo keeps its graphs among a script's variables, and a notebook its cells' results.
_INTERPRETERS_OWN = re.compile(r"__\w+|_+\d*|_oh|Out")
_NEVER_HOLDS = (str, int, float, type(None), torch.Tensor, type, ModuleType, FunctionType, MethodType)
_CONTAINERS = (list, tuple, dict, nn.ModuleList, nn.ModuleDict)
# An attribute may be a whole data set.
_MAX_ITEMS = 512
_MAX_LOOKS_IN_VAIN = 1500
_MAX_DEPTH = 4
_MAX_KEY_LENGTH = 64


class PathPart(NamedTuple):
    """A part of the way from a holder to a module."""

    name: str
    type: str  # of what it leads to


class Held(NamedTuple):
    way: tuple[PathPart, ...]  # from the attribute on
    module: nn.Module
    objects: int  # how many plain objects lie on the way


def attributes_of(holder: object) -> list[tuple[str, Any]]:
    """Those that may lead to a module. A property or a `__getattr__` could do anything, and is not asked."""
    try:
        own = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return []
    if type(own) is not dict:
        return []
    found = [(name, value) for name, value in list(own.items()) if type(name) is str]
    if _is_a(holder, nn.Module):
        found = [*own.get("_modules", {}).items(), *(each for each in found if each[0] not in _MODULES_OWN)]
    elif _is_a(holder, ModuleType):
        found = [each for each in found if not _INTERPRETERS_OWN.fullmatch(each[0])]
    return [(name, value) for name, value in found if not _is_a(value, _NEVER_HOLDS)]


def held_in(attribute: str, value: object, most_objects: int, seen: set[int]) -> Iterator[Held]:
    """In lists, tuples, dictionaries and the public attributes of plain objects. Sets have no stable order.

    It enters nothing whose id is in `seen`, and adds to that.
    """
    pending: list[tuple[tuple[PathPart, ...], object, int]] = [
        ((PathPart(attribute, type(value).__name__),), value, 0)
    ]
    looks_in_vain = 0
    while pending and looks_in_vain < _MAX_LOOKS_IN_VAIN:
        way, value, objects = pending.pop()
        if _is_a(value, nn.Module):
            looks_in_vain = 0
            yield Held(way, value, objects)  # type: ignore[arg-type]
        if _is_a(value, _NEVER_HOLDS) or len(way) == _MAX_DEPTH or id(value) in seen:
            continue
        if _is_a(value, _CONTAINERS):
            items = _items_of(value)
        elif objects < most_objects and not _is_a(value, nn.Module):
            items = [(name, item) for name, item in attributes_of(value) if not name.startswith("_")]
            objects += 1
        else:
            continue
        seen.add(id(value))
        looks_in_vain += 1 + len(items)
        for key, item in reversed(items):
            if not _is_a(item, _NEVER_HOLDS):
                pending.append(((*way, PathPart(key, type(item).__name__)), item, objects))


def _items_of(container: Any) -> Sequence[tuple[str, Any]]:
    if _is_a(container, nn.Module):
        return attributes_of(container)
    if _is_a(container, dict):
        pairs = list(islice(dict.items(container), _MAX_ITEMS))
    else:
        items = list.__iter__(container) if _is_a(container, list) else tuple.__iter__(container)
        pairs = list(enumerate(islice(items, _MAX_ITEMS)))
    return [(_key_name(key, position), item) for position, (key, item) in enumerate(pairs)]


def _key_name(key: object, position: int) -> str:
    """Other keys may hold an address, which differs from run to run."""
    if type(key) is str and 0 < len(key) <= _MAX_KEY_LENGTH:
        return key.replace(".", "_")
    return str(key if type(key) is int and 0 <= key < 100_000 else position)


def _is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kinds)  # `isinstance` could run a proxy's code
