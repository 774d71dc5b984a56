"""Temporary attributes that can be taken back, and that copies of their owner do not inherit."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        self._made.append((owner, name, vars(owner).get(name, _ABSENT), value))
        _assign(owner, name, value)

    def undo(self) -> None:
        while self._made:
            owner, name, original, ours = self._made.pop()
            if vars(owner).get(name) is ours:  # else the user has set their own since
                _assign(owner, name, original)


def _assign(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:  # through __dict__, since wrapper modules forward setattr to what they wrap
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


class Preceded:
    """Calls `before`, then the original. Pickled or deep-copied, it is only the original."""

    def __init__(self, original: Callable[..., Any], before: Callable[[], None]) -> None:
        self._original = original
        self._before = before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before()
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._original,)
