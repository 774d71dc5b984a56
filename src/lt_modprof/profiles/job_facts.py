"""What has happened in a job as a whole, which no single window shows."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from lt_modprof.profiles.late_rank import Straggler

JobState = Literal["running", "stalled", "finished", "failed", "silent"]


class StepTimeChange(Struct, frozen=True, kw_only=True):
    """Steps have taken another time since this one."""

    step: int
    before_ms: Annotated[float, Meta(gt=0)]
    after_ms: Annotated[float, Meta(gt=0)]

    @property
    def factor(self) -> float:
        """Above 1 in both directions."""
        return max(self.after_ms / self.before_ms, self.before_ms / self.after_ms)


def main_change(changes: Sequence[StepTimeChange]) -> StepTimeChange:
    """The first of the large ones, so that a slowdown comes before its end."""
    largest = max(each.factor for each in changes)
    return next(each for each in changes if each.factor**2 >= largest)


class Stall(Struct, frozen=True, kw_only=True):
    """A time without progress."""

    step: int
    seconds: float  # so far, if it is not over
    is_over: bool = False
    rank: int | None = None  # for which the others waited, if one stood out
    phase: str = ""
    module: str | None = None
    message: str


class JobFacts(Struct, frozen=True, kw_only=True):
    state: JobState | None = None  # in the last profile of a job, and where its status was read
    error: str | None = None  # as in `RankStatus`
    step: int | None = None  # that it had reached in that state
    changes: tuple[StepTimeChange, ...] = ()
    stalls: tuple[Stall, ...] = ()
    straggler: Straggler | None = None
