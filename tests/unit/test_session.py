"""The recording core on one rank, driven by fakes."""

import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import pytest
from fake_machine import EXPORT_MS, PROFILER_MS, STEP_MS, VALIDATION_MS, FakeCapture, FakeLoop, FakeRun
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import until

from lt_modprof import Alert, load
from lt_modprof.options import Options
from lt_modprof.recording import delivery, late
from lt_modprof.recording.pipeline import window_files
from lt_modprof.recording.session import Session

WALL, OVERHEAD = "modprof/step/wall_ms", "modprof/overhead_ms"


@pytest.fixture(autouse=True)
def nothing_depends_on_real_time(monkeypatch):
    monkeypatch.setattr(delivery, "_EARLY_LOG_AFTER_S", 1e9)
    monkeypatch.setattr(window_files, "_MAX_WAITING_TRACES", 1000)


def trained(*arguments, **named):
    """With what it warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = FakeRun(*arguments, **named).train()
    run.warnings = [str(each.message) for each in caught]
    assert not run.misuses
    return run


def logged(run, key=WALL, stage="train"):
    return [(step, pytest.approx(metrics[key])) for _, step, metrics in run.sinks[stage].logged]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_window_from_its_request_to_its_publication(tmp_path, on_gpu):
    run = trained(tmp_path, [20, 20], on_gpu=on_gpu)
    assert not run.warnings
    assert run.windows == [[5, 6, 7], [25, 26, 27]]
    assert logged(run) == [(20, STEP_MS), (40, STEP_MS)]
    assert logged(run, OVERHEAD) == [(step, EXPORT_MS + 3 * PROFILER_MS) for step in (20, 40)]
    assert [epoch for epoch, _ in run.sinks["train"].budgets] == [0, 1]
    result = run.state.last_profile
    assert {row.kind: pytest.approx(row.seconds) for row in result.budget} == {
        "train": 40 * STEP_MS / 1e3,
        "profiler": 2 * (EXPORT_MS + 3 * PROFILER_MS) / 1e3,
    }
    assert load(tmp_path) == result


def test_findings_are_computed_and_profiles_written_once_for_each_window(tmp_path, monkeypatch):
    def with_findings(profile):
        calls["findings", profile.run.step] += 1
        return find(profile)

    def encode_profile(profile, compressed):
        calls["written", profile.run.step] += 1
        return encode(profile, compressed)

    calls, find, encode = Counter(), late.findings.with_findings, window_files.encode_profile
    monkeypatch.setattr(late.findings, "with_findings", with_findings)
    monkeypatch.setattr(window_files, "encode_profile", encode_profile)
    monkeypatch.setattr(window_files, "_PROFILE_DELAY_S", 60)  # however busy the machine is
    monkeypatch.setattr(delivery, "_EARLY_LOG_AFTER_S", -1)
    run = trained(tmp_path, [20, 20], rules=[Alert("*", increase_pct=20)])
    assert len(run.sinks["train"].early) == 2
    assert calls == {(name, step): 1 for name in ("findings", "written") for step in (5, 25)}


def test_a_session_begins_without_the_analysis_and_the_reports():
    program = """if True:
        import sys, lt_modprof.integrations.launch.job_reports, lt_modprof.recording.pipeline.worker_main
        from lt_modprof.recording import late
        print(*(f"lt_modprof.{home}" in sys.modules for home in late._HOMES.values()))
        late.import_all()
        print(*(f"lt_modprof.{home}" in sys.modules for home in late._HOMES.values()))
    """
    before, after = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert (set(before.split()), set(after.split())) == ({"False"}, {"True"})


def test_the_last_profile_is_on_disk_while_the_run_is_still_ending(tmp_path, monkeypatch):
    def close(*arguments):
        until(lambda: list(tmp_path.rglob("*.modprof.json.gz")))
        seen.append(load(tmp_path).clock.wall_ms)
        original(*arguments)

    seen, original = [], Session.close
    monkeypatch.setattr(window_files, "_PROFILE_DELAY_S", 0.01)
    monkeypatch.setattr(Session, "close", close)
    trained(tmp_path, [20])
    assert seen == [pytest.approx(STEP_MS)]


def test_only_the_newest_profile_waits_in_memory(tmp_path, monkeypatch):
    def close(*arguments):
        until(lambda: len(list(tmp_path.rglob("*.modprof.json.gz"))) >= 3)
        seen.append(len(list(tmp_path.rglob("*.modprof.json.gz"))))
        original(*arguments)

    seen, original = [], Session.close
    monkeypatch.setattr(window_files, "_PROFILE_DELAY_S", 3600)
    monkeypatch.setattr(Session, "close", close)
    trained(tmp_path, [20] * 4)
    assert seen == [3]


def test_ctrl_c_while_an_error_is_looked_at_still_closes_everything(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(FakeCapture, "ran_out_of_memory", interrupt)
    run = FakeRun(tmp_path, [20], crash_at=6)
    with pytest.raises(KeyboardInterrupt):
        run.train()
    assert [(each.is_open, each.is_closed) for each in run.captures] == [(False, True)]


def test_a_window_from_an_earlier_epoch_gets_the_whole_runs_budget(tmp_path):
    trained(tmp_path, [20, 20, 20], {"every_n_epochs": 9})
    assert (load(tmp_path).run.epoch, load(tmp_path).budget_steps) == (0, 60)


def test_a_suspicion_asks_for_a_window_that_confirms_it(tmp_path):
    rules = [Alert("varying", increase_pct=20)]
    run = trained(tmp_path, [40] * 5, rules=rules, step_ms=lambda step: 200 if step >= 160 else STEP_MS)
    *_, suspicious, confirming = run.windows
    assert (suspicious, len(confirming)) == ([165, 166, 167], 9)
    assert confirming[0] in (173, 174)  # the analysis ends in the window's last step, or in the next
    assert [event.module for event in run.sinks["train"].alerts] == ["varying"]


@pytest.mark.parametrize("is_judged", [True, False])
def test_a_slowdown_asks_for_a_window_that_explains_it(tmp_path, monkeypatch, is_judged):
    if not is_judged:
        monkeypatch.setattr(
            "lt_modprof.regression.judge.why_not_judged", lambda _: "The machine is too busy."
        )
    options = {"profile_slowdowns": True, "every_n_train_steps": 1000}
    run = trained(tmp_path, [300], options, step_ms=lambda step: 200 if step >= 150 else STEP_MS)
    _, (first, *_) = run.windows
    assert 150 < first < 250
    (event,) = run.sinks["train"].alerts
    assert "from 100 to 200 ms" in event.message and "varying" in event.message


def test_an_alert_stops_the_loop_at_the_epochs_end(tmp_path):
    run = trained(tmp_path, [20] * 3, rules=[Alert(step="wall", above_ms=50, action="stop")])
    assert run.loops["train"].stopped_at == run.step == 20


def test_validation_has_its_own_window_and_clock(tmp_path):
    options = {"stages": ("train", "validate")}
    run = trained(tmp_path, [20], options, validate_every=10, validation_batches=12)
    assert logged(run) == [(20, STEP_MS)]
    assert logged(run, "modprof/validate/step/wall_ms", "validate") == [(10, VALIDATION_MS)]


def test_an_exception_logs_the_window_that_was_waiting_for_its_epochs_end(tmp_path):
    run = trained(tmp_path, [20], crash_at=15)
    assert [each[WALL] for each in run.sinks["train"].early] == [pytest.approx(STEP_MS)]
    assert not logged(run) and load(tmp_path).run.step == 5


def test_a_window_that_is_too_large_keeps_its_last_steps(tmp_path):
    assert trained(tmp_path, [20], room=2).windows == [[6, 7]]


def test_three_failed_windows_in_a_row_end_the_recording(tmp_path):
    run = trained(tmp_path, [10] * 5, failures=[("export", 1), ("analyse", 1), ("warm_up", 3)])
    assert run.calls.count("warm_up") == 3
    assert sum("records no more" in text for text in run.warnings) == 1


def test_steps_pay_for_cupti_until_it_is_detached(tmp_path):
    def step_ms(step):
        if step == 15:
            run.lasting_ms = 0.0  # as after another stage's window
        return STEP_MS

    run = FakeRun(tmp_path, [30], on_gpu=True, lasting_ms=2.0, step_ms=step_ms)
    run.train()
    # Steps 9 to 15. The clock passes over step 8, which follows the export.
    assert logged(run, OVERHEAD) == [(30, EXPORT_MS + 3 * PROFILER_MS + 7 * 2.0)]
    (row,) = (row for row in run.state.last_profile.budget if row.name == "CUPTI")
    assert row.seconds == pytest.approx(0.014)


@pytest.mark.parametrize(("second", "message"), [("train", "of its own"), ("validate", "`stages` lacks")])
def test_an_integration_hears_of_a_loop_that_has_the_wrong_stage(second, message):
    stages = [(FakeLoop(None, stage), None) for stage in ("train", second)]
    with pytest.raises(ValueError, match=message):
        Session(None, stages, Options(), None, None)


def test_the_core_needs_no_torch(tmp_path):
    program = (
        "import sys; from fake_machine import FakeRun; "
        "print(FakeRun(sys.argv[1], [9]).train().windows, 'torch' in sys.modules)"
    )
    support = Path(__file__).parents[1] / "support"
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=support, text=True)
    assert printed == "[[5, 6, 7]] False\n"


PLACES = ["warm_up", "start_recording", "export", "analyse", "end_batch", "log"]
SCHEDULES = [
    {},
    {"every_n_epochs": 1},
    {"every_n_epochs": 2},
    *({"every_n_train_steps": n} for n in (1, 7, 20)),
]
RUNS = st.fixed_dictionaries(
    {
        "epochs": st.lists(st.sampled_from([1, 1, 2, 3, 6, 9, 17]), min_size=1, max_size=8),
        "options": st.builds(
            lambda schedule, **others: schedule | others,
            st.sampled_from(SCHEDULES),
            wait=st.integers(0, 3),
            warmup=st.integers(0, 2),
            active=st.integers(1, 4),
            stages=st.sampled_from([("train",), ("train", "validate"), ("validate",)]),
            keep_last=st.just(None),
        ),
        "first_step": st.sampled_from([0, 13]),
        "accumulate": st.sampled_from([1, 1, 2, 5]),
        "validate_every": st.sampled_from([None, 1, 4, 9]),
        "tells_lengths": st.booleans(),
        "on_gpu": st.booleans(),
        "room": st.sampled_from([1000, 2]),
        "crash_at": st.none() | st.integers(0, 40),
        "failures": st.just(()) | st.lists(st.tuples(st.sampled_from(PLACES), st.integers(1, 4)), max_size=2),
    }
)


@settings(max_examples=150)
@given(RUNS)
def test_any_sequence_of_events(tmp_path_factory, traits):
    folder = tmp_path_factory.mktemp("run")
    run = trained(folder, **traits)
    failed = {place for place, number in run.failures if run.calls.count(place) >= number}
    crashed = run.step < run.first_step + sum(run.epochs)

    # Training is unharmed, only planted failures are told of, and nothing stays open.
    assert not crashed or run.step == run.crash_at
    told = [text for text in run.warnings if "Training goes on" in text or "could not" in text]
    assert all("Planted" in text for text in told) and bool(told) == bool(failed)
    assert run.analyser.is_closed and all(each.is_closed and not each.is_open for each in run.captures)

    # A window holds consecutive whole steps of its own stage, and no step is in two.
    for described, steps in run.exported:
        assert [step["number"] for step in steps] == list(range(described.step, described.step + len(steps)))
        assert all([what for what, _ in step["work"]] == [described.stage] for step in steps)
        assert described.stage in run.options.stages and len(steps) <= run.room
    recorded = [number for window in run.windows for number in window]
    assert recorded == sorted(set(recorded))

    # The clock holds neither profiled steps, nor validation, nor our own work.
    for _, _, metrics in run.sinks["train"].logged:
        assert metrics.get(WALL, STEP_MS) == pytest.approx(STEP_MS)
    if result := run.state.last_profile:
        assert "end_batch" in failed or sum(row.seconds for row in result.budget) == pytest.approx(
            run.now - 1, abs=1e-4
        )

    # Each window is stored and logged once.
    assert len(list(folder.rglob("*.pt.trace.json*"))) == len(run.exported)
    if not failed:
        assert len(list(folder.rglob("*.modprof.json.gz"))) == len(run.exported)
        labels = [(stage, label) for stage, sink in run.sinks.items() for label, _, _ in sink.logged]
        assert len(labels) + sum(len(sink.early) for sink in run.sinks.values()) == len(run.exported)
        assert len(set(labels)) == len(labels)
    if not (failed or crashed or run.options.every_n_train_steps) and "train" in run.options.stages:
        assert run.windows or run.accumulate > 1  # else no optimizer step may come before a validation


@settings(max_examples=40)
@given(RUNS, st.integers(0, 30))
def test_quiet_steps_change_no_window(tmp_path_factory, traits, wait):
    traits |= {"failures": (), "epochs": [3 * each for each in traits["epochs"]]}
    traits["options"]["wait"] = wait
    quick = trained(tmp_path_factory.mktemp("run"), **traits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lt_modprof.recording.recorder._MOST_QUIET_STEPS", 0)
        slow = trained(tmp_path_factory.mktemp("run"), **traits)
    assert quick.exported == slow.exported
