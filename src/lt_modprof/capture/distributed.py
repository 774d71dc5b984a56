"""The little we need of torch.distributed: who we are, and the key-value store that the ranks share."""

from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol, cast

import torch.distributed as dist

_TIMEOUT = timedelta(seconds=30)


class Store(Protocol):
    """Only `get` and `multi_get` can block, and only for a key that is not there."""

    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def multi_set(self, keys: list[str], values: list[bytes], /) -> None: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: bytes, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: bytes, value: bytes, /) -> bytes: ...
    def delete_key(self, key: str, /) -> bool: ...


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def collective_counts() -> dict[str, int]:
    """How many this rank has issued, by process group. One that is ahead of another rank waits for it."""
    counts = {}
    if dist.is_available():
        c10d: Any = dist
        for group in list(c10d.distributed_c10d._world.pg_map):
            with suppress(Exception):  # not every back end counts, and some are written in Python
                counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def connect_to_store() -> Store:
    """A client of our own: one that we block or break must not be the training's."""
    c10d: Any = dist
    store = server = c10d.distributed_c10d._get_default_store()
    while isinstance(server, c10d.PrefixStore):
        server = server.underlying_store
    if isinstance(server, c10d.TCPStore):  # a file, the other kind, has no connection to break
        store = store.clone()
        store.set_timeout(_TIMEOUT)
    return cast("Store", store)
