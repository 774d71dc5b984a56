"""An operator and a job of two real ranks on gloo. The first tests share one job, which the last ends."""

import signal
import time

import pytest
from mock_s3 import bucket, endpoint  # noqa: F401
from processes import until
from steering import STALL_S, check_capture, check_hang, steered_job
from training import At, fit, loader

from lt_modprof import Alert
from lt_modprof.storage import job_files

pytestmark = pytest.mark.xdist_group("running job")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with steered_job(tmp_path_factory.mktemp("job")) as running:
        yield running


def test_a_capture_of_all_ranks(job):
    assert check_capture(job, "cpu") >= 20


@pytest.mark.parametrize("rank", [1, 0])
def test_a_hang_is_told_once_with_its_rank_and_module(job, rank):
    check_hang(job, rank)


def test_a_slow_checkpoint_and_a_suspended_job_raise_no_alarm(job):
    earlier = job.trains_on().stalls
    job.tell("save", 0, str(2 * STALL_S))
    until(lambda: not (job.folder / "save-0").exists())
    job.trains_on()
    job.signal(signal.SIGSTOP, 0, 1)
    time.sleep(2 * STALL_S)
    job.signal(signal.SIGCONT, 0, 1)
    assert job.trains_on().stalls == earlier


def test_another_rank_reports_while_rank_0_holds_the_gil(job):
    job.tell("hold", 0)
    status = job.until(lambda status: [each.state for each in status.ranks] == ["silent", "stalled"])
    assert status.stalls[-1].rank == 0 and "has been silent since step" in job.log(1)
    job.release()
    job.trains_on()
    job.until(lambda status: status.stalls[-1].is_over)


def test_the_job_fails_and_its_stalls_are_no_training(job):
    job.tell("fail", 1)
    for process in job.processes:
        process.wait(120)
    for name in ("status", "report"):
        assert "with ZeroDivisionError." in job.command(name)
    budget = {row["name"]: row["seconds"] for row in job.command("report", "--format", "json")["budget"]}
    assert budget["stalls"] >= 2 * STALL_S


def test_through_s3(tmp_path, bucket):  # noqa: F811
    with steered_job(tmp_path, f"{bucket}/run") as job:
        assert check_capture(job, "cpu") >= 20
        check_hang(job, 1)


def test_a_hang_under_lightning_reaches_the_alerts_and_never_stops_the_run(tmp_path, monkeypatch, caplog):
    def hang(*_):
        until(lambda: events)
        seen.append(job_files.find_jobs(str(tmp_path))[0][1])

    monkeypatch.setenv("LT_MODPROF_STALL_S", "0.3")
    events, seen = [], []
    rules = [Alert(step="wall", above_ms=250, action=action) for action in (events.append, "stop")]
    _, trainer = fit(tmp_path, data=loader(40), callbacks=[At(hang, 20)], alerts=rules)
    assert trainer.global_step == 40
    assert events[0].quantity == "stall" and "(callback At)" in events[0].message
    assert "Training is at step 20" in caplog.text
