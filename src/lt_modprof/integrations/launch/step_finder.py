"""Finds where a loop's steps end, from its fetches, backward passes and optimizer steps alone.

A step must end before the next forward pass, of which we hear nothing. So its end is foreseen: it comes
after the batch's *anchor*, as soon as every optimizer that is due has stepped.

- With one optimizer, or several that step together, the anchor is a backward pass. If the loop fetches
  from a DataLoader, it is only the first after a fetch.
- With optimizers that take turns, as a GAN's do, it is the step of the one that steps most often.
"""

from collections import Counter, deque
from collections.abc import Hashable
from copy import copy
from enum import Enum, auto

from lt_modprof.integrations.plain.period import Period

_REMEMBERED_UPDATES = 32


class StepEnd(Enum):
    REGULAR = auto()
    IRREGULAR = auto()  # it has ended, and was not as foreseen: it may hold two batches, or half of one


class StepFinder:
    """Its methods return None while the step goes on."""

    def __init__(self, has_fetched: bool) -> None:
        """`has_fetched` tells whether a DataLoader ran before we listened."""
        self.period = Period()  # of accumulation
        self._periods: dict[Hashable, Period] = {}  # by optimizer, in anchors
        self._anchors = 0  # since the first optimizer's first gap began
        self._updates: deque[Hashable] = deque(maxlen=_REMEMBERED_UPDATES)  # each by its first optimizer
        self._in_update: set[Hashable] = set()  # the optimizers that have stepped since the last backward
        self._leader: Hashable | None = None  # of optimizers that take turns
        self._awaited: set[Hashable] | None = None  # None before the step's anchor
        self._is_regular = True
        self._loop_fetches = has_fetched  # it did between the last two updates
        self._fetched_since_update = self._fetched_since_anchor = has_fetched
        self._anchored_since_update = False

    def fetched(self) -> None:
        self._fetched_since_update = self._fetched_since_anchor = True

    def backward_ended(self) -> StepEnd | None:
        self._in_update.clear()
        if self._leader is None and (self._fetched_since_anchor or not self._loop_fetches):
            self._anchor()
        return None if self._awaited else self._step_end()

    def optimizer_ended(self, optimizer: Hashable, was_skipped: bool = False) -> StepEnd | None:
        if not self._in_update or optimizer in self._in_update:
            self._begin_update(optimizer)
        self._in_update.add(optimizer)
        (self._periods.get(optimizer) or self._new_period(optimizer)).count_step()
        if self._awaited is not None:
            self._awaited.discard(optimizer)
        self._is_regular &= not was_skipped
        return self._step_end()

    def _begin_update(self, optimizer: Hashable) -> None:
        self._in_update.clear()
        if not self._updates and self._anchors:  # the last step has ended without it
            self._is_regular = False
        self._updates.append(optimizer)
        if len(self._periods) > 1 or optimizer not in self._periods:
            self._choose_leader()
        if self._leader is None:
            self.period = self._periods.get(optimizer) or self._new_period(optimizer)
        # A loop that calls `autograd.grad`, or backward inside a closure, shows only its optimizer.
        if optimizer == self._leader or (self._leader is None and not self._anchored_since_update):
            self._anchor()
        self._loop_fetches = self._fetched_since_update
        self._fetched_since_update = self._anchored_since_update = False

    def _choose_leader(self) -> None:
        """Optimizers take turns if one has come back after another. One that only takes over does not."""
        updates = list(self._updates)
        turns = [each for each, before in zip(updates, [None, *updates], strict=False) if each != before]
        leader = None
        if len(turns) > len(set(turns)):
            counts = Counter(updates)
            leader = max(counts, key=counts.__getitem__)  # the first of those that tie
            if self._leader is not None and 2 * counts[self._leader] > counts[leader]:
                leader = self._leader
        if leader != self._leader:
            self._leader = leader
            self.period = Period()
            self._periods = {each: Period() for each in self._periods if each in updates}
            self._anchors = 0
            self._awaited = None
            self._is_regular = False

    def _new_period(self, optimizer: Hashable) -> Period:
        period = Period()
        period.position = 1 if self._periods else self._anchors  # only the first began with the loop
        if optimizer != self._updates[-1]:  # it steps together with that one
            period = copy(self._periods[self._updates[-1]])
        self._periods = {key: each for key, each in self._periods.items() if each.position < 10_000}
        self._periods[optimizer] = period
        return period

    def _anchor(self) -> None:
        self._is_regular &= self._awaited is None
        self._anchors += 1
        self._anchored_since_update = True
        self._fetched_since_anchor = False
        self._awaited = set()
        for optimizer, period in self._periods.items():
            period.position += 1
            if period.position == period.length:  # only once, since an optimizer may never step again
                self._awaited.add(optimizer)

    def _step_end(self) -> StepEnd | None:
        if self._awaited is None or self._awaited:
            return None
        end = StepEnd.REGULAR if self._is_regular else StepEnd.IRREGULAR
        self._awaited, self._is_regular = None, True
        return end
