"""The recording core on two ranks that fall out of step, driven by fakes."""

import warnings

import pytest
from fake_machine import STEP_MS, FakeRun, FakeStore
from hypothesis import given, settings
from hypothesis import strategies as st

from lt_modprof import Alert
from lt_modprof.recording import ended_windows
from lt_modprof.recording.distributed import agreement, ranks
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.pipeline import background, window_pipeline


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """The ranks take turns on one thread, so one that waits for the other always waits in vain."""
    monkeypatch.setattr(ranks, "SHORT_WAIT_S", 0.02)
    monkeypatch.setattr(ranks, "_CLOCK_WAIT_S", 0.005)
    monkeypatch.setattr(agreement, "SHORT_WAIT_S", 0.02)
    monkeypatch.setattr(window_pipeline, "_ASK_AGAIN_S", 0.005)
    monkeypatch.setattr(window_pipeline, "SLICE_S", 0.005)
    monkeypatch.setattr("lt_modprof.recording.deadline.SLICE_S", 0.005)
    monkeypatch.setattr(background, "IDLE_POLL_S", 0.005)
    monkeypatch.setattr(ranks, "IDLE_POLL_S", 0.005)


def train_two(folder, epochs, options, late, lag, rules=(), failures=(), **traits):
    """Rank `late` runs `lag` batches behind the other. `failures` are its own."""
    store = FakeStore()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = [
            FakeRun(
                folder / str(number),
                epochs,
                options,
                rules,
                Rank(number, 2, lambda: store),
                failures if number == late else (),
                **traits,
            )
            for number in (0, 1)
        ]
        for recorder in runs[1].session._recorders.values():
            recorder.parts.pipeline.channel.folder()  # waits until it has joined
        turns = [runs[1 - late].batches(), runs[late].batches()]
        for turn in range(sum(epochs) + lag + 1):
            for batches in turns[: 1 + (turn >= lag)]:
                next(batches, None)
            for run in runs:
                run.await_analyses()
    assert all(run.session.is_closed and not run.misuses for run in runs)
    told = [str(each.message) for each in caught if "Training goes on" in str(each.message)]
    assert all("Planted" in text or "not all ranks answered" in text for text in told)
    return runs


@settings(max_examples=25)
@given(
    epochs=st.lists(st.sampled_from([1, 3, 10]), min_size=1, max_size=7),
    schedule=st.sampled_from([{}, {"every_n_epochs": 2}, {"every_n_train_steps": 8}]),
    recording=st.sampled_from(["all", (0,), (1,)]),
    late=st.integers(0, 1),
    lag=st.sampled_from([0, 1, 4, 12]),
    validate_every=st.sampled_from([None, 5]),
    failures=st.sampled_from([(), (), [("export", 1)], [("warm_up", 2)], [("end_batch", 9)]]),
    stops=st.booleans(),
)
def test_ranks_that_fall_out_of_step(
    tmp_path_factory, epochs, schedule, recording, late, lag, validate_every, failures, stops
):
    rules = [Alert(step="wall", above_ms=1, action="stop")] if stops else []
    options = schedule | {"ranks": recording}
    folder = tmp_path_factory.mktemp("ranks")
    runs = train_two(folder, epochs, options, late, lag, rules, failures, validate_every=validate_every)

    assert runs[0].step == runs[1].step  # one that stopped alone would hang the other
    assert stops or runs[0].step == sum(epochs)
    for number, run in enumerate(runs):
        assert recording == "all" or number in recording or not run.windows
    if recording == "all" and not failures:
        assert runs[0].windows == runs[1].windows
    first, second = ({label: metrics for label, _, metrics in run.sinks["train"].logged} for run in runs)
    for label in first.keys() & second.keys():
        assert first[label] == second[label]
        assert first[label].get("modprof/step/wall_ms", STEP_MS) == pytest.approx(STEP_MS)


def test_a_rank_that_does_not_record_logs_the_windows_of_one_that_is_ahead(tmp_path):
    ahead, behind = train_two(tmp_path, [10] * 3, {"every_n_epochs": 1}, late=1, lag=1)
    assert [label for label, _, _ in behind.sinks["train"].logged] == ["epoch 0", "epoch 1", "epoch 2"]
    assert behind.sinks["train"].logged == ahead.sinks["train"].logged


def test_a_rank_that_is_far_ahead_holds_a_bounded_number_of_windows(tmp_path, monkeypatch):
    def step_ms(step):
        pending.append(len(runs[-1].session._recorders["train"].parts.delivery._ended.pending))
        return STEP_MS

    def remembered(self, *arguments, **named):
        runs.append(self)
        make(self, *arguments, **named)

    runs, pending, make = [], [], FakeRun.__init__
    monkeypatch.setattr(FakeRun, "__init__", remembered)
    monkeypatch.setattr(ended_windows, "_MAX_PENDING", 2)
    train_two(tmp_path, [2] * 6, {"every_n_epochs": 1}, late=0, lag=12, step_ms=step_ms)
    assert max(pending) == 2
