"""When a rank counts as stalled, and which one the others wait for. No test waits for real time."""

import threading
from contextlib import contextmanager

import pytest
from fake_machine import FakeRun
from msgspec.structs import replace
from processes import until

from lt_modprof.recording.live import thread_stack
from lt_modprof.recording.live.beat import Beat
from lt_modprof.recording.live.progress import MOST_PATIENCE_S, ProgressWatch
from lt_modprof.recording.live.stall_judge import StallJudge
from lt_modprof.reporters.sections.stall_words import stall_sentences

BEAT_S = 2.0


def beat(rank, issued=100, **fields):
    still = {"since_step_s": 20.0, "is_overdue": True, "patience_s": 10.0, "phase": "forward", "host": "h"}
    return Beat(rank, **{"state": "running", "step": 50, "collectives": {"0": issued}} | still | fields)


def judged(*rounds, judge=None):
    """The blockers and the waiting ranks after the last of these rounds of beats."""
    judge = judge or StallJudge(BEAT_S)
    for beats in rounds:
        count = max((each.count for each in judge.beats.values()), default=0) + 1
        judge.hear([replace(each, count=count) for each in beats], BEAT_S)
    found = judge.standstill
    return found and ([each.rank for each in found.blockers], [each.rank for each in found.waiting])


BUSY = {"is_overdue": False, "phase": "checkpoint"}
TRAINS = {"is_overdue": False, "since_step_s": 0.1}


@pytest.mark.parametrize(
    ("beats", "expected"),
    [
        ([beat(0)], ([0], [])),
        ([beat(0, 101), beat(1), beat(2, 107, step=53)], ([1], [0, 2])),
        ([beat(0, 101, **BUSY), beat(1)], ([1], [0])),
        ([beat(0, **BUSY), beat(1, 101)], None),
        ([beat(0, **BUSY), beat(1)], None),  # it may be waiting for the file
        ([beat(0, **TRAINS), beat(1)], ([1], [])),
        ([beat(0, **TRAINS), beat(1, 101)], None),  # it has more batches
        ([beat(0, in_collective=True), beat(1, in_collective=True)], ([], [0, 1])),
        ([beat(0, state="finished", is_overdue=False), beat(1, 101)], ([], [1])),
        (
            [
                beat(0, collectives={"tensor": 8, "data 0": 4}),
                beat(1, collectives={"tensor": 7, "data 1": 3}),
                beat(2, collectives={"data 0": 5}),
                beat(3, collectives={"data 1": 5}),
            ],
            ([1], [0, 2, 3]),
        ),
    ],
)
def test_who_holds_the_job_up(beats, expected):
    assert judged(beats, beats) == expected


def test_a_beat_from_before_all_went_on_raises_no_alarm():
    judge, stale = StallJudge(BEAT_S), replace(beat(1, 101), count=5)
    for count in (6, 7):
        judge.hear([replace(beat(0, 200, **TRAINS), count=count), stale], BEAT_S)
    assert judge.standstill is None


@pytest.mark.parametrize(("near_a_window", "expected"), [(False, [1]), (True, None)])
def test_a_silent_rank_is_waited_for_unless_it_may_be_exporting(near_a_window, expected):
    judge = StallJudge(BEAT_S)
    for count in range(10):
        judge.hear([replace(beat(0, 101), count=count), beat(1, **TRAINS)], BEAT_S, near_a_window)
    assert judge.beats[1].state == "silent"
    assert (judge.standstill and [each.rank for each in judge.standstill.blockers]) == expected


def test_a_silent_rank_is_no_stall_while_the_others_train():
    judge = StallJudge(BEAT_S)
    for count in range(100):
        judge.hear([replace(beat(0, **TRAINS), count=count), beat(1, **TRAINS)], BEAT_S)
    assert (judge.beats[1].state, judge.standstill) == ("silent", None)


def test_a_stall_lasts_until_its_rank_has_moved():
    judge, stuck = StallJudge(BEAT_S), [beat(0, 101), beat(1)]
    assert judged(stuck, stuck, [beat(0, 101), beat(1, is_overdue=False)], judge=judge) == ([1], [0])
    assert judged([beat(0, 101), beat(1, step=51, **TRAINS)], judge=judge) is None


def test_the_words_name_few_of_many_ranks():
    blockers = [beat(rank, module="layers.3") for rank in range(8, 16)]
    waiting = [beat(rank) for rank in range(1024) if not 8 <= rank < 16]
    assert stall_sentences(blockers, waiting, 1024) == (
        "Rank 8 on h is at step 50 (forward of layers.3). Rank 9 on h is at step 50 (forward of layers.3). "
        "Ranks 10-15 stand still too. Ranks 0-7, 16-1023 wait for them in a collective."
    )


@contextmanager
def standing_still(folder, work, after_the_loop=False, step_ms=100.0):
    """Yields a watch on a fake run that is inside `work`, after 30 steps."""
    entered, released, watches = threading.Event(), threading.Lock(), []
    run = FakeRun(folder, [1000], step_ms=lambda _: step_ms)

    def wait():
        entered.set()
        released.acquire()

    def train_and_evaluate():
        batches = run.batches()
        for _ in batches:
            watches[:] = watches or [ProgressWatch(run.session._current, lambda: run.session._fetches)]
            watches[0].note_place()
            if run.step == 30:
                if not after_the_loop:
                    work(run.session, wait)
                break
        if after_the_loop:
            work(run.session, wait)
        run.session.end()

    released.acquire()
    thread = threading.Thread(target=train_and_evaluate)
    thread.start()
    try:
        assert entered.wait(60)
        until(lambda: watches[0].frames()[-1].f_code is wait.__code__)
        yield watches[0], run
    finally:
        released.release()
        thread.join()


