"""What has happened in a job as a whole, which no single window shows."""

from typing import Literal

from msgspec import Struct

from lt_modprof.profiles.late_rank import Straggler

JobState = Literal["running", "stalled", "finished", "failed", "silent"]


class StepTimeChange(Struct, frozen=True, kw_only=True):
    """Steps have taken another time since this one."""

    step: int
    before_ms: float
    after_ms: float


class Stall(Struct, frozen=True, kw_only=True):
    """A time without progress."""

    step: int
    seconds: float  # so far, if it is not over
    is_over: bool = False
    rank: int | None = None  # for which the others waited, if one stood out
    module: str | None = None
    message: str


class JobFacts(Struct, frozen=True, kw_only=True):
    state: JobState | None = None  # known only where the job's status was read
    error: str | None = None  # the type of the exception with which it failed
    step: int | None = None  # that it had reached in that state
    changes: tuple[StepTimeChange, ...] = ()
    stalls: tuple[Stall, ...] = ()
    straggler: Straggler | None = None
