"""Wraps a method of one object for the length of a run, where a framework has no hook around it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from threading import get_ident
from typing import Any

from lt_modprof.capture.patches import Patches


def wrap_method(
    patches: Patches, owner: object, name: str, around: Callable[..., AbstractContextManager[Any]]
) -> None:
    """`around` gets the call's arguments. A method that is missing is passed over."""
    if callable(method := getattr(owner, name, None)) and hasattr(owner, "__dict__"):
        patches.set(owner, name, _Wrapped(method, around))


class _Wrapped:
    """Pickled, deep-copied or called on another thread, it is only the method."""

    def __init__(
        self, method: Callable[..., Any], around: Callable[..., AbstractContextManager[Any]]
    ) -> None:
        update_wrapper(self, method, updated=())
        self._method, self._around, self._thread = method, around, get_ident()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if get_ident() != self._thread:
            return self._method(*args, **kwargs)
        with self._around(*args, **kwargs):
            return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._method,)
