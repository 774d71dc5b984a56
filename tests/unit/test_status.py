"""`status` and `capture`, on fake runs and on built files."""

import json
import os
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
from fake_machine import STEP_MS, FakeRun, FakeStore
from msgspec.structs import replace
from processes import until
from prometheus_client.parser import text_string_to_metric_families

from lt_modprof import cli, load
from lt_modprof.profiles.job_status import CaptureRequest, JobStatus, NewestWindow, RankStatus, TopModule
from lt_modprof.profiles.late_rank import Straggler
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.live import heartbeat
from lt_modprof.storage import job_files

FIXTURE = Path(__file__).parents[1] / "formats/status-v1.json"


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_S", 0.05)


@pytest.fixture
def command(capsysbinary):
    def run(*arguments):
        status = cli.main(list(map(str, arguments)))
        printed = capsysbinary.readouterr()
        return status, " ".join((printed.out + printed.err).decode().split()), printed.out.decode()

    return run


def status_of(folder):
    return job_files.find_jobs(str(folder))[0][1]


@contextmanager
def training(*runs):
    """The ranks keep in step, each on a thread of its own, until the block ends."""
    has_ended, together = threading.Event(), threading.Barrier(len(runs))
    last_step = []

    def train(run):
        for _ in run.batches():
            time.sleep(0.002)
            if together.wait() == 0 and has_ended.is_set() and not last_step:
                last_step.append(run.step + 2)
            if last_step and run.step >= last_step[0]:
                run.loops["train"].stop()

    threads = [threading.Thread(target=train, args=(run,)) for run in runs]
    for thread in threads:
        thread.start()
    try:
        until(lambda: runs[0].step > 12 and job_files.jobs_in(runs[0].session.job.dirpath))
        yield
    finally:
        has_ended.set()
        for thread in threads:
            thread.join()


def test_a_job_that_runs_and_finishes(tmp_path, command):
    run = FakeRun(tmp_path, [100_000])
    with training(run):
        until(lambda: status_of(tmp_path).window and status_of(tmp_path).earlier_step_ms)
        _, said, _ = command("status", tmp_path)
        assert "The job is running" in said and "A step: 100 ms now, 100 ms earlier" in said
        assert "of 100,000 steps" in said and "(window from step 5," in said
        assert "The job is running" in command("report", tmp_path)[1]
    for name in ("status", "report"):
        assert f"The job finished at step {run.step:,}." in command(name, tmp_path)[1]
    assert command("status", tmp_path, "--watch")[0] == 0
    assert "no job is running there. The job finished" in command("capture", tmp_path)[1]


def test_a_job_that_failed_names_its_exception(tmp_path, command):
    FakeRun(tmp_path / "version_0/modprof", [20], crash_at=15).train()
    for name in ("status", "report"):
        assert "The job failed after step 15, with Planted." in command(name, tmp_path)[1]


class Terminated(SystemExit):
    """As Lightning raises for SIGTERM."""


@pytest.mark.parametrize(
    ("error", "name"), [(SystemExit(0), None), (SystemExit(1), "SystemExit"), (Terminated(), "Terminated")]
)
def test_only_a_clean_exit_is_no_failure(tmp_path, error, name):
    run = FakeRun(tmp_path, [20])
    next(run.batches())
    run.session.end(error)
    until(lambda: job_files.jobs_in(str(tmp_path)) and status_of(tmp_path).is_over)
    assert (status_of(tmp_path).state, status_of(tmp_path).error) == ("failed" if name else "finished", name)


def test_a_beat_that_fails_is_not_the_last(tmp_path, monkeypatch):
    run, failures = FakeRun(tmp_path, [10**7]), [ZeroDivisionError(), ZeroDivisionError()]

    def counts():
        if failures:
            raise failures.pop()
        return {}

    monkeypatch.setattr(run.captures[0], "collective_counts", counts)
    with pytest.warns(UserWarning, match="could not watch the job") as warned, training(run):
        assert status_of(tmp_path).state == "running"
    assert len(warned) == 1 and status_of(tmp_path).state == "finished"


def test_a_job_that_we_no_longer_time_has_no_step_time(tmp_path):
    run = FakeRun(tmp_path, [30])
    for _ in run.batches():
        if run.step == 20:
            until(lambda: job_files.jobs_in(str(tmp_path)) and status_of(tmp_path).ranks[0].step_ms)
            run.session._current.close(after_exception=False)
            until(lambda: status_of(tmp_path).ranks[0].step_ms is None, 20)


