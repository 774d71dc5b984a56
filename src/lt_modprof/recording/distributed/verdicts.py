"""Gives all ranks one answer to a question that each would answer by its own clock or its own results.

The first rank to ask decides, so none waits for another.
"""

from collections import deque
from concurrent.futures import Future
from functools import partial

from lt_modprof.errors import describe
from lt_modprof.recording.distributed.ranks import Channel, Rank
from lt_modprof.recording.pipeline.background import Background, finishes

_KEYS_KEPT = 1024  # for ranks that lag


class Verdicts:
    """Of one topic. All ranks must put the same questions, in the same words."""

    def __init__(self, topic: str, rank: Rank, channel: Channel | None, background: Background) -> None:
        self._topic = topic
        self._rank = rank
        self._channel = channel
        self._background = background
        self._asking: Future[bytes | None] | None = None
        self._old_keys: deque[str] = deque()
        self._has_failed = False

    def enrol(self) -> None:
        """Tells the others that this rank hears the verdicts."""
        if self._channel is not None:
            self._background.start("reach the other ranks", partial(self._channel.add, self._topic, 1))

    def settle(
        self, question: str, own: bytes, wait_s: float, unless_all_enrolled: bytes | None = None
    ) -> bytes | None:
        """None if the store did not answer in time.

        `unless_all_enrolled` takes the place of `own` while some rank might not hear the verdict.
        """
        if self._rank.world_size == 1:
            return own
        if self._channel is None:
            return None
        if self._asking is not None and not self._asking.done():  # a store that is stuck costs one wait
            return None
        task = partial(self._ask, self._channel, f"{self._topic}/{question}", own, unless_all_enrolled)
        self._asking = self._background.start("agree with the other ranks", task)
        return self._asking.result() if finishes(self._asking, wait_s) else None

    def _ask(self, channel: Channel, key: str, own: bytes, unless_all_enrolled: bytes | None) -> bytes | None:
        try:
            if unless_all_enrolled is not None and channel.add(self._topic, 0) < self._rank.world_size:
                own = unless_all_enrolled
            verdict = channel.settle(key, own)
            if self._rank.number == 0:
                self._old_keys.append(key)
            if len(self._old_keys) > _KEYS_KEPT:
                channel.delete(self._old_keys.popleft())
        except Exception as error:
            if not self._has_failed:  # questions can come at every step
                self._background.note(f"could not agree with the other ranks ({describe(error)}).")
            self._has_failed = True
            return None
        return verdict
