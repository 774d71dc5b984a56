"""One window, from the request for it to its publication. Ranks that do not record have one too."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from lt_modprof.options import Options
from lt_modprof.profiles.job_facts import StepTimeChange
from lt_modprof.profiles.job_status import CaptureRequest
from lt_modprof.profiles.schema import Clock, ProfileData, Repeat, Run, WindowReason
from lt_modprof.recording.distributed.ranks import Timing
from lt_modprof.recording.pipeline.background import LazyTimer
from lt_modprof.recording.plan import Plan, UpcomingBatches


class Request(Struct, frozen=True, tag=True):
    """Asks for a window. Ranks can send it to each other."""

    reason: WindowReason
    may_span_epochs: bool = False
    change: StepTimeChange | None = None
    clock_since: int | None = None  # the steps from this one on are its clock, and it is published at once
    capture: CaptureRequest | None = None


class State(Enum):
    REQUESTED = auto()
    WAITING = auto()  # for the plan's first profiled batch, or for the end of a validation
    WARMING_UP = auto()  # the profiler runs, and its events are thrown away
    RECORDING = auto()
    SKIPPING = auto()  # the plan runs its course without this process: it does not record, or has failed
    ENDED = auto()  # it is being analysed, and the unprofiled steps for its clock are still running
    DUE = auto()  # those have run too
    READY = auto()  # to be published
    DROPPED = auto()  # the other ranks have gone on, or the run has ended. It is only saved


TRANSITIONS = {
    State.REQUESTED: {State.WAITING, State.SKIPPING},
    State.WAITING: {State.REQUESTED, State.WARMING_UP, State.SKIPPING, State.ENDED},
    State.WARMING_UP: {State.RECORDING, State.WAITING, State.SKIPPING, State.ENDED},
    State.RECORDING: {State.WAITING, State.SKIPPING, State.ENDED},
    State.SKIPPING: {State.REQUESTED, State.ENDED},
    State.ENDED: {State.DUE, State.DROPPED},
    State.DUE: {State.READY, State.DROPPED},
}


@dataclass(eq=False)
class Window:
    """Each part of the recorder fills in its own group of fields, and reads only those above it."""

    label: str  # the same on all ranks
    options: Options
    state: State = State.REQUESTED
    own_ms: float = 0.0  # for which our calls held up training. Every part adds to it

    # Schedule. Where a window lies depends on the loop alone, so the ranks agree on it.
    reasons: set[WindowReason] = field(default_factory=set)
    may_span_epochs: bool = False
    change: StepTimeChange | None = None  # that it follows
    clock_since: int | None = None
    capture_id: str | None = None
    is_usual: bool = True  # it is recorded as the run's other windows are, and so can be compared with them
    opens_at: int | None = None  # the step at which its wait was to end, if it has given way to another
    is_confirming: bool = False  # it is longer, to confirm or clear a suspicion
    upcoming: UpcomingBatches = field(default_factory=UpcomingBatches)
    plan: Plan = field(default_factory=lambda: Plan(0, 0, 0))
    repeat: Repeat | None = None  # the periodic work that it is to cover
    restarts: int = 0  # after it had begun to warm up

    # WindowRunner
    position: int = 0  # batches since the plan was made
    stepped: list[bool] = field(default_factory=list)  # for each recorded batch, whether it ran the optimizer
    profiled_ms: list[float] = field(default_factory=list)  # its steps, warm-up included
    ended_at: float = 0.0  # the time of day
    run: Run | None = None  # None if this rank has no trace of it
    raw_trace: str | None = None

    # Pipeline
    own: "Future[ProfileData | None]" = field(default_factory=Future)
    merged: "Future[ProfileData | None]" = field(default_factory=Future)
    since_needed: LazyTimer = field(default_factory=LazyTimer)
    waited_ms: float = 0.0  # for the other ranks

    # EndedWindows
    since_end: LazyTimer = field(default_factory=LazyTimer)
    clock: Clock | None = None  # once it is due
    lasting_ms: float = 0.0  # what CUPTI cost the unprofiled steps since the last window was due
    agreed_timing: "Future[Timing | None] | None" = None

    # Delivery, for what it may do with a window before that is due.
    was_examined: bool = False
    was_shown: bool = False
    was_logged: bool = False
    published: "Future[ProfileData | None]" = field(default_factory=Future)

    def add(self, request: Request) -> None:
        """One window serves all requests that come before it is planned."""
        self.reasons.add(request.reason)
        if request.reason == "schedule":
            self.may_span_epochs, self.opens_at = request.may_span_epochs, None
        if request.clock_since is not None:
            self.change, self.clock_since = request.change or self.change, request.clock_since

    def move_to(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"from {self.state} to {state}"
        self.state = state

    @property
    def is_scheduled(self) -> bool:
        return "schedule" in self.reasons

    @property
    def reason(self) -> WindowReason:
        """The one that says the most."""
        in_order: tuple[WindowReason, ...] = ("capture", "slowdown", "schedule", "refresh", "confirmation")
        return next(each for each in in_order if each in self.reasons)

    @property
    def only_confirms(self) -> bool:
        """It was asked for by a suspicion alone, and so leaves the schedule's clock running."""
        return self.reasons == {"confirmation"}

    @property
    def own_profile(self) -> ProfileData | None:
        """This rank's, if it is there by now."""
        return self.own.result() if self.own.done() else None

    @property
    def merged_profile(self) -> ProfileData | None:
        return self.merged.result() if self.merged.done() else None
