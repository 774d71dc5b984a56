"""What has happened in the job so far. One thread replaces each field, so any thread may read it."""

from msgspec.structs import replace

from lt_modprof.profiles.job_facts import JobFacts, Stall, StepTimeChange
from lt_modprof.profiles.job_status import PastAlert
from lt_modprof.profiles.late_rank import Straggler
from lt_modprof.profiles.schema import ProfileData

KEPT = 8  # of each kind


class JobLog:
    def __init__(self) -> None:
        # By the training thread.
        self.ending = JobFacts()  # its state, error and step, once it is over
        self.changes: tuple[StepTimeChange, ...] = ()
        self.usual_step_ms: float | None = None
        self.alerts: tuple[PastAlert, ...] = ()
        self.newest_window: tuple[ProfileData, float] | None = None  # with the time of day of its end
        # By the heartbeat.
        self.stalls: tuple[Stall, ...] = ()
        self.straggler: Straggler | None = None

    def add_change(self, change: StepTimeChange) -> None:
        """The smallest makes room, lest a noisy host push out the one that matters."""
        kept = list(self.changes)
        if len(kept) == KEPT:
            kept.remove(min(kept, key=lambda each: each.factor))
        self.changes = (*kept, change)

    def facts(self) -> JobFacts | None:
        facts = replace(self.ending, changes=self.changes, stalls=self.stalls, straggler=self.straggler)
        return None if facts == JobFacts() else facts
