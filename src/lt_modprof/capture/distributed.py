"""The little we need of torch.distributed."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

_Item = TypeVar("_Item")


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Group:
    """The processes that train together. One that trains alone may still be in a process group."""

    rank: int
    world_size: int

    @classmethod
    def of_this_process(cls) -> "Group":
        return cls(dist.get_rank(), dist.get_world_size()) if _is_initialized() else cls(0, 1)

    @property
    def is_connected(self) -> bool:
        return self.world_size > 1 and _is_initialized() and dist.get_world_size() == self.world_size

    def gather(self, item: _Item) -> list[_Item]:
        """Every rank's item, on every rank. All must call it at the same point, whatever failed before."""
        if not self.is_connected:
            return [item]
        items: list[Any] = [None] * self.world_size
        dist.all_gather_object(items, item)
        return items