def test_a_hang_is_logged_where_warnings_are_ignored(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LT_MODPROF_STALL_S", "0.05")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step, _ in enumerate(FakeRun(tmp_path, [4]).batches(), 1):
            if step == 3:
                until(lambda: "Training is at step 3" in caplog.text, 20)


def test_a_rank_that_cannot_reach_the_store_does_not_take_the_blame(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LT_MODPROF_STALL_S", "0.05")
    monkeypatch.setattr("lt_modprof.recording.live.relay.Relay.is_open", lambda _: False)
    store = FakeStore()
    runs = [FakeRun(tmp_path, [10**7], rank=Rank(n, 2, lambda: store)) for n in (0, 1)]
    for batches in [run.batches() for run in runs]:
        next(batches), next(batches)
    try:
        until(lambda: "The cause may lie with rank 0, from which nothing is heard." in caplog.text, 20)
    finally:
        for run in runs:
            run.session.close(hurried=True)


IMPORTS_OF_OUR_THREADS = """
import sys, threading
from fake_machine import FakeRun, FakeStore
from lt_modprof.analysis.ranks.history_format import HEADER, pack_row
from lt_modprof.analysis.ranks.stragglers import find_straggler
from lt_modprof.recording.distributed.ranks import Rank

def note(event, arguments):
    if event == "import" and threading.current_thread() is not threading.main_thread():
        print(arguments[0])

def history(wait_s):
    rows = [pack_row(step, 1, step, 8.0, [0.1, 0.0, 0.0, wait_s, 0.0, 0.0, 0.0]) for step in range(30)]
    return HEADER.pack(2) + b"".join(rows)

sys.addaudithook(note)
run = FakeRun("memory://job", [20], rank=Rank(0, 2, FakeStore))
run.session.start()
thread = threading.Thread(target=lambda: print(find_straggler({0: history(0.05), 1: history(0.0)}).rank))
thread.start(), thread.join()
run.session.close()
"""


def test_our_thread_imports_nothing_that_a_forked_worker_would_wait_for():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", IMPORTS_OF_OUR_THREADS]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert ran.stdout.split() == ["1"]


def test_the_job_writes_through_no_link(tmp_path, command):
    (other := tmp_path / "other").write_text("kept")
    run = FakeRun(tmp_path / "job", [10**7])
    with training(run):
        os.symlink(other, job_files.capture_path(str(tmp_path / "job"), run.state.identity.id))
        assert command("capture", tmp_path / "job")[0] == 0
    assert other.read_text() == "kept"


def test_a_job_that_failed_before_any_window_says_so_in_the_report(tmp_path, command):
    FakeRun(tmp_path, [20], crash_at=2).train()
    status, said, _ = command("report", tmp_path)
    assert status == 2 and "no traces or saved profiles. The job failed after step 2" in said


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning) as warned:
        run = FakeRun(tmp_path / "file/modprof", [20]).train()
    assert run.step == 20 and sum("the job's status" in str(each.message) for each in warned) == 1


@pytest.mark.parametrize("options", [{}, {"wait": 10**6}, {"every_n_train_steps": 10**6}], ids=str)
def test_a_capture_has_its_options_for_that_window_only(tmp_path, command, options):
    run = FakeRun(tmp_path, [10**7], options)
    with training(run):
        for flags, has_stacks in ((["--with-stack"], True), ([], False)):
            asked_at = run.step
            status, _, printed = command("capture", tmp_path, "--format", "json", *flags)
            captured = json.loads(printed)
            assert status == 0 and captured["run"]["step"] > asked_at
            assert captured["run"]["reason"] == "capture"
            assert captured["clock"]["wall_ms"] == pytest.approx(STEP_MS) and captured["clock"]["steps"] > 9
            assert run.captures[0].options.with_stack is has_stacks
    labels = [label for label, _, _ in run.sinks["train"].logged]
    assert sum(label.startswith("capture") for label in labels) == 1  # the other would make a step in a curve
    assert not run.misuses and not list(tmp_path.glob("*.request"))


def test_a_window_that_gave_way_to_a_capture_keeps_its_place(tmp_path, command):
    run = FakeRun(tmp_path, [10**7], {"wait": 600})
    with training(run):
        assert command("capture", tmp_path)[0] == 0
        until(lambda: [602, 603, 604] in run.windows)


def test_ranks_with_no_folder_in_common(tmp_path, command):
    store = FakeStore()
    runs = [FakeRun(tmp_path / str(n), [10**7], rank=Rank(n, 3, lambda: store)) for n in range(3)]
    with training(*runs):
        until(lambda: len(status_of(tmp_path / "0").ranks) == 3)
        status, said, _ = command("capture", tmp_path / "0", "--ranks", "1,2")
        assert status == 0 and "means over 2 ranks" in said
        assert "the job has no rank 3" in command("capture", tmp_path / "0", "--ranks", "3")[1]
    assert runs[1].windows == runs[2].windows != [] and runs[0].windows == [[5, 6, 7]]
    assert load(tmp_path / "0").run.step == 5
    assert [each.state for each in status_of(tmp_path).ranks] == ["finished"] * 3


def test_a_rank_that_fails_says_so_itself_before_rank_0_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_S", 10_000.0)
    store = FakeStore()
    first, second = (FakeRun(tmp_path, [20], rank=Rank(n, 2, lambda: store), crash_at=2) for n in (0, 1))
    batches = first.batches()
    next(batches)
    until(lambda: job_files.jobs_in(str(tmp_path)))
    second.train()
    until(lambda: len(status_of(tmp_path).ranks) == 2)
    assert [(each.state, each.error) for each in status_of(tmp_path).ranks] == [
        ("running", None),
        ("failed", "Planted"),
    ]
    list(batches)


def test_a_rank_learns_the_runs_id_while_the_store_is_there(tmp_path):
    store = FakeStore()
    first, second = (FakeRun(tmp_path, [20], rank=Rank(n, 2, lambda: store)) for n in (0, 1))
    for run in (first, second):
        next(run.batches())
    until(lambda: job_files.jobs_in(str(tmp_path)) and len(status_of(tmp_path).ranks) == 2)
    learnt = second.state.identity.id
    for run in (second, first):
        run.session.close(hurried=True)
    assert learnt == first.state.identity.id


def test_a_slow_store_silences_no_rank(tmp_path, monkeypatch):
    class SlowStore(FakeStore):
        def multi_get(self, keys):
            time.sleep(0.02)
            return super().multi_get(keys)

    monkeypatch.setattr(heartbeat, "_STORE_WAIT_S", 0.001)
    monkeypatch.setattr(heartbeat, "_BEATS_UNRELAYED", 10**6)
    store = SlowStore()
    with training(*(FakeRun(tmp_path, [10**7], rank=Rank(n, 2, lambda: store)) for n in (0, 1))):
        until(lambda: len(status_of(tmp_path).ranks) == 2, 20)


def test_requests_that_are_refused(tmp_path):
    def reply_to(content):
        earlier = status_of(tmp_path).captures
        path.with_suffix(".new").write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )
        path.with_suffix(".new").rename(path)
        until(lambda: not path.exists() and status_of(tmp_path).captures != earlier)
        return status_of(tmp_path).captures[-1]

    run = FakeRun(tmp_path, [10**7])
    with training(run):
        status = status_of(tmp_path)
        path = Path(job_files.request_path(str(tmp_path), status.run_id))
        good = {"id": "ab", "attempt": status.attempt, "asked_at": time.time(), "timeout_s": 60}
        refused = [
            (b"\xff{", "malformed"),
            (b"[" * 10_000, "malformed"),
            (b" " * 20_000, "over 16,384 bytes"),
            (good | {"dirpath": "elsewhere"}, "unknown field `dirpath`"),
            (good | {"id": "../up"}, "`$.id`"),
            (good | {"ranks": [-1]}, "`$.ranks[0]`"),
            (good | {"schema_version": 2}, "upgrade lt-modprof"),
            (good | {"id": "1", "attempt": "0"}, "stale: it was meant for the job before"),
            (good | {"id": "2", "asked_at": 0}, "stale: its time had run out"),
        ]
        for content, words in refused:
            reply = reply_to(content)
            assert reply.state == "refused" and words in reply.message
        assert len(run.windows) == 1
        reply_to(good)
        until(lambda: status_of(tmp_path).captures[-1].state == "done")
        assert "is repeated" in reply_to(good).message
        os.mkfifo(path)  # reading it would block
        updated_at = status_of(tmp_path).updated_at
        until(lambda: status_of(tmp_path).updated_at > updated_at + 0.2)
    assert len(run.windows) == 2


