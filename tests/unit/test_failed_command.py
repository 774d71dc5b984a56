"""What the launcher adds to a job's status when its command has failed."""

import time

import pytest

from lt_modprof.integrations.launch.failed_command import record_failure
from lt_modprof.integrations.launch.job_notes import Note
from lt_modprof.profiles.job_status import JobStatus, RankStatus, state_of_job
from lt_modprof.reporters.sections.job_words import state_sentence
from lt_modprof.storage import job_files


def job(folder, run_id, *endings):
    """Writes its status, and returns its ranks' notes. An ending is a state, or an exception's name."""
    ranks = tuple(
        RankStatus(rank, each, 20) if each.islower() else RankStatus(rank, "failed", 20, error=each)
        for rank, each in enumerate(endings)
    )
    times = {"started_at": time.time(), "updated_at": time.time(), "interval_s": 3600}
    names = {"run_id": run_id, "attempt": run_id}
    status = JobStatus(state=state_of_job(ranks), world_size=len(ranks), ranks=ranks, **names, **times)
    job_files.write(job_files.status_path(str(folder), run_id, 0), status)
    return [Note("started", run_id, str(folder), each.rank) for each in ranks]


def statuses(folder):
    return {status.run_id: status for _, status in job_files.find_jobs(str(folder))}


@pytest.mark.parametrize(
    ("endings", "exit_status", "error"),
    [
        (["finished"], 3, "exit status 3 of the command"),
        (["running"], -11, "signal SIGSEGV in the command"),
        (["running", "finished"], 1, "exit status 1 of the command"),
        (["running", "RuntimeError"], 1, "RuntimeError"),
        (["ValueError"], 1, "ValueError"),
    ],
)
def test_the_job_fails_with_its_command(tmp_path, endings, exit_status, error):
    record_failure(job(tmp_path, "a1", *endings), exit_status)
    status = statuses(tmp_path)["a1"]
    assert state_sentence(status.facts()) == f"The job failed after step 20, with {error}."
    assert {each.state for each in status.ranks} == {"failed"}


def test_ranks_under_another_launcher_keep_their_state(tmp_path):
    notes = job(tmp_path, "a1", "finished", "finished", "finished")
    record_failure(notes[1:2], 1)
    job(tmp_path, "a1", "finished", "finished", "finished")  # rank 0 writes once more
    assert [each.state for each in statuses(tmp_path)["a1"].ranks] == ["finished", "failed", "finished"]


def test_only_the_last_job_that_the_command_trained_fails(tmp_path):
    notes = [*job(tmp_path, "a1", "finished"), *job(tmp_path, "a2", "finished")]
    job(tmp_path, "b1", "finished")  # of another command
    never_wrote = [Note("started", "a3", str(tmp_path), 0), Note("started", "a4", str(tmp_path / "none"), 0)]
    record_failure([*notes, *never_wrote], 1)
    states = {run_id: status.state for run_id, status in statuses(tmp_path).items()}
    assert states == {"a1": "finished", "a2": "failed", "b1": "finished"}