def seconds_until_overdue(watch, each_look=lambda: None):
    for seconds in range(1000):
        each_look()
        watch.look(1.0)
        if watch.is_overdue:
            return seconds
    return None


def in_a_step(session, wait):
    wait()


def save_file(session, wait):
    wait()


def evaluate(session, wait):
    wait()


def in_checkpoint(session, wait):
    with session.budget.activity("checkpoint"):
        wait()


def in_compilation(session, wait):
    with session.budget.compilation:
        wait()


def in_validation(session, wait):
    session.before_validation()
    wait()


def in_a_fetch(session, wait):
    session.fetch_started()
    wait()


@pytest.mark.parametrize(
    ("work", "phase", "seconds"),
    [
        (in_a_step, "training", 10),
        (in_a_fetch, "data loading", 10),
        (in_checkpoint, "checkpoint", MOST_PATIENCE_S),
        (save_file, "checkpoint", MOST_PATIENCE_S),
        (in_compilation, "compilation", MOST_PATIENCE_S),
        (in_validation, "validation", MOST_PATIENCE_S),
        (evaluate, "validation", MOST_PATIENCE_S),
    ],
)
def test_only_a_step_is_expected_to_end_soon(tmp_path, work, phase, seconds):
    with standing_still(tmp_path, work) as (watch, _):
        assert seconds_until_overdue(watch) == pytest.approx(seconds + 1, abs=1)
        assert watch.phase == phase
        assert thread_stack.as_lines(watch.frames())[-2].endswith(f" in {work.__name__}")


def test_a_script_may_go_on_after_its_loop(tmp_path):
    with standing_still(tmp_path, in_a_step, after_the_loop=True) as (watch, _):
        assert seconds_until_overdue(watch) > MOST_PATIENCE_S
        assert watch.phase == "outside the training loop"


def test_a_validation_that_fetches_may_last_for_ever(tmp_path):
    with standing_still(tmp_path, in_validation) as (watch, run):
        assert seconds_until_overdue(watch, run.session.fetch_started) is None


@pytest.mark.parametrize(("step_ms", "seconds"), [(5000, 50), (60_000, 300), (150_000, 450)])
def test_patience_grows_with_the_step_and_stays_under_nccls_timeout(tmp_path, step_ms, seconds):
    with standing_still(tmp_path, in_a_step, step_ms=step_ms) as (watch, _):
        assert seconds_until_overdue(watch) == pytest.approx(seconds + 1, abs=1)


def test_a_pause_that_the_run_has_had_before_is_no_news(tmp_path):
    with standing_still(tmp_path, in_a_step) as (watch, run):
        for _ in range(20):
            watch.look(1.0)
        run.session.before_validation(), run.session.budget.step_began()  # a sign of progress
        assert seconds_until_overdue(watch) == pytest.approx(61, abs=4)


def test_so_is_a_wait_for_the_first_batch_of_an_epoch(tmp_path):
    def in_first_fetch(session, wait):
        session.epoch_began(0, starts_workers=True)
        in_a_fetch(session, wait)

    with standing_still(tmp_path, in_first_fetch) as (watch, run):
        for _ in range(20):
            watch.look(1.0)
        run.session.budget.step_began(), run.session.fetch_started()
        assert seconds_until_overdue(watch) == pytest.approx(61, abs=4)


@pytest.mark.parametrize(
    ("work", "is_overdue"), [(evaluate, False), (in_validation, False), (in_a_step, True)]
)
@pytest.mark.parametrize("sign", ["lines", "collectives"])
def test_only_outside_a_step_is_going_round_a_loop_progress(tmp_path, monkeypatch, work, is_overdue, sign):
    looks = iter(range(10**6))
    with standing_still(tmp_path, work) as (watch, run):
        if sign == "lines":
            monkeypatch.setattr(thread_stack, "fingerprint", lambda _: next(looks) // 10 % 2)
        else:
            monkeypatch.setattr(run.captures[0], "collective_counts", lambda: {"0": next(looks)})
        assert (seconds_until_overdue(watch) is not None) is is_overdue


def test_a_host_that_is_far_ahead_may_wait_for_its_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("lt_modprof.recording.timing.clock.StepClock.queued_steps", 400)
    with standing_still(tmp_path, in_a_step) as (watch, _):
        assert seconds_until_overdue(watch) == pytest.approx(51, abs=1)


def test_the_user_may_set_the_patience(tmp_path, monkeypatch):
    monkeypatch.setenv("LT_MODPROF_STALL_S", "90")
    with standing_still(tmp_path, in_a_step) as (watch, _):
        assert seconds_until_overdue(watch) == pytest.approx(91, abs=1)
    monkeypatch.setenv("LT_MODPROF_STALL_S", "soon")
    with pytest.raises(ValueError, match="LT_MODPROF_STALL_S must be a number"):
        FakeRun(tmp_path, [1])
