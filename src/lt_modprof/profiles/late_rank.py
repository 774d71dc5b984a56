"""Who holds the other ranks up, as every step of every rank shows it."""

from typing import Literal

from msgspec import Struct

StragglerCause = Literal["loading", "larger_batches", "garbage_collection", "slower"]


class Straggler(Struct, frozen=True, kw_only=True):
    rank: int | None  # None if it rotates
    cause: StragglerCause
    cost_ms: float  # that the job loses in each step
