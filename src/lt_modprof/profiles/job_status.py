"""What a running job says of itself, and what it can be asked (docs/formats.md)."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from lt_modprof.profiles.job_facts import JobFacts, JobState, Stall, StepTimeChange
from lt_modprof.profiles.late_rank import Straggler
from lt_modprof.profiles.schema import Device, WindowReason

STATUS_VERSION = 1
_Token = Annotated[str, Meta(pattern=r"^[0-9a-f]{1,32}\Z")]
_RankNumbers = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1)]


class RankStatus(Struct, frozen=True):
    rank: int
    state: JobState
    step: int  # batches finished, over the whole run
    # Of its last steps that ran without the profiler.
    step_ms: float | None = None
    data_wait_ms: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    gpu_peak_bytes: int | None = None
    host_bytes: int | None = None  # resident now
    host: str = ""
    epoch: int | None = None
    phase: str = ""
    since_step_s: float = 0.0
    error: str | None = None  # the type of its exception, or else a few words on how its command ended
    # While it is stalled.
    in_collective: bool | None = None  # it waits for other ranks
    module: str | None = None
    stack: tuple[str, ...] | None = None  # the innermost call last


class TopModule(Struct, frozen=True):
    name: str
    type: str
    self_ms: float


class NewestWindow(Struct, frozen=True, kw_only=True):
    step: int | None
    ended_at: float
    reason: WindowReason | None
    device: Device
    total_ms: float  # of a step on that device
    modules: tuple[TopModule, ...]


class PastAlert(Struct, frozen=True):
    step: int | None
    message: str


class CaptureRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Whoever can write to the job's folder can send one. So it holds no path, and nothing that is run."""

    schema_version: int = STATUS_VERSION
    id: _Token
    attempt: _Token  # of the job that is meant
    asked_at: float
    timeout_s: Annotated[float, Meta(gt=0, le=86_400)]
    ranks: _RankNumbers | Literal["all"] | None = None  # None for those that record anyway
    record_shapes: bool = False
    with_stack: bool = False
    profile_memory: bool = False
    with_flops: bool = False


class CaptureReply(Struct, frozen=True):
    id: str | None  # None for a request that could not be read
    state: Literal["waiting", "recording", "analysing", "done", "refused", "failed"]
    message: str = ""


class JobStatus(Struct, frozen=True, kw_only=True):
    """Times such as `updated_at` are seconds since 1970, by the clock of the host that wrote them."""

    schema_version: int = STATUS_VERSION
    state: JobState
    run_id: _Token  # it outlasts a resume
    attempt: _Token  # and this does not
    started_at: float
    updated_at: float
    interval_s: float  # between two updates, at most
    world_size: int
    last_step: int | None = None  # at which it is to end
    earlier_step_ms: float | None = None  # before the main change, or else at the start
    changes: tuple[StepTimeChange, ...] = ()
    stalls: tuple[Stall, ...] = ()
    straggler: Straggler | None = None
    window: NewestWindow | None = None
    alerts: tuple[PastAlert, ...] = ()
    captures: tuple[CaptureReply, ...] = ()
    ranks: Annotated[tuple[RankStatus, ...], Meta(min_length=1)]

    def facts(self) -> JobFacts:
        return JobFacts(
            state=self.state,
            error=self.error,
            step=self.step,
            changes=self.changes,
            stalls=self.stalls,
            straggler=self.straggler,
        )

    @property
    def is_alive(self) -> bool:
        return self.state in ("running", "stalled")

    @property
    def is_over(self) -> bool:
        return self.state in ("finished", "failed")

    @property
    def step(self) -> int:
        return max(each.step for each in self.ranks)

    @property
    def error(self) -> str | None:
        errors = [each.error for each in self.ranks if each.error]
        return min(errors, key=_vagueness, default=None)


def _vagueness(error: str) -> int:
    """The other ranks fail because one has, mostly in a collective, and the command because they do."""
    if " " in error:
        return 2
    return int(error == "RuntimeError" or error.startswith("Dist"))


def state_of_job(ranks: tuple[RankStatus, ...]) -> JobState:
    states = {each.state for each in ranks}
    in_order: tuple[JobState, ...] = ("failed", "stalled", "running")
    for state in in_order:
        if state in states:
            return state
    return "finished" if ranks[0].state == "finished" else "silent"
