"""Lets all ranks act at one step, or none of them: a rank that stopped alone would hang the others.

Rank 0 proposes a step a little ahead, and each rank that has not passed it votes. The last vote settles
the outcome as yes. A rank that reaches the step before that settles it as no, and rank 0 tries again
further ahead.
"""

import threading
from collections.abc import Callable
from itertools import count
from math import ceil
from queue import Empty, SimpleQueue
from sys import maxsize

import msgspec
from msgspec import Struct

from lt_modprof.recording.distributed.ranks import SHORT_WAIT_S, Channel
from lt_modprof.recording.pipeline.background import Background, LazyTimer
from lt_modprof.recording.window import Request

_YES, _NO = b"yes", b"no"
_LEAD_POLLS, _LEAST_LEAD_S = 3, 0.6  # for the other ranks to hear of it
_MIN_LEAD_STEPS = 2
_ATTEMPTS = 6
_STORE_WAIT_S = 5 * SHORT_WAIT_S


class Stop(Struct, frozen=True, tag=True):
    """End training."""


Action = Stop | Request


class _Proposal(Struct, frozen=True):
    action: Action
    step: int


class Agreement:
    """With no channel there is only this process, which agrees with itself at once."""

    def __init__(self, channel: Channel | None, background: Background, step: Callable[[], int]) -> None:
        """`step` tells how many batches have finished. It must count one before `is_idle` is read for it."""
        self.is_idle = True  # so `reach` would return nothing
        self.stop_step: int | None = None  # after `close`: where all ranks had agreed to stop by then
        self._channel = channel
        self._background = background
        self._step = step
        self._lock = threading.Lock()  # a vote must not come between a step's look-up and its end
        self._voted: dict[int, list[tuple[str, Action]]] = {}  # by step
        self._wanted: SimpleQueue[tuple[Action, float] | None] = SimpleQueue()
        if channel is not None:
            task = self._lead if channel.rank.number == 0 else self._follow
            background.start("agree with the other ranks", lambda: task(channel))

    def propose(self, action: Action, step_ms: float) -> None:
        """Only rank 0's proposals count."""
        if self._channel is None or self._channel.rank.number == 0:
            self._wanted.put((action, step_ms))
        if self._channel is None:
            self.is_idle = False

    def reach(self, step: int) -> list[Action]:
        """Call after every batch, unless `is_idle`. Returns what all ranks do now."""
        if (channel := self._channel) is None:
            self.is_idle = True
            return [] if self._wanted.empty() else self._take_wanted()
        with self._lock:
            voted = self._voted.pop(step, ())
            self.is_idle = not self._voted
        return [action for name, action in voted if self._is_agreed(channel, name, wait_s=0)]

    def all_ranks_are_at(self, place: str) -> bool:
        """The same answer on every rank that asks. It waits briefly for the others."""
        return self._channel is None or self._is_agreed(self._channel, f"at/{place}", SHORT_WAIT_S)

    def close(self) -> None:
        """Takes back the votes that are still open, since this rank will no longer act, except to stop."""
        self._wanted.put(None)
        with self._lock:
            self._step, voted, self._voted = lambda: maxsize, self._voted, {}
        if (channel := self._channel) is not None and voted:
            self._background.call("reach the other ranks", lambda: self._withdraw(channel, voted), 0.1)

    def _withdraw(self, channel: Channel, voted: dict[int, list[tuple[str, Action]]]) -> None:
        for step in sorted(voted):
            for name, action in voted[step]:
                if channel.settle(f"outcome/{name}", _NO) == _YES and isinstance(action, Stop):
                    self.stop_step = self.stop_step or step

    def _take_wanted(self) -> list[Action]:
        actions = []
        try:
            while wanted := self._wanted.get_nowait():
                actions.append(wanted[0])
        except Empty:
            pass
        return actions

    def _is_agreed(self, channel: Channel, name: str, wait_s: float) -> bool:
        def decide() -> bool:
            if wait_s:
                _vote(channel, name)
                channel.arrives(f"outcome/{name}", LazyTimer().start(), lambda: wait_s)
            return channel.settle(f"outcome/{name}", _NO) == _YES

        return bool(self._background.call("agree with the other ranks", decide, wait_s + _STORE_WAIT_S))

    def _lead(self, channel: Channel) -> None:
        numbers = count()
        lead_ms = 1e3 * max(_LEAD_POLLS * channel.idle_poll_s, _LEAST_LEAD_S)
        for action, step_ms in iter(self._wanted.get, None):
            lead = max(ceil(lead_ms / max(step_ms, 0.1)), _MIN_LEAD_STEPS)
            for attempt in range(_ATTEMPTS):
                name, proposal = str(next(numbers)), _Proposal(action, self._step() + lead * 2**attempt)
                channel.put(f"proposal/{name}", msgspec.json.encode(proposal))
                self._consider(channel, name, proposal)
                if not channel.arrives(f"outcome/{name}", channel.closed, lambda: float("inf")):
                    return
                if channel.get(f"outcome/{name}") == _YES:
                    break
            else:
                what = "stop training" if isinstance(action, Stop) else "open an extra window"
                self._background.note(f"could not {what}, since not all ranks answered. Training goes on.")

    def _follow(self, channel: Channel) -> None:
        for name in map(str, count()):
            if not channel.arrives(f"proposal/{name}", channel.closed, lambda: float("inf")):
                return
            self._consider(
                channel, name, msgspec.json.decode(channel.get(f"proposal/{name}"), type=_Proposal)
            )

    def _consider(self, channel: Channel, name: str, proposal: _Proposal) -> None:
        with self._lock:
            self.is_idle = False  # first, so that a step which ends from now on looks
            is_ahead = proposal.step > self._step()
            if is_ahead:
                self._voted.setdefault(proposal.step, []).append((name, proposal.action))
        if is_ahead:
            _vote(channel, name)
        else:
            channel.settle(f"outcome/{name}", _NO)


def _vote(channel: Channel, name: str) -> None:
    if channel.is_last_of_all_ranks(f"votes/{name}"):
        channel.settle(f"outcome/{name}", _YES)
