"""What writing a trace again must know of each of its events, in 24 bytes."""

from array import array
from operator import add, attrgetter
from typing import NamedTuple

from lt_modprof.trace.document import Event


class Label(NamedTuple):
    ph: str | None
    cat: str | None
    name: str | None
    pid: int | str | None
    tid: int | str | None


ADDED = Label(None, None, None, None, None)  # of the events that we added when we last wrote it
_label_of = attrgetter(*Label._fields)


class _SharedLabels(dict[tuple[object, ...], Label]):
    def __missing__(self, key: tuple[object, ...]) -> Label:
        label = Label._make(key)
        self[label] = label
        return label


class Outline:
    """Columns, by an event's position in the file. Times are the file's own floating-point microseconds."""

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self.starts = array("d")
        self.ends = array("d")
        self._shared = _SharedLabels()

    def add(self, events: list[Event]) -> None:
        shared = self._shared
        self.labels += [
            ADDED if each.args and each.args.added else shared[_label_of(each)] for each in events
        ]
        starts = [each.ts or 0.0 for each in events]
        self.starts.fromlist(starts)
        self.ends.fromlist(list(map(add, starts, [each.dur or 0.0 for each in events])))
