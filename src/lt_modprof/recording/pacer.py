"""Chooses the epochs that get a window under the default schedule, so that short ones cost little."""

from collections.abc import Callable
from enum import Enum

import msgspec
from msgspec import Struct

from lt_modprof.errors import warn
from lt_modprof.recording.distributed.ranks import SHORT_WAIT_S, Rank
from lt_modprof.recording.distributed.verdicts import Verdicts
from lt_modprof.recording.timing.budget import Budget

FIRST_EPOCHS = 5  # get their window whatever it costs
MAX_SHARE = 0.05  # of the run's time
LONG_EPOCH_S = 3.0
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
        self, budget: Budget, rank: Rank, verdicts: Verdicts, batches_left: Callable[[], int | None]
    ) -> None:
        self.grants = 0
        self.has_granted_this_epoch = True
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
        self.has_granted_this_epoch, self._next_look = False, None
        if has_window:
            return Grant.NONE
        if self._spent_at_grant_s is not None:
            self._window_cost_s = self._budget.own_seconds - self._spent_at_grant_s
            self._spent_at_grant_s = None
        if self._epochs <= FIRST_EPOCHS:
            return self._give(Grant.IN_THIS_EPOCH)
        if self._epochs < self._rest.until_epoch:
            return self._refuse()
        if last_epoch_s >= LONG_EPOCH_S:
            return self._decide(_Verdict(Grant.IN_THIS_EPOCH))
        if self._can_afford_a_window(last_epoch_s):
            return self._decide(_Verdict(Grant.FROM_THIS_EPOCH))
        return self._decide(_Verdict(Grant.NONE, self._rest_after(last_epoch_s, last_batches)))

    def end_batch(self) -> Grant:
        """An epoch that began without a window gets one if it turns out to be long."""
        self._batches += 1
        if self._next_look is None:
            return Grant.NONE
        if self._batches == 1:
            self._first_batch_ended_s = self._users_time_s()
        if self._batches < self._next_look:
            return Grant.NONE
        return self._decide(_Verdict(Grant.IN_THIS_EPOCH if self._will_be_long() else Grant.NONE))

    def _users_time_s(self) -> float:
        """A clock that stands still while we work, lest a window make its own epoch long."""
        return self._budget.now() - self._budget.own_seconds

    def _can_afford_a_window(self, epoch_s: float) -> bool:
        """By the end of this epoch, if it and its window take as long as the last ones."""
        budget = self._budget
        run_s = self._budget.now() - budget.began + epoch_s + self._window_cost_s
        return budget.own_seconds + self._window_cost_s <= MAX_SHARE * run_s

    def _will_be_long(self) -> bool:
        now_s = self._users_time_s()
        so_far_s = now_s - self._epoch_began_s
        if so_far_s < _LEAST_TO_PROJECT_S:
            return False
        step_s = (now_s - self._first_batch_ended_s) / (self._batches - 1)
        left = self._batches_left()
        if left is None or left <= 0:  # its length is not known, and the next look is as far off again
            left = self._batches
        return so_far_s + left * step_s >= LONG_EPOCH_S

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
        self._next_look = max(2 * self._batches, self._rest.batches, 2)
        self._tell_once()
        return Grant.NONE

    def _give(self, grant: Grant) -> Grant:
        self.grants += 1
        self.has_granted_this_epoch, self._next_look = True, None
        self._spent_at_grant_s = self._budget.own_seconds
        return grant

    def _tell_once(self) -> None:
        if self._rank.number == 0 and not self._has_told:
            self._has_told = True
            warn(
                f"epochs are short, so from now on windows are skipped as needed to stay within "
                f"{MAX_SHARE:.0%} of the run's time. every_n_epochs=1 records in every epoch."
            )
