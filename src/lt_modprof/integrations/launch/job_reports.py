"""What a process of the job takes from the launcher's settings, and what it tells the launcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations import closing_words
from lt_modprof.integrations.launch import job_notes
from lt_modprof.integrations.launch.job_notes import Note
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.session import Session
from lt_modprof.regression.alerts import Alert


def callbacks_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(settings["arguments"])
    arguments["alerts"] = [Alert(**fields) for fields in arguments.get("alerts", ())]
    return arguments


@dataclass(frozen=True)
class JobReports:
    """Rank 0 gives the summary for all."""

    notes_file: str
    top_k: int

    def started(self, session: Session, state: RunState) -> None:
        job = session.job
        job_notes.add(self.notes_file, Note("started", state.identity.id, job.dirpath, job.rank.number))

    def ended(self, session: Session, state: RunState, log_folders: Sequence[str]) -> None:
        job = session.job
        if job.rank.number != 0:  # by now it has rank 0's id
            job_notes.add(self.notes_file, Note("elsewhere", state.identity.id, job.dirpath, job.rank.number))
        elif session.last_profiles():
            with warn_on_failure("make the summary"):
                text = closing_words.summary(session, self.top_k, log_folders)
                job_notes.add(self.notes_file, Note("summary", text, job.dirpath))
        else:
            self.gave_up(_why_nothing(session))

    def gave_up(self, reason: str) -> None:
        job_notes.add(self.notes_file, Note("reason", reason))


def _why_nothing(session: Session) -> str:
    batches = session.budget.steps
    count = "1 batch" if batches == 1 else f"{batches} batches"
    if session.unrecorded_stages():
        return f"training ended after {count}, before the first window began. Lower --wait and --warmup"
    return f"training ended after {count}, and no window was completed. Any warning above says why"