def built(folder, ranks, writer=0, age_s=0.0, **fields):
    status = JobStatus(
        state="running",
        run_id="abc",
        attempt="1",
        started_at=0,
        updated_at=time.time() - age_s,
        interval_s=2,
        world_size=max(each.rank for each in ranks) + 1,
        ranks=tuple(ranks),
    )
    job_files.write(job_files.status_path(str(folder), "abc", writer), replace(status, **fields))


def test_a_job_that_has_stopped_writing_is_silent(tmp_path, command):
    FakeRun(tmp_path, [20]).train()
    status = status_of(tmp_path)
    stale = replace(status, updated_at=time.time() - 11, ranks=(RankStatus(0, "running", 17),))
    job_files.write(job_files.status_path(str(tmp_path), status.run_id, 0), stale)
    for name in ("status", "report", "capture"):
        assert "The job went silent after step 17" in command(name, tmp_path)[1]


@pytest.mark.parametrize(("step_ms", "is_told"), [(30.0, True), (15_000.0, False)])
def test_a_late_step_shows_before_it_is_a_hang(tmp_path, command, step_ms, is_told):
    built(tmp_path, [RankStatus(0, "running", 5, step_ms, phase="training", since_step_s=20.0)])
    assert ("20.0 s after the last step" in command("status", tmp_path)[1]) is is_told


