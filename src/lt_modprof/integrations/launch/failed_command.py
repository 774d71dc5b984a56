"""A process cannot see its own exit status, so the launcher puts a failing one into the job's status."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from lt_modprof.errors import InputError
from lt_modprof.integrations.launch.job_notes import Note
from lt_modprof.profiles.job_status import JobStatus, state_of_job
from lt_modprof.storage import job_files


def record_failure(notes: Sequence[Note], exit_status: int, began_at: float) -> None:
    """For the command's last job, and those of its ranks that the command ran. An exception says more."""
    notes = [note for note in notes if note.rank is not None]
    found = _last_job(notes, began_at)
    if found is None:
        return
    dirpath, status = found
    ours = {note.rank for note in notes}
    unexplained = [each.rank for each in status.ranks if each.rank in ours and each.state != "failed"]
    if not unexplained:
        return
    ranks = tuple(
        replace(each, state="failed", error=_in_words(exit_status)) if each.rank in unexplained else each
        for each in status.ranks
    )
    status = replace(status, state=state_of_job(ranks), updated_at=time.time(), ranks=ranks)
    # Into the file of a rank that has ended: one on another host may still write its own.
    job_files.write(job_files.status_path(dirpath, status.run_id, unexplained[0]), status)


def _last_job(notes: Sequence[Note], began_at: float) -> tuple[str, JobStatus] | None:
    """One that only evaluates has no status. Earlier attempts at a resumed run have the same id."""
    for dirpath, run_id in dict.fromkeys((note.dirpath, note.text) for note in reversed(notes)):
        with suppress(InputError, OSError):
            statuses = [status for _, status in job_files.jobs_in(dirpath)]
            attempts = [each for each in statuses if each.run_id == run_id and each.updated_at >= began_at]
            if attempts:
                return dirpath, max(attempts, key=lambda each: each.started_at)
    return None


def _in_words(exit_status: int) -> str:
    if exit_status > 0:
        return f"exit status {exit_status} of the command"
    names = {each.value: each.name for each in signal.Signals}
    return f"signal {names.get(-exit_status, -exit_status)} in the command"
