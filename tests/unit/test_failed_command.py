"""What the launcher adds to a job's status when its command has failed."""

import threading
import time
from concurrent.futures import Future

import pytest
from msgspec.structs import replace

from lt_modprof.cli import run_command
from lt_modprof.integrations.launch import failed_command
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
    record_failure(job(tmp_path, "a1", *endings), exit_status, 0)
    status = statuses(tmp_path)["a1"]
    assert state_sentence(status.facts()) == f"The job failed after step 20, with {error}."
    assert {each.state for each in status.ranks} == {"failed"}


def test_ranks_under_another_launcher_keep_their_state(tmp_path):
    notes = job(tmp_path, "a1", "finished", "finished", "finished")
    record_failure(notes[1:2], 1, 0)
    job(tmp_path, "a1", "finished", "finished", "finished")  # rank 0 writes once more
    assert [each.state for each in statuses(tmp_path)["a1"].ranks] == ["finished", "failed", "finished"]


def test_only_the_last_job_that_the_command_trained_fails(tmp_path):
    notes = [*job(tmp_path, "a1", "finished"), *job(tmp_path, "a2", "finished")]
    job(tmp_path, "b1", "finished")  # of another command
    never_wrote = [Note("started", "a3", str(tmp_path), 0), Note("started", "a4", str(tmp_path / "none"), 0)]
    record_failure([*notes, *never_wrote], 1, 0)
    states = {run_id: status.state for run_id, status in statuses(tmp_path).items()}
    assert states == {"a1": "finished", "a2": "failed", "b1": "finished"}


def test_an_attempt_from_before_the_command_keeps_its_state(tmp_path):
    notes = job(tmp_path, "a1", "finished")
    record_failure(notes, 1, began_at=statuses(tmp_path)["a1"].updated_at + 1)
    assert statuses(tmp_path)["a1"].state == "finished"


def test_the_newest_attempt_fails_though_a_killed_one_still_looks_alive(tmp_path):
    job(tmp_path, "a1", "running", "running")
    killed = replace(statuses(tmp_path)["a1"], attempt="b1", started_at=1)
    job_files.write(job_files.status_path(str(tmp_path), "a1", 1), killed)
    record_failure(job(tmp_path, "a1", "finished", "finished"), 1, 0)
    states = {status.attempt: status.state for _, status in job_files.find_jobs(str(tmp_path))}
    assert states == {"a1": "failed", "b1": "running"}


def test_storage_that_hangs_does_not_hold_the_launcher(tmp_path, monkeypatch):
    has_returned, was_held = threading.Event(), Future()
    monkeypatch.setattr(
        failed_command, "record_failure", lambda *_: was_held.set_result(not has_returned.wait(60))
    )
    monkeypatch.setattr(run_command, "_RECORDING_S", 0)
    (tmp_path / "notes").touch()
    run_command._record_failure(str(tmp_path / "notes"), 1, 0)
    has_returned.set()
    assert not was_held.result(60)
