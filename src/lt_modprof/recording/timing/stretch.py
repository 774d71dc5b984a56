"""The timed steps of one stretch of training, and the typical step among them."""

from collections.abc import Iterable, Sequence
from math import lcm
from statistics import median, quantiles
from typing import NamedTuple

from msgspec import Struct

from lt_modprof.profiles.schema import BatchSize, Clock
from lt_modprof.recording.timing.rhythm import TimedStep, find_repeat, find_typical_step

_MOST_ROWS = 4096
_NO_SIZE = BatchSize(0.0, 0.0, 0.0)


class Sample(Struct, gc=False):
    """One step. The clock fills it in while the step runs."""

    number: int = 0
    wall_ms: float = 0.0
    data_wait_ms: float = 0.0  # on a GPU, only while that had nothing to do
    preparation_ms: float = 0.0
    size: BatchSize | None = None

    @property
    def elements(self) -> float | None:
        return self.size.elements if self.size else None


class _Sums(NamedTuple):
    """Of some steps in a row."""

    last: int  # its number
    steps: int
    wall_ms: float
    data_wait_ms: float
    preparation_ms: float
    sized_steps: int
    elements: float
    samples: float
    tokens: float


class Stretch:
    """In bounded memory, since an epoch may be endless."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self.new = list(samples)  # adding many at once costs each far less
        self.rows: list[_Sums] = []  # each of `_stride` steps
        self._stride = 1
        self._first_steps: list[TimedStep] = []

    def fold(self) -> None:
        """Call before `new` grows long."""
        while len(self.new) >= self._stride:
            count = min(len(self.new) // self._stride, _MOST_ROWS - len(self.rows)) * self._stride
            taken, self.new[:count] = self.new[:count], []
            if self._stride == 1:
                self._first_steps += [(s.number, s.wall_ms - s.data_wait_ms, s.elements) for s in taken]
            self.rows += _blocks([_sums_of(each) for each in taken], self._stride)
            if len(self.rows) == _MOST_ROWS:
                self.rows = _blocks(self.rows, 2)
                self._stride *= 2

    def forget_since(self, step: int) -> None:
        self.new = [each for each in self.new if each.number < step]
        self.rows = [each for each in self.rows if each.last < step]
        self._first_steps = [each for each in self._first_steps if each[0] < step]

    def typical_step(
        self, cycle: int, active: int, sees_fetches: bool, sees_preparation: bool
    ) -> Clock | None:
        """The median over a few blocks of consecutive steps, each of whole cycles.

        The median of single steps would miss what comes every few steps: the optimizer under gradient
        accumulation, other periodic work, and batches from several workers, which arrive in bursts.
        `active` is the length of a window.
        """
        self.fold()
        count = len(self.rows)
        repeat = find_repeat(self._first_steps)
        if repeat and cycle % repeat.period == 0:  # the optimizer, which windows cover anyway
            repeat = None
        if repeat and lcm(cycle, repeat.period) <= count:
            cycle = lcm(cycle, repeat.period)
        size = max(count // (5 if count >= 40 else 3), 1)
        if self._stride == 1:
            size = max(size - size % cycle, cycle)
        blocks = _blocks(self.rows, size)
        if not blocks:
            return None
        walls = tuple(each.wall_ms / each.steps for each in blocks)
        waits = tuple(each.data_wait_ms / each.steps for each in blocks)
        preparations = tuple(each.preparation_ms / each.steps for each in blocks)
        total = _added([*self.rows, *map(_sums_of, self.new)])
        return Clock(
            steps=total.steps,
            wall_ms=median(walls),
            wall_spread_ms=_spread(walls),
            data_wait_ms=median(waits) if sees_fetches else None,
            preparation_ms=median(preparations) if sees_preparation else None,
            data_wait_spread_ms=_spread(waits),
            preparation_spread_ms=_spread(preparations),
            preparation_by_block_ms=preparations if sees_preparation else (),
            wall_by_block_ms=walls,
            data_wait_by_block_ms=waits if sees_fetches else (),
            batch_elements=total.elements / total.sized_steps if total.elements else None,
            batch_samples=total.samples / total.sized_steps if total.samples else None,
            batch_tokens=total.tokens / total.sized_steps if total.tokens else None,
            repeat=repeat,
            typical_step=find_typical_step(self._first_steps, active),
        )


def _sums_of(step: Sample) -> _Sums:
    size = step.size or _NO_SIZE
    times = step.wall_ms, step.data_wait_ms, step.preparation_ms
    return _Sums(step.number, 1, *times, size is step.size, size.elements, size.samples, size.tokens or 0.0)


def _added(rows: Sequence[_Sums]) -> _Sums:
    numbers, *columns = zip(*rows, strict=True)
    return _Sums._make([numbers[-1], *map(sum, columns)])


def _blocks(rows: list[_Sums], size: int) -> list[_Sums]:
    """Leaves out the first few, if they do not come out even."""
    if size == 1:
        return rows
    return [_added(rows[first : first + size]) for first in range(len(rows) % size, len(rows), size)]


def _spread(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    first, _, third = quantiles(values, method="inclusive")
    return third - first
