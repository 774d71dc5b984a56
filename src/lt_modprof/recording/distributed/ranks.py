"""Gives every rank the same profile and the same clock, through the c10d store and with no collective.

Profiles are added up along a tree of the recording ranks, so no rank receives more than a few. Its root
posts the result. Only background tasks touch the store, and none of them blocks on it.
"""

from __future__ import annotations

import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Struct

from lt_modprof.errors import InputError
from lt_modprof.profiles.merging import RankSum, highest, mean_clock, most_recompiles
from lt_modprof.profiles.schema import Clock, ProfileData, Recompiles
from lt_modprof.recording.pipeline.background import IDLE_POLL_S, Background, LazyTimer, finishes

if TYPE_CHECKING:
    from lt_modprof.capture.distributed import Store

SHORT_WAIT_S = 2.0  # for a rank that has not come to the same point
_CLOCK_WAIT_S = 0.25
_GREETING_POLL_S = 0.1  # at most, so that the thread ends soon after the run
_IDLE_POLLS_PER_S = 250  # of all ranks together
_CHILDREN = 8
_MAX_MESSAGE = 7 << 20  # over 8 MiB, the store resets the connection
_KEYS_KEPT = 60  # about a dozen windows', for ranks that lag
_Message = TypeVar("_Message")
_joined_runs: set[tuple[int, str]] = set()  # by rank and prefix


class Timing(Struct, frozen=True):
    """What no trace can hold."""

    clock: Clock | None
    overhead_ms: float
    recompiles: Recompiles | None = None  # with those since the window
    peak_memory_bytes: int | None = None  # likewise


@dataclass(frozen=True)
class Rank:
    number: int = 0
    world_size: int = 1
    connect: Callable[[], Store] | None = None  # None if this process exchanges nothing


