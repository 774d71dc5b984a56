"""Adds to a stored window what its job has said since."""

from contextlib import suppress

from msgspec.structs import replace

from lt_modprof.analysis.findings import with_budget
from lt_modprof.errors import InputError
from lt_modprof.profiles.job_facts import JobFacts
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.storage import job_files
from lt_modprof.storage.layout import StoredWindow


def job_of(window: StoredWindow) -> JobFacts | None:
    """None if it has left no status that can be read."""
    newest = window.recordings[0]
    with suppress(InputError, OSError):
        for _, status in job_files.jobs_in(window.folder) if window.name else ():
            if newest.worker.endswith(f"-{status.run_id}"):
                return status.facts()
    return None


def with_job(profile: ProfileData, job: JobFacts | None) -> ProfileData:
    if job is None or job == profile.job:
        return profile
    return with_budget(replace(profile, job=job), profile.budget, profile.budget_steps)