def test_a_capture_that_no_job_reads_leaves_no_request(tmp_path, command):
    built(tmp_path, [RankStatus(0, "running", 5, phase="validation")])
    status, said, _ = command("capture", tmp_path, "--timeout", "0.1")
    assert status == 2 and "waiting for the job to read the request, at step 5 (validation)" in said
    assert not list(tmp_path.glob("*.request"))
    unread = CaptureRequest(id="1", attempt="1", asked_at=time.time(), timeout_s=60)
    job_files.write(job_files.request_path(str(tmp_path), "abc"), unread)
    assert "another capture is under way" in command("capture", tmp_path)[1]


def test_a_dead_rank_0_does_not_hide_the_others(tmp_path):
    built(tmp_path, [RankStatus(rank, "running", 40) for rank in range(3)], age_s=60)
    built(tmp_path, [RankStatus(1, "failed", 41, error="RuntimeError")], writer=1, age_s=30)
    built(tmp_path, [RankStatus(2, "failed", 41, error="OutOfMemoryError")], writer=2, age_s=30)
    built(tmp_path, [RankStatus(3, "finished", 9)], writer=3, age_s=999, attempt="0", started_at=-1)
    status = status_of(tmp_path)
    assert [each.state for each in status.ranks] == ["silent", "failed", "failed"]
    assert (status.state, status.error) == ("failed", "OutOfMemoryError")


@pytest.mark.parametrize(
    ("content", "words"), [(None, "no job has written its status"), (b"{", "malformed"), (b"", "malformed")]
)
def test_a_folder_without_a_status(tmp_path, command, content, words):
    if content is not None:
        (tmp_path / ".job-abc.0.status").write_bytes(content)
    for name in ("status", "capture"):
        status, said, _ = command(name, tmp_path)
        assert status == 2 and words in said
        assert "no such folder" in command(name, tmp_path / "absent")[1]


def test_many_ranks_fit_one_screen(tmp_path, command):
    ranks = [RankStatus(rank, "running", 900, 100.0, 1.0, 64.0, host="node") for rank in range(1024)]
    ranks[300] = replace(ranks[300], data_wait_ms=30.0)
    ranks[700] = replace(ranks[700], state="silent")
    fixture = msgspec.json.decode(FIXTURE.read_bytes(), type=JobStatus)
    modules = tuple(TopModule(f"{'long.' * 30}\x1b[2J{n}", "T" * 40, 1.0) for n in range(10))
    built(
        tmp_path,
        ranks[:-2],
        world_size=1024,
        straggler=Straggler(rank=512, cause="slower", cost_ms=12),
        window=NewestWindow(step=5, ended_at=0, reason=None, device="cuda", total_ms=10, modules=modules),
        **{name: getattr(fixture, name) * 8 for name in ("changes", "stalls", "alerts")},
    )
    _, said, printed = command("status", tmp_path)
    lines = printed.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 110 and "\x1b" not in printed
    assert "1,021 running, 2 not heard from, 1 silent" in said and "Rank 512 holds the others up" in said
    assert {"300", "512", "700"} <= {line.split()[0] for line in lines[-8:] if line}


def test_the_stored_status_opens_whole_and_serves_prometheus(tmp_path, command):
    stored = json.loads(FIXTURE.read_text())
    (tmp_path / ".job-abc.0.status").write_bytes(FIXTURE.read_bytes())
    assert json.loads(command("status", tmp_path, "--format", "json")[2]) == stored
    assert command("status", tmp_path, "--format", "prometheus", "-o", tmp_path / "job.prom")[0] == 0
    samples = [
        each
        for family in text_string_to_metric_families((tmp_path / "job.prom").read_text())
        for each in family.samples
    ]

    def values(name, label):
        return {each.labels[label]: each.value for each in samples if each.name == f"modprof_{name}"}

    assert values("rank_step_seconds", "rank") == {
        str(r["rank"]): pytest.approx(r["step_ms"] / 1e3) for r in stored["ranks"]
    }
    assert [state for state, value in values("state", "state").items() if value] == [stored["state"]]
    assert values("module_self_seconds", "module")["slow"] == pytest.approx(
        stored["window"]["modules"][0]["self_ms"] / 1e3
    )
    assert not values("rank_gpu_peak_bytes", "rank")  # unknown is not 0
