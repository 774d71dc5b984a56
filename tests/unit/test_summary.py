"""The summary's one screen, and the run's budget in words and findings."""

import pytest
from builder import TraceBuilder, module_tree, training_trace
from built_windows import BASE, load_of, made
from msgspec.structs import replace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.schema import BudgetRow, CallbackRow, Finding, RangeRow
from lt_modprof.reporters.text import SCREEN_LINES, summary

PREFIX = "model.base_model.model.model."


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    trace = training_trace([{"a": (2, 4), "b": (1, 3)}] * 3, framework="lightning")
    return trace.load(tmp_path_factory.mktemp("plain"))


def with_budget(profile, *rows, stage="train"):
    budget = tuple(BudgetRow(kind=kind, name=name, seconds=seconds) for kind, name, seconds in rows)
    run = replace(profile.run, stage=stage)
    return with_findings(replace(profile, budget=budget, budget_steps=1000, run=run))


def outside(profile):
    return [finding for finding in profile.findings if finding.code == "outside-model"]


def test_the_budget_opens_the_summary_and_the_report(plain):
    rows = [("validation", "", 60), ("train", "", 30), ("callback", "EMA", 9.2), ("other", "", 0.4)]
    profile = with_budget(plain, *rows, ("profiler", "", 0.4))
    for text in (summary(profile, 10), str(profile)):
        assert " ".join(text.partition("\n\n")[0].split()) == (
            "The run took 100.0 s: training steps 30.0 s (30%), validation 60.0 s (60%), EMA 9.2 s (9%), "
            "the rest 0.80 s (1%)."
        )
    assert summary(plain, 10).startswith("The step is bound by the GPU")


@pytest.mark.parametrize(
    ("kind", "name", "setting"),
    [
        ("validation", "", "check_val_every_n_epoch"),
        ("checkpoint", "", "every_n_train_steps"),
        ("data", "", "num_workers"),
        ("logger", "CSVLogger", "log_every_n_steps"),
        ("callback", "EMA", "remove it from callbacks"),
        ("callback", "TQDMProgressBar", "refresh_rate"),
        ("callback", "Net", "The hooks of Net"),
        ("start_up", "worker start", "persistent_workers"),
        ("start_up", "compilation", "TORCHINDUCTOR_CACHE_DIR"),
        ("profiler", "", "every_n_epochs"),
    ],
)
def test_a_tenth_of_the_run_gets_a_finding_with_its_setting(plain, kind, name, setting):
    assert not outside(with_budget(plain, ("train", "", 90.1), (kind, name, 9.9)))
    (finding,) = outside(with_budget(plain, ("train", "", 89), (kind, name, 11)))
    assert setting in finding.message
    assert "11.0 s, 11% of the run" in finding.message
    assert finding.cost_ms == pytest.approx(11)


@pytest.mark.parametrize(
    ("kind", "name", "setting"),
    [
        ("validation", "", "eval_steps"),
        ("checkpoint", "", "save_steps"),
        ("data", "", "dataloader_num_workers"),
        ("logger", "WandbCallback", "logging_steps"),
        ("callback", "ProgressCallback", "disable_tqdm"),
        ("start_up", "worker start", "dataloader_persistent_workers"),
    ],
)
def test_hugging_faces_trainer_is_told_its_own_settings(plain, kind, name, setting):
    profile = replace(plain, run=replace(plain.run, framework="huggingface"))
    (finding,) = outside(with_budget(profile, ("train", "", 80), (kind, name, 20)))
    assert setting in finding.message


def test_a_short_runs_fixed_costs_get_no_finding(plain):
    assert not outside(with_budget(plain, ("train", "", 1), ("start_up", "setup", 3), ("profiler", "", 2)))


def test_slow_data_is_told_once(tmp_path):
    waiting = training_trace([{"a": (2, 4)}] * 3, data_wait=6).load(tmp_path)
    profile = with_budget(waiting, ("train", "", 50), ("data", "", 50))
    assert [finding.code for finding in profile.findings] == ["input-bound"]


