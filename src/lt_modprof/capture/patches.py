"""Temporary attributes that can be taken back."""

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
