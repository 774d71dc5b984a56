"""Wraps a method of one object for the length of a run, where a framework has no hook around it."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from threading import get_ident
from typing import Any

from lt_modprof.capture.dynamo import dynamo_is_watching, is_compiling
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

_Around = Callable[..., AbstractContextManager[Any]]


def wrap_method(patches: Patches, patch: Patch, owner: object, name: str, around: _Around) -> None:
    """`around` gets the call's arguments. A method that is missing is passed over."""
    method = getattr(owner, name, None)
    if callable(method) and hasattr(owner, "__dict__"):
        patches.set(patch, owner, name, _Wrapped(method, around))


def intercept(patches: Patches, patch: Patch, owner: object, name: str, handler: Callable[..., Any]) -> None:
    """`handler` is called in the method's place, with the method and then its arguments."""
    method = getattr(owner, name, None)
    if callable(method):
        patches.set(patch, type(owner), name, _ForOneObject(owner, name, partial(handler, method)))


def wrap_in_class(patches: Patches, patch: Patch, owner: object, name: str, around: _Around) -> None:
    """Like `wrap_method`, but `vars(owner)` stays as it is: users' callbacks save that as their state."""
    kind, method = type(owner), getattr(owner, name, None)
    if name in getattr(owner, "__dict__", ()):
        wrap_method(patches, patch, owner, name, around)
    elif hasattr(kind, name) and callable(method):
        patches.set(patch, kind, name, _ForOneObject(owner, name, _Wrapped(method, around)))


class _Wrapped:
    """Pickled, deep-copied or called on another thread or in a forked worker, it is only the method."""

    def __init__(self, method: Callable[..., Any], around: _Around) -> None:
        update_wrapper(self, method, updated=())
        self._method, self._around, self._caller = method, around, (os.getpid(), get_ident())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or dynamo_is_watching() or (os.getpid(), get_ident()) != self._caller:
            return self._method(*args, **kwargs)
        with self._around(*args, **kwargs):
            return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._method,)


class _ForOneObject:
    """Through the class and its other objects, the attribute is what it was."""

    def __init__(self, owner: object, name: str, wrapped: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapped = owner, name, wrapped
        self._kind: Any = type(owner)
        self._original: Any = vars(self._kind).get(name)

    def __get__(self, instance: object, kind: type) -> Any:
        if instance is self._owner:
            return self._wrapped
        if self._original is None:
            return getattr(super(self._kind, kind if instance is None else instance), self._name)
        bind = getattr(type(self._original), "__get__", None)
        return bind(self._original, instance, kind) if bind else self._original
