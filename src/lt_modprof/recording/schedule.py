"""Decides which batches a window covers. Pure, so that every rank comes to the same plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from math import ceil

_SEARCH = 1000  # batches to look ahead for a better place


@dataclass(frozen=True)
class Plan:
    wait: int
    warmup: int
    active: int

    @property
    def first_active(self) -> int:
        return self.wait + self.warmup

    @property
    def length(self) -> int:
        return self.first_active + self.active


@dataclass(frozen=True)
class UpcomingBatches:
    """What is known of the coming batches. Offsets count from the next one."""

    left: int | None = None  # how many the window may use
    index: int = 0  # of the next batch in its epoch
    epoch_length: int | None = None
    validate_every: int | None = None
    since_validation: int | None = None  # if validation counts batches across epochs
    accumulate: int = 1

    @property
    def cycle(self) -> int:
        """Batches per optimizer step."""
        return min(self.accumulate, self.epoch_length or self.accumulate)

    def _done_in_epoch(self, offset: int) -> int:
        position = self.index + offset
        return (position % self.epoch_length if self.epoch_length else position) + 1

    def steps_optimizer(self, offset: int) -> bool:
        done = self._done_in_epoch(offset)
        return done % self.accumulate == 0 or done == self.epoch_length

    def pauses_after(self, offset: int) -> bool:
        done = self._done_in_epoch(offset)
        counted = done if self.since_validation is None else self.since_validation + offset + 1
        return done == self.epoch_length or bool(self.validate_every and counted % self.validate_every == 0)


def plan_window(wanted: Plan, upcoming: UpcomingBatches) -> Plan:
    """The recorded batches hold no validation and end with an optimizer step.

    Where there are too few batches, wait shrinks first, then warmup, then active.
    """
    cycle = upcoming.cycle
    # Whole cycles if they are short. A long one would make a huge trace, and weights stand in for it.
    active = cycle * ceil(wanted.active / cycle) if cycle <= 2 * wanted.active else max(wanted.active, 2)
    left = wanted.first_active + active + cycle + _SEARCH if upcoming.left is None else max(upcoming.left, 1)
    active = min(active, left)

    def fits(start: int, count: int) -> bool:
        last = start + count - 1
        return upcoming.steps_optimizer(last) and not any(map(upcoming.pauses_after, range(start, last)))

    for count in range(active, 0, -1):
        latest = min(left - count, wanted.first_active + cycle + _SEARCH)
        preferred = min(wanted.first_active, latest)
        for start in chain(range(preferred, latest + 1), range(preferred - 1, -1, -1)):
            if fits(start, count):
                warmup = min(wanted.warmup, start)
                return Plan(start - warmup, warmup, count)
    warmup = min(wanted.warmup, left - active)  # no optimizer step is within reach
    return Plan(min(wanted.wait, left - active - warmup), warmup, active)


def step_weights(stepped: Sequence[bool], cycle: int) -> list[float]:
    """Each recorded batch's share in a mean, such that one batch in `cycle` runs the optimizer."""
    with_optimizer = sum(stepped)
    if cycle == 1 or with_optimizer in (0, len(stepped)):
        return [1 / len(stepped)] * len(stepped)
    without = len(stepped) - with_optimizer
    return [1 / cycle / with_optimizer if each else (1 - 1 / cycle) / without for each in stepped]
