"""Who holds the other ranks up, as the steps of every rank show it."""

from typing import Literal

from msgspec import Struct

# The cost is what a step would gain if, in this respect, the late rank were like the others.
# "slower" is all the rest of its step.
StragglerCause = Literal["loading", "larger_batches", "garbage_collection", "slower"]


class Straggler(Struct, frozen=True, kw_only=True):
    rank: int | None  # None if it rotates
    cause: StragglerCause
    cost_ms: float  # that the job loses in each step
    other_ranks: tuple[int, ...] = ()  # that are about as late for the same cause, as on one slow node
    step_ms: float | None = None  # with that cost in it
    steps: tuple[int, int] | None = None  # the first and the last that were compared
    missing_ranks: int = 0  # whose steps were not at hand
    knows_batches: bool = True  # else they came unseen, so loading and sizes may lie behind `slower`