class Channel:
    """One run's keys in the store. The other ranks wait in the background until rank 0 has made its own.

    A store can outlive a fit, and under torchrun a restart, so a greeting in it may be a dead process's.
    Each other rank therefore takes a ticket, and reads the greeting only once rank 0 has answered that.
    """

    def __init__(self, rank: Rank, stage: str, folder: str, background: Background) -> None:
        self.rank = rank
        self.closed = LazyTimer()
        self._folder = folder
        self._background = background
        self._greeting = f"modprof/{stage}/greeting"
        self._tickets = f"modprof/{stage}/tickets"
        self._answered = f"modprof/{stage}/answered"  # the last ticket that a living rank 0 has seen
        self._prefix = ""
        self._old_keys: deque[str] = deque()
        self._opened = LazyTimer()
        self._since_opened = LazyTimer()
        self._has_company = False
        self._store = background.start("reach the other ranks", self._connect)
        if rank.number == 0:
            background.start("greet the other ranks", self._answer_tickets)
            finishes(self._store, SHORT_WAIT_S)

    def open(self) -> None:
        """Call when training begins, since from then on the other ranks are expected."""
        self._opened.start()
        self._since_opened.start()

    def close(self) -> None:
        self.closed.cancel()
        self._opened.cancel()

    @property
    def is_alone(self) -> bool:
        """No other rank has come in good time, as when only this one has entered `profile()`."""
        return not self._has_company and self._since_opened.passed(SHORT_WAIT_S)

    @property
    def idle_poll_s(self) -> float:
        """Between two looks for what may never come. The store's load must not grow with the job."""
        return max(IDLE_POLL_S, self.rank.world_size / _IDLE_POLLS_PER_S)

    def folder(self) -> str:
        """Rank 0's, since only that rank knows a new run's version."""
        self._store.result()
        return self._folder

    @property
    def token(self) -> str | None:
        """The same on all ranks that have joined this run, and new after a restart."""
        return self._prefix.split("/")[1] if self._prefix else None

    def put(self, key: str, value: bytes = b"1") -> None:
        self._connection().set(self._prefix + key, value)

    def put_many(self, keys: Sequence[str], value: bytes) -> None:
        self._connection().multi_set([self._prefix + key for key in keys], [value] * len(keys))

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        return self._connection().multi_get([self._prefix + key for key in keys])

    def has(self, key: str) -> bool:
        return self._connection().check([self._prefix + key])

    def get(self, key: str) -> bytes:
        return self._connection().get(self._prefix + key)

    def append(self, key: str, value: bytes) -> None:
        self._connection().append(self._prefix + key, value)

    def delete(self, key: str) -> None:
        self._connection().delete_key(self._prefix + key)

    def add(self, key: str, amount: int) -> int:
        return self._connection().add(self._prefix + key, amount)

    def is_last_of_all_ranks(self, key: str) -> bool:
        return self.add(key, 1) == self.rank.world_size

    def settle(self, key: str, value: bytes) -> bytes:
        """The first value that any rank gives stands for all."""
        return self.swap(key, b"", value)

    def swap(self, key: str, expected: bytes, value: bytes) -> bytes:
        """Returns what the key then holds."""
        return self._connection().compare_set(self._prefix + key, expected, value)

    def arrives(self, key: str, timer: LazyTimer, seconds: Callable[[], float]) -> bool:
        while not self.has(key):
            if timer.passed(seconds()) or self.closed.cancelled:
                return False
            timer.pause(idle_s=self.idle_poll_s)
        return True

    def delete_later(self, *keys: str) -> None:
        self._old_keys.extend(keys)
        while len(self._old_keys) > _KEYS_KEPT:
            self.delete(self._old_keys.popleft())

    def _connection(self) -> Store:
        if (store := self._store.result()) is None:
            raise InputError("there is no connection to them")
        return store

    def _connect(self) -> Store | None:
        assert self.rank.connect is not None
        store = self.rank.connect()
        if self.rank.number == 0:
            self._prefix = f"modprof/{os.urandom(8).hex()}/"
            store.set(self._greeting, os.fsencode(f"{self._prefix} {self._folder}"))
            return store
        ticket = store.add(self._tickets, 1)
        while not self._join(store, ticket):
            if self._opened.cancelled:
                return None
            if self._opened.passed(10 * SHORT_WAIT_S):
                raise InputError("rank 0 has no ModuleProfiler, or could not start it")
            self._opened.pause()
        return store

    def _join(self, store: Store, ticket: int) -> bool:
        if not store.check([self._answered]) or int(store.get(self._answered)) < ticket:
            return False
        prefix, _, folder = os.fsdecode(store.get(self._greeting)).partition(" ")
        if (self.rank.number, prefix) in _joined_runs:  # rank 0 is still in the run that this rank has left
            return False
        _joined_runs.add((self.rank.number, prefix))
        self._prefix, self._folder = prefix, folder
        store.add(self._prefix + "joined", 1)
        self._has_company = True
        return True

    def _answer_tickets(self) -> None:
        """Until all ranks have joined, and a last time when this one leaves."""
        store, answered = self._store.result(), None
        since_news = LazyTimer()
        if store is None:
            return
        while (joined := store.add(self._prefix + "joined", 0)) < self.rank.world_size - 1:
            self._has_company = joined > 0
            is_leaving = self._opened.cancelled
            last_ticket = store.add(self._tickets, 0)
            if last_ticket != answered:
                store.set(self._answered, str(last_ticket).encode())
                answered, since_news = last_ticket, LazyTimer().start()
            if is_leaving:
                return
            since_news.pause(_GREETING_POLL_S)
        self._has_company = True
        store.delete_key(self._prefix + "joined")