def test_another_stage_is_named_and_gets_no_advice_for_training(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 10)
    trace.module("", 0, 8)
    trace.op("aten::mm", 1, 7)
    trace.describe(module_tree([]), stage="test")
    rows = [("train", "", 40), ("logger", "CSVLogger", 20), ("start_up", "worker start", 20)]
    text = summary(with_budget(trace.load(tmp_path), *rows, ("profiler", "", 20), stage="test"), 10)
    assert "test steps 40.0 s" in text
    assert "(test loop," in text
    assert text.count("outside-model") == 2  # a single pass cannot avoid starting its workers
    for word in ("train", "backward", "optimizer", "every_n", "persistent_workers"):
        assert word not in text


def test_a_validation_window_inside_fit_shows_the_fits_budget(plain):
    profile = with_budget(plain, ("train", "", 50), ("validation", "", 50), stage="validate")
    assert "training steps 50.0 s (50%), validation 50.0 s" in summary(profile, 10)
    assert not outside(profile)


def test_a_long_prefix_is_shown_once(tmp_path):
    model = {f"{PREFIX}layers.{n}.{name}": (1, 2) for n in (0, 1) for name in ("q_proj", "mlp.up")}
    text = summary(training_trace([model | {"head": (1, 1)}]).load(tmp_path), 10)
    assert text.count(PREFIX) == 1
    assert {"*layers.N.q_proj", "*layers.N.mlp.up", "head"} <= set(text.split())


def test_recompute_has_a_column_when_there_is_any(plain, tmp_path):
    trace = TraceBuilder()
    trace.step(0, 20)
    trace.module("block", 0, 2)
    trace.op("aten::mm", 0, 2, sequence=1)
    trace.node("MmBackward0", 5, 15, 1)
    trace.module("block", 6, 9)
    trace.describe(module_tree(["block"]))
    lines = {line.split()[0]: line.split() for line in summary(trace.load(tmp_path), 10).split("\n") if line}
    assert lines["module"][3:7] == ["forward", "backward", "recompute", "self"]
    assert lines["block"][3:7] == ["2.000", "7.000", "3.000", "12.000"]
    assert lines["total"][1:4] == ["2.000", "7.000", "3.000"]
    assert "recompute" not in summary(plain, 10)


@pytest.mark.parametrize("length", [1, 20, 150])
def test_a_crowded_summary_fits_one_screen_and_still_adds_up(tmp_path, length):
    model = {f"{letter * length}.{letter}": (1, 2) for letter in "abcdefghijklmnop"}
    profile = training_trace([model], communication=9, cold=True, eager=True).load(tmp_path)
    long = [letter * length for letter in "UVWXYZ"]
    profile = replace(
        with_budget(profile, ("train", "", 9), *(("callback", name, 5) for name in long)),
        modules=tuple(replace(row, type="T" * length, fused_ms=0.5) for row in profile.modules),
        ranges=tuple(RangeRow(name=name, module="", calls=1, cpu_ms=1, cuda_ms=1) for name in long),
        callbacks=tuple(CallbackRow(kind="callback", name=n, calls=1, cpu_ms=5, cuda_ms=0) for n in long),
        findings=tuple(Finding(code="host-sync", cost_ms=5, message=f"{n} {'word ' * 40}") for n in long),
    )
    text = summary(profile, 10)
    assert len(text.splitlines()) <= SCREEN_LINES
    assert max(map(len, text.splitlines())) <= 100
    budget, table = text.split("\n\n")[:2]
    assert len(budget.splitlines()) <= 3
    cells = [line.split() for line in table.splitlines()[1:] if "%" in line]
    *shares, total = (float(cell[:-1]) for line in cells for cell in line if cell.endswith("%"))
    assert sum(shares) == pytest.approx(total, abs=0.5)
    assert "more findings" in text
    assert "* host-sync" in text


@pytest.mark.parametrize(("queued_ms", "is_told"), [(3, False), (4, True), (100, True)])
def test_waits_for_a_core_are_remarked_on(queued_ms, is_told):
    profile = made([BASE] * 3, "cpu", loads=[load_of(queued_ms=queued_ms)] * 3)
    told = [line for line in summary(profile, 10).splitlines() if "busy" in line]
    assert told == ["The machine was busy, so these times are too long."] * is_told
