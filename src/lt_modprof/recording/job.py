"""Where a session runs, and what its stages share."""

from dataclasses import dataclass, field

from lt_modprof.profiles.schema import Framework
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.job_log import JobLog
from lt_modprof.recording.machine import Analyser, Machine
from lt_modprof.recording.pacer import DEFAULT_PACE, Pace
from lt_modprof.recording.pipeline.origin_reader import OriginReader
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.timing.budget import Budget


@dataclass(frozen=True)
class Job:
    dirpath: str
    rank: Rank = field(default_factory=Rank)
    framework: Framework | None = None
    takes_rank_0s_folder: bool = False  # only rank 0 knows `dirpath`, as with a logger's folder
    pace: Pace = DEFAULT_PACE
    began: float | None = None  # by the machine's clock, if that was before the session was made
    framework_version: str | None = None


@dataclass(frozen=True)
class Shared:
    """A session gives these to each of its recorders."""

    job: Job
    state: RunState
    machine: Machine
    budget: Budget
    analyser: Analyser
    origin_reader: OriginReader
    log: JobLog = field(default_factory=JobLog)