class Exchange:
    """A window goes by a label that is the same on all ranks, even where they fall out of step."""

    def __init__(self, channel: Channel, recording: Sequence[int], analysis_s: float) -> None:
        self._channel = channel
        self._root = recording[0]
        self._rank = channel.rank.number
        self._records = self._rank in recording
        first_child = recording.index(self._rank) * _CHILDREN + 1 if self._records else len(recording)
        self._children = recording[first_child : first_child + _CHILDREN]
        self._long_wait_s = analysis_s + 5 * SHORT_WAIT_S

    def announce(self, label: str) -> None:
        """This rank's window has ended, so its part will come whatever the training thread does next."""
        if self._records:
            self._channel.put(f"ended/{label}/{self._rank}")

    def leave(self) -> None:
        """This rank will send nothing more, even if it has announced it."""
        if self._records:
            self._channel.put(f"left/{self._rank}")

    def ask_for(self, label: str) -> float:
        """Tells the recording ranks that this one waits for the window. Returns for how long it should."""
        if not self._channel.has(f"profile/{label}"):
            self._channel.put(f"due/{label}")
        return self._patience_s(label, self._root)

    def merge(self, label: str, own: ProfileData | None, timer: LazyTimer) -> ProfileData | None:
        channel, result = self._channel, f"profile/{label}"
        if self._records:
            total = RankSum.of_all(self._parts(label, own, timer))
            if self._rank == self._root:
                merged = total and total.mean()
                channel.put(result, message := _pack(merged) or _pack(total and total.slim().mean()))
                channel.delete_later(result, f"due/{label}", f"ended/{label}/{self._rank}")
                return _unpack(message, ProfileData)
            channel.put(f"part/{label}/{self._rank}", _pack(total) or _pack(total and total.slim()))
            channel.delete_later(f"part/{label}/{self._rank}", f"ended/{label}/{self._rank}")
        if not channel.arrives(result, timer, lambda: float("inf")):
            return None
        return _unpack(channel.get(result), ProfileData)

    def agree_on_timing(self, label: str, own: Timing) -> Timing:
        """Of the ranks that get here at about the same time. A rank that comes later takes theirs."""
        channel = self._channel
        each, counted, agreed = (f"{name}/{label}" for name in ("timings", "timed", "timing"))
        if not channel.has(agreed):
            channel.append(each, msgspec.json.encode(own) + b"\n")
            is_last = channel.is_last_of_all_ranks(counted)
            if is_last or not channel.arrives(agreed, LazyTimer().start(), lambda: _CLOCK_WAIT_S):
                timings = msgspec.json.Decoder(Timing).decode_lines(channel.get(each))
                mean = Timing(
                    mean_clock([t.clock for t in timings]),
                    max(t.overhead_ms for t in timings),
                    most_recompiles(t.recompiles for t in timings),
                    highest(t.peak_memory_bytes for t in timings),
                )
                if channel.settle(agreed, encoded := msgspec.json.encode(mean)) == encoded:
                    channel.delete_later(each, counted, agreed)
        return msgspec.json.decode(channel.get(agreed), type=Timing)

    def _parts(self, label: str, own: ProfileData | None, timer: LazyTimer) -> Iterator[RankSum]:
        if own is not None:
            yield RankSum.of(own)
        for child in self._children:
            key = f"part/{label}/{child}"
            if self._channel.arrives(key, timer, partial(self._patience_for_part_s, label, child, timer)):
                part = _unpack(self._channel.get(key), RankSum)
                self._channel.delete(key)
                if part is not None:
                    yield part

    def _patience_for_part_s(self, label: str, child: int, timer: LazyTimer) -> float:
        """The time runs once any rank waits: the child may be waiting for that one in a collective."""
        if not timer.passed(0) and self._channel.has(f"due/{label}"):
            timer.start()
        return self._patience_s(label, child)

    def _patience_s(self, label: str, rank: int) -> float:
        """Short for a rank that has yet to finish the window: it may be waiting for us in a collective."""
        if self._channel.has(f"left/{rank}"):
            return 0.0
        return self._long_wait_s if self._channel.has(f"ended/{label}/{rank}") else SHORT_WAIT_S


def _pack(message: Struct | None) -> bytes:
    """Empty if it is too large."""
    packed = zlib.compress(msgspec.json.encode(message), 3)
    return packed if len(packed) <= _MAX_MESSAGE else b""


def _unpack(packed: bytes, kind: type[_Message]) -> _Message | None:
    return msgspec.json.decode(zlib.decompress(packed), type=kind | None) if packed else None
