"""Writes the job's status into its folder, and looks there for requests."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from math import inf
from time import monotonic

from lt_modprof.errors import describe
from lt_modprof.profiles.folding import top
from lt_modprof.profiles.job_facts import main_change
from lt_modprof.profiles.job_status import JobStatus, NewestWindow, RankStatus, TopModule, state_of_job
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.job import Shared
from lt_modprof.recording.live.capture_desk import CaptureDesk
from lt_modprof.recording.pipeline.background import Background, finishes
from lt_modprof.recording.recorder import Recorder
from lt_modprof.storage import filesystem, job_files

_BEATS_PER_REMOTE_UPDATE = 8  # each write and each look for a request costs money there
_TOP_MODULES = 10


class StatusWriter:
    """It works on a thread of its own, so that a slow folder cannot make this rank seem silent."""

    def __init__(self, recorder: Recorder, shared: Shared, background: Background, beat_s: float) -> None:
        self._recorder = recorder
        self._shared = shared
        self._background = background
        self._beat_s = beat_s
        self._started_at = time.time()
        self._desk: CaptureDesk | None = None
        self._writing: Future[None] | None = None
        self._written_at = -inf
        self._news: object = None  # as last written
        self._summarised: tuple[ProfileData, NewestWindow] | None = None
        self._has_warned = False

    def offer(self, ranks: Mapping[int, RankStatus]) -> None:
        if self._writing is None or self._writing.done():
            self._writing = self._background.start(
                "write the job's status", partial(self._update, ranks, False)
            )

    def write_now(self, ranks: Mapping[int, RankStatus], is_last: bool, wait_s: float) -> None:
        """On the caller's thread: none can be started while the interpreter exits."""
        if self._writing is None or finishes(self._writing, wait_s):
            self._written_at = -inf
            self._update(ranks, is_last)

    def _update(self, ranks: Mapping[int, RankStatus], is_last: bool) -> None:
        try:
            self._serve_and_write(ranks, is_last)
        except Exception as error:
            if not self._has_warned:  # it is tried again with every beat
                self._background.note(f"could not write the job's status ({describe(error)}).")
            self._has_warned = True

    def _serve_and_write(self, ranks: Mapping[int, RankStatus], is_last: bool) -> None:
        pipeline, rank = self._recorder.parts.pipeline, self._shared.job.rank
        dirpath, run_id = pipeline.files.dirpath(), pipeline.files.run_id()
        interval_s = self._beat_s * (1 if filesystem.local_path(dirpath) else _BEATS_PER_REMOTE_UPDATE)
        is_due = monotonic() - self._written_at > interval_s - self._beat_s / 2
        if rank.number == 0:
            self._desk = self._desk or CaptureDesk(self._recorder, pipeline.attempt, rank.world_size)
            if is_due and ranks[0].state in ("running", "stalled"):
                self._desk.take_request(dirpath, run_id)
            self._desk.follow(dirpath, run_id, is_last)
        status = self._status(tuple(ranks.values()), run_id, interval_s)
        news = status.state, status.captures, status.changes, status.alerts, len(status.stalls)
        if is_due or news != self._news:
            self._written_at, self._news = monotonic(), news
            job_files.write(job_files.status_path(dirpath, run_id, rank.number), status)

    def _status(self, ranks: tuple[RankStatus, ...], run_id: str, interval_s: float) -> JobStatus:
        log = self._shared.log
        return JobStatus(
            state=state_of_job(ranks),
            run_id=run_id,
            attempt=self._recorder.parts.pipeline.attempt,
            started_at=self._started_at,
            updated_at=time.time(),
            interval_s=interval_s,
            world_size=self._shared.job.rank.world_size,
            last_step=self._recorder.last_step,
            earlier_step_ms=main_change(log.changes).before_ms if log.changes else log.usual_step_ms,
            changes=log.changes,
            stalls=log.stalls,
            straggler=log.straggler,
            window=self._newest_window(),
            alerts=log.alerts,
            captures=self._desk.replies if self._desk else (),
            ranks=ranks,
        )

    def _newest_window(self) -> NewestWindow | None:
        if (newest := self._shared.log.newest_window) is None:
            return None
        profile, ended_at = newest
        if self._summarised is None or self._summarised[0] is not profile:
            rows = [] if profile.is_cut_off else top(profile.modules, _TOP_MODULES)
            window = NewestWindow(
                step=profile.run.step,
                ended_at=ended_at,
                reason=profile.run.reason,
                device=profile.device,
                total_ms=profile.phases.total_ms,
                modules=tuple(TopModule(row.name, row.type, round(row.times.self_ms, 6)) for row in rows),
            )
            self._summarised = profile, window
        return self._summarised[1]
