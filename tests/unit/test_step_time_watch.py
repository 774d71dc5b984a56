"""Lasting changes in step time: found on built series, and followed up by a fake run."""

import random

import pytest
from fake_machine import EXPORT_MS, PROFILER_MS, STEP_MS, FakeRun

from lt_modprof import load
from lt_modprof.profiles.job_facts import StepTimeChange
from lt_modprof.recording.follow_ups import REFRESH_S
from lt_modprof.regression.step_time_watch import StepTimeWatch
from lt_modprof.reporters import text
from lt_modprof.reporters.sections.job_words import change_sentence

WALL = "modprof/step/wall_ms"


def changes_in(times):
    watch = StepTimeWatch()
    return [change for number, ms in enumerate(times) if (change := watch.add(number, ms))]


def noisy(times, deviation, seed):
    generator = random.Random(seed)
    return [ms * generator.lognormvariate(0, deviation) for ms in times]


@pytest.mark.parametrize(
    ("before", "after", "onset", "steps"),
    [(10, 60, 100, 60), (10, 60, 21, 60), (100, 112, 333, 400), (60, 10, 500, 200), (9000, 14000, 70, 60)],
)
def test_a_change_is_found_at_its_step(before, after, onset, steps):
    (change,) = changes_in([before] * onset + [after] * steps)
    assert change == StepTimeChange(step=onset, before_ms=before, after_ms=after)


@pytest.mark.parametrize("seed", range(5))
def test_a_change_among_batches_of_varying_size(seed):
    (change,) = changes_in(noisy([100] * 1000 + [130] * 1500, 0.4, seed))
    assert abs(change.step - 1000) < 60
    assert change.after_ms / change.before_ms == pytest.approx(1.3, abs=0.12)


def test_a_slowdown_that_comes_in_bursts():
    (change,) = changes_in([100] * 200 + [100, 100, 100, 500] * 50)
    assert (change.step, change.after_ms) == (203, 200)


def test_a_slow_creep_is_not_taken_for_the_norm():
    assert changes_in([100 * 1.00002**step for step in range(10_000)])


@pytest.mark.parametrize(
    "times",
    [
        [100] * 200 + [20_000] + [100] * 200,
        [100] * 200 + [300] * 25 + [100] * 200,
        [9000, 900, 300] + [100] * 400,
        ([100] * 29 + [600]) * 100,
        ([100] * 63 + [3000]) * 50,
        ([2] * 15 + [300]) * 300,
        [1] * 3000 + [1.3] * 1000 + [1] * 3000,
        [100] * 200 + [107] * 2000,
        [0] * 100,
        *(noisy([100] * 20_000, 0.5, seed) for seed in range(2)),
    ],
    ids=[
        "stall",
        "spell",
        "start-up",
        "period",
        "accumulation",
        "bursts",
        "brief",
        "small",
        "no time",
        "a",
        "b",
    ],
)
def test_no_lasting_change(times):
    assert not changes_in(times)


def change(step, before, after):
    return StepTimeChange(step=step, before_ms=before, after_ms=after)


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        ([change(100, 60, 10)], "Steps are quicker since step 100: 10 ms, against 60 ms before."),
        (
            [change(100, 10, 60), change(190, 60, 10.2)],
            "From step 100 on, steps took 60 ms. Since step 190 they take 10.2 ms, about as before.",
        ),
        (
            [change(50, 9, 10), change(100, 10, 60), change(900, 60, 53)],
            "Steps are slower since step 100: 53 ms, against 10 ms before. "
            "They also changed at steps 50, 900.",
        ),
    ],
)
def test_the_largest_change_is_told(changes, sentence):
    assert change_sentence(changes) == sentence


@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_side_of_a_slowdown_gets_a_window_with_its_own_clock(tmp_path, on_gpu):
    run = FakeRun(tmp_path, [400], on_gpu=on_gpu, step_ms=lambda step: 600 if step >= 100 else STEP_MS)
    with pytest.warns(UserWarning, match="steps slowed from 100 to 600 ms: varying .* It began at batch 100"):
        run.train()
    assert len(run.windows) == 2 and 140 <= run.windows[1][0] < 190
    assert [metrics[WALL] for _, _, metrics in run.sinks["train"].logged] == pytest.approx([100, 600])
    assert load(tmp_path).run.reason == "slowdown"
    assert "Steps are slower since step 100: 600 ms, against 100 ms" in text.summary(load(tmp_path), 10)


def test_without_a_window_the_change_is_still_told(tmp_path):
    options = {"profile_slowdowns": False}
    run = FakeRun(tmp_path, [400], options, step_ms=lambda step: 600 if step >= 100 else STEP_MS).train()
    assert len(run.windows) == 1
    assert load(tmp_path).job.changes == (change(100, 100, 600),)


@pytest.mark.filterwarnings("ignore:lt_modprof. alert")
def test_all_windows_for_changes_but_the_first_stay_within_a_hundredth(tmp_path, monkeypatch):
    monkeypatch.setattr("fake_machine.EXPORT_MS", 20 * EXPORT_MS)
    run = FakeRun(tmp_path, [2000], step_ms=lambda step: 300 if step // 100 % 2 else STEP_MS).train()
    paid = len(run.windows) - 2
    assert paid >= 2 and paid * (20 * EXPORT_MS + 3 * PROFILER_MS) / 1e3 <= 0.01 * run.now


@pytest.mark.parametrize(("options", "windows"), [({}, 4), ({"every_n_epochs": 1}, 1)])
def test_an_epoch_that_lasts_long_gets_further_windows(tmp_path, options, windows):
    steps = 400
    run = FakeRun(tmp_path, [steps], options, step_ms=lambda _: 3.8e3 * REFRESH_S / steps).train()
    assert len(run.windows) == len(run.sinks["train"].logged) == windows
