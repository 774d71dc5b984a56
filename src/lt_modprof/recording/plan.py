"""Decides which batches a window covers. Pure, so that every rank comes to the same plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from math import ceil, lcm

from lt_modprof.profiles.schema import Repeat

_SEARCH = 1000  # batches to look ahead for a better place
_RAKING_ROUNDS = 50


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
    validate_every: int | None = None  # batches
    since_validation: int | None = None  # if validation counts batches across epochs
    accumulate: int = 1
    since_optimizer: int | None = None  # if its cycle takes no notice of epochs
    spans_epochs: bool = False  # the profiler stays open from one epoch to the next

    @property
    def cycle(self) -> int:
        """Batches per optimizer step."""
        if self.since_optimizer is not None:
            return self.accumulate
        return min(self.accumulate, self.epoch_length or self.accumulate)

    def _done_in_epoch(self, offset: int) -> int:
        position = self.index + offset
        return (position % self.epoch_length if self.epoch_length else position) + 1

    def steps_optimizer(self, offset: int) -> bool:
        if self.since_optimizer is not None:
            return (self.since_optimizer + offset + 1) % self.accumulate == 0
        done = self._done_in_epoch(offset)
        return done % self.accumulate == 0 or done == self.epoch_length

    def pauses_after(self, offset: int) -> bool:
        done = self._done_in_epoch(offset)
        counted = done if self.since_validation is None else self.since_validation + offset + 1
        if done == self.epoch_length and not self.spans_epochs:
            return True
        return bool(self.validate_every and counted % self.validate_every == 0)


def plan_window(wanted: Plan, upcoming: UpcomingBatches, repeat: Repeat | None = None) -> Plan:
    """The recorded batches hold no validation and end with an optimizer step.

    If they can, they hold batches both with and without `repeat`, whose steps count from the next batch.
    Where there are too few batches, wait shrinks first, then warmup, then active.
    """
    # Whole cycles if they are short. A long one would make a huge trace, and weights stand in for it.
    cycles = (lcm(upcoming.cycle, repeat.period if repeat else 1), upcoming.cycle)
    cycle = next((each for each in cycles if each <= 2 * wanted.active), None)
    active = max(cycle * ceil(wanted.active / cycle) if cycle else wanted.active, 2 if cycles[0] > 1 else 1)
    reach = wanted.first_active + upcoming.cycle + _SEARCH
    left = reach + active if upcoming.left is None else max(upcoming.left, 1)
    active = min(active, left)

    def fits(start: int, count: int) -> bool:
        last = start + count - 1
        return (
            upcoming.steps_optimizer(last)
            and not any(map(upcoming.pauses_after, range(start, last)))
            and (repeat is None or len(set(map(repeat.comes_in, range(start, last + 1)))) == 2)
        )

    for count in range(active, 0, -1):
        latest = min(left - count, reach)
        preferred = min(wanted.first_active, latest)
        for start in chain(range(preferred, latest + 1), range(preferred - 1, -1, -1)):
            # Periodic work is no reason to begin before `wait` is over.
            if fits(start, count) and (repeat is None or start >= wanted.first_active):
                warmup = min(wanted.warmup, start)
                return Plan(start - warmup, warmup, count)
    if repeat is not None:
        return plan_window(wanted, upcoming)
    warmup = min(wanted.warmup, left - active)  # no optimizer step is within reach
    return Plan(min(wanted.wait, left - active - warmup), warmup, active)


def step_weights(
    stepped: Sequence[bool], cycle: int, repeat: Repeat | None = None, first: int = 0
) -> list[float]:
    """Each recorded batch's share in a mean, the first being step `first`.

    One batch in `cycle` runs the optimizer, and `repeat` has its true share. Meeting each of these aims in
    turn comes ever closer to meeting both (raking).
    """
    aims = [(stepped, 1 / cycle)]
    if repeat is not None:
        aims.append(([repeat.comes_in(first + index) for index in range(len(stepped))], repeat.share))
    aims = [(flags, share) for flags, share in aims if share < 1 and len(set(flags)) == 2]
    weights = [1 / len(stepped)] * len(stepped)
    for flags, share in aims * (_RAKING_ROUNDS if len(aims) > 1 else 1):
        held = sum(weight for weight, flag in zip(weights, flags, strict=True) if flag)
        factors = {True: share / held, False: (1 - share) / (1 - held)}
        weights = [weight * factors[flag] for weight, flag in zip(weights, flags, strict=True)]
    return weights
