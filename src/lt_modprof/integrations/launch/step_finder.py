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
from typing import NamedTuple

from lt_modprof.integrations.plain.period import Period

_REMEMBERED_UPDATES = 32
_MOST_SIGNS = 64  # of a step that is remembered


class StepEnd(Enum):
    REGULAR = auto()
    IRREGULAR = auto()  # it has ended, and was not as foreseen: it may hold two batches, or half of one


REGULAR = StepEnd.REGULAR  # looking a member up is slow
FETCH, BACKWARD = "fetch", "backward"


class SkippedUpdate(NamedTuple):
    """A step of this optimizer that GradScaler left out."""

    optimizer: Hashable


class StepFinder:
    """Most loops repeat one step for ever. While one does, the rules need not be asked."""

    def __init__(self, has_fetched: bool) -> None:
        """`has_fetched` tells whether a DataLoader ran before we listened."""
        self._rules = _StepRules(has_fetched)
        self.period = self._rules.period  # of accumulation
        self._last_step: list[Hashable] = []
        self._repeats = 0  # of that step, in a row
        self._unasked = 0  # of the running step's signs. They are the first of `_last_step`
        self._asked: list[Hashable] = []

    def hear(self, sign: Hashable) -> StepEnd | None:
        """`FETCH`, `BACKWARD`, an optimizer that stepped, or a `SkippedUpdate`. None in mid-step."""
        usual = self._last_step
        if self._repeats > _REMEMBERED_UPDATES and sign == usual[self._unasked]:
            self._unasked = (self._unasked + 1) % len(usual)
            return None if self._unasked else REGULAR
        if self._repeats > _REMEMBERED_UPDATES:
            earlier, self._unasked, self._repeats = usual[: self._unasked], 0, 0
            for each in earlier:
                self._ask(each)
        return self._ask(sign)

    def _ask(self, sign: Hashable) -> StepEnd | None:
        end = self._rules.hear(sign)
        self.period = self._rules.period
        if len(self._asked) <= _MOST_SIGNS:
            self._asked.append(sign)
        if end is not None:
            is_usual = end is StepEnd.REGULAR and self._asked == self._last_step and self._rules.is_at_rest
            self._repeats = self._repeats + 1 if is_usual and len(self._asked) <= _MOST_SIGNS else 0
            self._last_step, self._asked = self._asked, []
        return end


class _StepRules:
    def __init__(self, has_fetched: bool) -> None:
        self.period = Period()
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

    @property
    def is_at_rest(self) -> bool:
        """No optimizer is part of the way to its next step."""
        return bool(self._periods) and not any(each.position for each in self._periods.values())

    def hear(self, sign: Hashable) -> StepEnd | None:
        if sign is FETCH:
            self._fetched_since_update = self._fetched_since_anchor = True
            return None
        if sign is BACKWARD:
            return self._backward_ended()
        if isinstance(sign, SkippedUpdate):
            return self._optimizer_ended(sign.optimizer, was_skipped=True)
        return self._optimizer_ended(sign, was_skipped=False)

    def _backward_ended(self) -> StepEnd | None:
        self._in_update.clear()
        if self._leader is None and (self._fetched_since_anchor or not self._loop_fetches):
            self._anchor()
        return None if self._awaited else self._step_end()

    def _optimizer_ended(self, optimizer: Hashable, was_skipped: bool) -> StepEnd | None:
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
