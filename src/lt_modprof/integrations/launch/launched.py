"""How a callback differs if the launcher has added it, and not the job's author."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lt_modprof.integrations.callback_base import CallbackBase
from lt_modprof.integrations.launch.job_reports import JobReports, callbacks_arguments
from lt_modprof.recording.job import Job
from lt_modprof.recording.pacer import SPARING_PACE
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.session import Session

_Self = TypeVar("_Self", bound="Launched")


class Launched(CallbackBase):
    """It records sparingly, and leaves the printing to the launcher."""

    _reports: JobReports

    @classmethod
    def from_settings(cls: type[_Self], settings: dict[str, Any]) -> _Self:
        callback = cls(**callbacks_arguments(settings))
        callback._reports = JobReports(settings["notes"], callback._options.top_k)
        callback._knows_of_stages = True
        return callback

    def _new_session(self, job: Job, stages: Sequence[tuple[Loop, Sink]]) -> Session:
        session = super()._new_session(replace(job, pace=SPARING_PACE), stages)
        self._reports.started(session, self._state)
        return session

    def _conclude(self, session: Session, log_folders: Callable[[], Sequence[str]]) -> None:
        """Also after an exception: Ctrl-C is how many such runs end."""
        self._reports.ended(session, self._state, log_folders())
