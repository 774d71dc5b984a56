"""The little we need of torch.distributed."""

from typing import Any, TypeVar

import torch.distributed as dist

_Item = TypeVar("_Item")


def rank_and_world_size() -> tuple[int, int]:
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def gather(item: _Item) -> list[_Item]:
    """Every rank's item, on every rank. All must call it at the same point, whatever failed before."""
    _, world_size = rank_and_world_size()
    if world_size == 1:
        return [item]
    items: list[Any] = [None] * world_size
    dist.all_gather_object(items, item)
    return items
