"""Carries every rank's beat through the store to the one that reports.

That is rank 0. While it is stuck, the first rank to notice takes its place. Each rank has keys of its own,
which the reporter reads in one call, so no rank's beat passes through another that might be dead.
"""

from collections.abc import Sequence

import msgspec

from lt_modprof.recording.distributed.ranks import Channel
from lt_modprof.recording.live.beat import Beat

_LEASE = "lease"  # the reporter's rank, and a count that shows it to be alive
_CLOSED, _NOTHING = b"closed", b"-"
_BEATS_BEFORE_TAKING_OVER = 3
_KINDS = ("beat", "history", "place")
_decoder = msgspec.msgpack.Decoder(Beat)


class Relay:
    """Every method calls the store, so none is for the training thread."""

    def __init__(self, channel: Channel) -> None:
        self.is_closed = False  # rank 0 has left, and the store may have gone with it
        self._channel = channel
        self._rank = channel.rank.number
        self._ranks = range(channel.rank.world_size)
        self._lease: bytes | None = None  # as last seen
        self._unchanged = 0  # beats in a row

    def is_open(self) -> bool:
        """Rank 0 makes all keys first, since reading one that is missing would block."""
        if self._lease is None and self._rank == 0:
            self._channel.put_many([f"{kind}/{rank}" for kind in _KINDS for rank in self._ranks], _NOTHING)
            self._lease = b""
        elif self._lease is None and self._channel.has(_LEASE):
            self._lease = b""
        return self._lease is not None

    def send(self, beat: Beat, history: bytes | None, place: Beat | None) -> None:
        """The beat goes last, so that the rest is there once it has been read."""
        if history:
            self._channel.put(f"history/{self._rank}", history)
        if place:
            self._channel.put(f"place/{self._rank}", msgspec.msgpack.encode(place))
        self._channel.put(f"beat/{self._rank}", msgspec.msgpack.encode(beat))

    def has_lease(self, count: int) -> bool:
        own = f"{self._rank} {count}".encode()
        if self._rank == 0:
            self._channel.put(_LEASE, own)
            return True
        seen = self._channel.get(_LEASE)
        self.is_closed = seen == _CLOSED
        self._unchanged = self._unchanged + 1 if seen == self._lease else 0
        holds_it = seen.startswith(f"{self._rank} ".encode())
        if not self.is_closed and (holds_it or self._unchanged >= _BEATS_BEFORE_TAKING_OVER):
            seen = self._channel.swap(_LEASE, seen, own)
        self._lease = seen
        return seen == own

    def count_failure(self) -> int:
        """Returns how many ranks have failed."""
        return self._channel.add("failures", 1)

    def close(self) -> None:
        """For rank 0, before it reads for the last time. A rank that sends later sees this."""
        self._channel.put(_LEASE, _CLOSED)

    def beats(self) -> list[Beat]:
        return [_decoder.decode(each) for each in self._read("beat", self._ranks).values()]

    def places(self, ranks: Sequence[int]) -> list[Beat]:
        return [_decoder.decode(each) for each in self._read("place", ranks).values()]

    def histories(self) -> dict[int, bytes]:
        return self._read("history", self._ranks)

    def _read(self, kind: str, ranks: Sequence[int]) -> dict[int, bytes]:
        values = self._channel.get_many([f"{kind}/{rank}" for rank in ranks]) if ranks else []
        return {rank: value for rank, value in zip(ranks, values, strict=True) if value != _NOTHING}
