"""Chooses when there is a window under the default schedule, so that they cost little together."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from math import inf

import msgspec
from msgspec import Struct

from lt_modprof.errors import warn
from lt_modprof.recording.distributed.ranks import SHORT_WAIT_S, Rank
from lt_modprof.recording.distributed.verdicts import Verdicts
from lt_modprof.recording.timing.budget import Budget


@dataclass(frozen=True)
class Pace:
    free_epochs: int  # the first so many get their window whatever it costs
    long_epoch_s: float  # and so does any that is this long
    max_share: float  # of the run's time, for the others
    is_by_epoch: bool  # else a window comes whenever there is time for one


DEFAULT_PACE = Pace(free_epochs=5, long_epoch_s=3.0, max_share=0.05, is_by_epoch=True)
# For `lt-modprof run`. It promises under 1%, and a window may cost more than the last.
SPARING_PACE = Pace(free_epochs=1, long_epoch_s=inf, max_share=0.008, is_by_epoch=False)
_LOOK_EVERY = 20, 1000  # batches at least and at most, where windows are not by epoch
_LEAST_TO_PROJECT_S = 0.5  # one slow step must not make an epoch look long
# Asking the store takes up to some ms, which is too much for each of many tiny epochs.
_REST_S = 0.5
_MOST_EPOCHS_OF_REST = 32


class Grant(Enum):
    NONE = "none"
    IN_THIS_EPOCH = "in this epoch"
    FROM_THIS_EPOCH = "from this epoch"  # the window may span the next ones


class _Rest(Struct, frozen=True):
    """A refusal stands until this epoch begins, but for epochs that outgrow so many batches."""

    until_epoch: int = 0
    batches: int = 0


class _Verdict(Struct, frozen=True):
    grant: Grant
    rest: _Rest | None = None


class Pacer:
    """Each rank goes by its own clock, and the first to ask decides for all."""

    def __init__(
        self,
        pace: Pace,
        budget: Budget,
        rank: Rank,
        verdicts: Verdicts,
        batches_left: Callable[[], int | None],
    ) -> None:
        self.grants = 0
        self.has_granted_this_epoch = True
        self._pace = pace
        self._budget = budget
        self._rank = rank
        self._batches_left = batches_left
        self._verdicts = verdicts
        self._epochs = 0  # begun in this call
        self._batches = 0  # finished in this epoch
        self._next_look: int | None = None  # at whether this epoch is long, after so many batches
        self._epoch_began_s = self._first_batch_ended_s = 0.0
        self._spent_at_grant_s: float | None = None  # until that window's cost is known
        self._window_cost_s = 0.0
        self._rest = _Rest()
        self._has_told = False

    def begin_epoch(self, has_window: bool) -> Grant:
        """`has_window` tells that one from an earlier epoch goes on."""
        now_s = self._users_time_s()
        last_epoch_s, last_batches = now_s - self._epoch_began_s, self._batches + 1
        self._epoch_began_s, self._batches = now_s, 0
        self._epochs += 1
        self.has_granted_this_epoch, self._next_look = False, self._next_regular_look()
        if has_window:
            return Grant.NONE
        self._note_window_cost()
        if self._epochs <= self._pace.free_epochs:
            return self._give(Grant.IN_THIS_EPOCH)
        if self._epochs < self._rest.until_epoch:
            return self._refuse()
        if last_epoch_s >= self._pace.long_epoch_s:
            return self._decide(_Verdict(Grant.IN_THIS_EPOCH))
        if self._can_afford_a_window(last_epoch_s if self._pace.is_by_epoch else 0.0):
            return self._decide(_Verdict(Grant.FROM_THIS_EPOCH))
        return self._decide(_Verdict(Grant.NONE, self._rest_after(last_epoch_s, last_batches)))

    def end_batch(self, has_window: bool) -> Grant:
        """An epoch that began without a window gets one if it turns out to be long."""
        self._batches += 1
        if self._next_look is None:
            return Grant.NONE
        if self._batches == 1:
            self._first_batch_ended_s = self._users_time_s()
        if self._batches < self._next_look:
            return Grant.NONE
        if self._pace.is_by_epoch:
            is_wanted = self._will_be_long()
        elif has_window:
            is_wanted = False
        else:
            self._note_window_cost()
            is_wanted = self._can_afford_a_window(0.0)
        return self._decide(_Verdict(Grant.IN_THIS_EPOCH if is_wanted else Grant.NONE))

    def steps_to_wait(self) -> int | None:
        """So many batches may end with only `pass_over`. None for any number."""
        return None if self._next_look is None else max(self._next_look - self._batches - 1, 0)

    def pass_over(self, batches: int) -> None:
        self._batches += batches

    def _note_window_cost(self) -> None:
        if self._spent_at_grant_s is not None:
            self._window_cost_s = self._budget.own_seconds - self._spent_at_grant_s
            self._spent_at_grant_s = None

    def _next_regular_look(self) -> int | None:
        if self._pace.is_by_epoch:
            return None
        least, most = _LOOK_EVERY
        return self._batches + min(max(self._batches // 4, least), most)

    def _users_time_s(self) -> float:
        """A clock that stands still while we work, lest a window make its own epoch long."""
        return self._budget.now() - self._budget.own_seconds

    def _can_afford_a_window(self, epoch_s: float) -> bool:
        """By the end of this epoch, if it and its window take as long as the last ones."""
        budget = self._budget
        run_s = self._budget.now() - budget.began + epoch_s + self._window_cost_s
        return budget.own_seconds + self._window_cost_s <= self._pace.max_share * run_s

    def _will_be_long(self) -> bool:
        now_s = self._users_time_s()
        so_far_s = now_s - self._epoch_began_s
        if so_far_s < _LEAST_TO_PROJECT_S:
            return False
        step_s = (now_s - self._first_batch_ended_s) / (self._batches - 1)
        left = self._batches_left()
        if left is None or left <= 0:  # its length is not known, and the next look is as far off again
            left = self._batches
        return so_far_s + left * step_s >= self._pace.long_epoch_s

    def _rest_after(self, epoch_s: float, batches: int) -> _Rest | None:
        """It ends at a multiple of a power of two, so that a rank that missed it meets the others again."""
        if self._rank.world_size == 1 or epoch_s >= _REST_S:
            return None
        epochs = _MOST_EPOCHS_OF_REST
        while epochs * epoch_s > _REST_S:
            epochs //= 2
        return _Rest((self._epochs // epochs + 1) * epochs, batches)

    def _decide(self, own: _Verdict) -> Grant:
        question = f"{self._epochs}/{self._batches}"
        with self._budget.profiler:
            answer = self._verdicts.settle(question, msgspec.json.encode(own), SHORT_WAIT_S)
        verdict = own if answer is None else msgspec.json.decode(answer, type=_Verdict)
        self._rest = verdict.rest or _Rest()
        return self._refuse() if verdict.grant is Grant.NONE else self._give(verdict.grant)

    def _refuse(self) -> Grant:
        # Ever rarer, since each look asks the store.
        self._next_look = self._next_regular_look() or max(2 * self._batches, self._rest.batches, 2)
        if self._pace.is_by_epoch:
            self._tell_once()
        return Grant.NONE

    def _give(self, grant: Grant) -> Grant:
        self.grants += 1
        self.has_granted_this_epoch, self._next_look = True, self._next_regular_look()
        self._spent_at_grant_s = self._budget.own_seconds
        return grant

    def _tell_once(self) -> None:
        if self._rank.number == 0 and not self._has_told:
            self._has_told = True
            warn(
                f"epochs are short, so from now on windows are skipped as needed to stay within "
                f"{self._pace.max_share:.0%} of the run's time. every_n_epochs=1 records in every epoch."
            )
