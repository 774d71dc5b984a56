"""Makes the changes that `patch_table.py` declares, and takes them back."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lt_modprof.capture.patch_table import Patch

_ABSENT = object()
_made_for_the_process: set[Patch] = set()


class Patches:
    """Changes that are taken back together, by `undo` or at the end of a `with` block."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def set(self, patch: Patch, owner: object, name: str, value: object) -> None:
        _check(patch, name)
        original = vars(owner).get(name, _ABSENT)
        _assign(owner, name, value)
        self._undo.callback(_restore, owner, name, original, value)

    def wrap(self, patch: Patch, owner: object, name: str, wrapper_of: Callable[[Any], object]) -> None:
        """Replaces a function by `wrapper_of(function)`. One that is missing is passed over."""
        original = getattr(owner, name, None)
        if original is not None:
            self.set(patch, owner, name, wrapper_of(original))

    def add(self, patch: Patch, name: str, undo: Callable[[], object]) -> None:
        """For a change that is no plain attribute, such as a hook."""
        _check(patch, name)
        self._undo.callback(undo)

    def undo(self) -> None:
        """The last one first. It is safe to repeat."""
        self._undo.close()


def once_for_the_process(patch: Patch, make: Callable[[Patches], object]) -> None:
    """For a change that is never taken back."""
    if patch.value.lifetime != "process":
        raise LookupError(f"{patch.name} is declared to be taken back")
    if patch not in _made_for_the_process:
        _made_for_the_process.add(patch)
        make(Patches())


def _check(patch: Patch, name: str) -> None:
    if not patch.covers(name):
        raise LookupError(f"{name} is no target of {patch.name} in the table of patches")


def _restore(owner: object, name: str, original: object, ours: object) -> None:
    if vars(owner).get(name) is ours:  # else the user has set their own since
        _assign(owner, name, original)


def _assign(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    elif value is _ABSENT:  # through __dict__, since wrapper modules forward setattr to what they wrap
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
