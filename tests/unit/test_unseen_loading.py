"""A loop whose loading no range marks: no figure says 0 for it, and the report says where the host was."""

import pytest
from builder import TraceBuilder, module_tree, training_trace
from device_model import record, step_ms
from msgspec.structs import replace

from lt_modprof import diff
from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.merging import merge
from lt_modprof.profiles.schema import BudgetRow, Clock, HostPause
from lt_modprof.reporters import text
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.metrics import metrics
from lt_modprof.reporters.tidy_tables import records
from lt_modprof.trace.metadata import ModuleInfo


def loop(before=(80, 80), between=0, modules=True, weights=None, **run):
    """Each step loads for `before` ms, and for `between` ms before it scales the loss. The rest takes 20."""
    trace, now = TraceBuilder(), 0
    for step, load in enumerate(before):
        start, number = now, 10 * step
        if load:
            trace.op("aten::stack", now, now + load / 2)
        now += load
        if modules:
            trace.module("", now, now + 5)
        trace.op("aten::mm", now, now + 5, sequence=number)
        now += 5 + between
        trace.op("aten::mul", now, now + 1, sequence=number + 1)
        trace.node("MulBackward0", now + 1, now + 2, number + 1)
        trace.node("MmBackward0", now + 2, now + 12, number)
        trace.range("Optimizer.step#SGD.step", now + 12, now + 15)
        now += 15
        trace.step(start, now)
    if modules:
        trace.describe(module_tree([]), weights, **run)
    return trace


def flowing(report):
    return " ".join(report.split())


def test_no_output_gives_0_for_data(tmp_path):
    profile = with_findings(replace(loop().load(tmp_path), clock=Clock(steps=20, wall_ms=99.0)))
    for report in (text.report(profile), text.summary(profile, 10), str(diff(*[loop().load(tmp_path)] * 2))):
        assert not [line for line in report.splitlines() if line.startswith("data")]
        assert "data wait" not in report
    keys = metrics(profile, [""])
    assert "modprof/account/compute_ms" in keys and not [key for key in keys if "data" in key]
    assert [(row["data_wait_ms"], row["cpu_data_ms"]) for row in records(profile, "steps")[1]] == [
        (None, None)
    ] * 2
    (measure,) = report_view(profile).measures
    assert [part.ms for part in measure.bar.segments if part.key == "data"] == [None]


def test_text_and_page_say_how_long_the_host_takes_before_forward(tmp_path):
    profile = loop().load(tmp_path)
    line = "Loading is not seen (p.batches(...) times any loader). The host takes 80 ms before forward."
    assert profile.to_dict()["totals"]["before_forward"] == {"ms": 80, "gpu_idle_ms": None}
    assert line in text.report(profile).splitlines() and line in text.summary(profile, 10).splitlines()
    assert line in report_view(profile).measures[0].remarks
    assert (profile.phases.forward_ms, profile.phases.other_ms) == (6, 80)


def test_a_seen_fetch_has_its_row_and_no_such_line(tmp_path):
    profile = training_trace([{"a": (2, 4)}] * 2, gpu=False, data_wait=6).load(tmp_path)
    assert profile.totals.before_forward is None and "not seen" not in str(profile)
    assert ["data", "6.000"] in [line.split()[:2] for line in str(profile).splitlines()]


def test_a_trainer_is_not_told_of_batches(tmp_path):
    profile = loop(framework="lightning").load(tmp_path)
    assert "Loading is not seen. The host takes 80 ms" in str(profile) and "p.batches" not in str(profile)


def test_the_time_is_weighted_and_merged_like_other_means(tmp_path):
    ranks = [
        loop((before, 40), weights=(0.75, 0.25), rank=rank, world_size=2).load(tmp_path)
        for rank, before in enumerate((80, 120))
    ]
    assert [each.totals.before_forward.ms for each in ranks] == [70, 100]
    assert merge(ranks).totals.before_forward == HostPause(ms=85)
    assert "data wait" not in text.report(merge(ranks))


def test_a_trace_without_modules_finds_forward_by_its_operators(tmp_path):
    assert loop(modules=False).load(tmp_path).totals.before_forward.ms == 80


def test_a_transform_outside_the_model_does_not_begin_forward(tmp_path):
    trace = loop()
    for start in (0, 100):
        trace.module("Resize", start + 50, start + 60)
    trace.describe([*module_tree([]), ModuleInfo("Resize", "Resize", None, in_model=False)])
    assert trace.load(tmp_path).totals.before_forward.ms == 70  # the transform has its own row


@pytest.mark.parametrize(
    ("trace", "place"), [(loop(), "before forward"), (loop((0, 0), between=80), "before backward")]
)
def test_on_a_cpu_a_long_pause_is_likely_loading(tmp_path, trace, place):
    profile = trace.load(tmp_path)
    (finding,) = profile.findings
    assert (finding.code, finding.cost_ms, finding.up_to) == ("input-bound", 80, True)
    assert f"{place}. That is likely loading" in finding.message
    assert f"80 ms {place}." in flowing(str(profile))


def test_a_short_pause_gets_no_finding(tmp_path):
    assert loop((3, 3)).load(tmp_path).findings == ()


def on_gpu(before, between=0, reads_loss=False):
    def load(device, ms):
        for _ in range(4):
            device.work(ms / 8)
            with device.op("aten::stack"):
                device.work(ms / 8)

    def program(device):
        if reads_loss:
            device.item()
        load(device, before)
        with device.module("net"):
            device.kernel(10)
        load(device, between)
        with device.op("autograd::engine::evaluate_function: MmBackward0"):
            device.launch(20)

    return program


@pytest.mark.parametrize(
    ("before", "between", "place"), [(80, 0, "before forward"), (0, 80, "before backward")]
)
def test_on_a_gpu_the_idle_part_is_given_and_slow_host_points_to_loading(tmp_path, before, between, place):
    profile = record(on_gpu(before, between)).load(tmp_path)
    pause = profile.totals.before_forward if before else profile.totals.before_backward
    assert (pause.ms, pause.gpu_idle_ms) == pytest.approx((80, 50), abs=0.1)
    assert f"80 ms {place} (GPU idle 50)" in flowing(str(profile))
    (finding,) = profile.findings
    assert finding.code == "slow-host" and place in finding.message and "likely loading" in finding.message
    assert finding.cost_ms == pytest.approx(step_ms(on_gpu(before, between)) - step_ms(on_gpu(0)), abs=0.5)


def test_loading_that_the_gpu_hides_gets_no_finding(tmp_path):
    profile = record(on_gpu(0, between=8)).load(tmp_path)
    assert (profile.totals.before_backward.gpu_idle_ms, profile.findings) == (0, ())


def test_a_wait_for_the_gpu_is_not_the_hosts_time(tmp_path):
    totals = record(on_gpu(2, reads_loss=True)).load(tmp_path).totals
    assert totals.before_forward.ms == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [
        ("data", "", "in a DataLoader, raise num_workers"),
        ("validation", "", "model.eval()"),
        ("checkpoint", "", "torch.save"),
        ("start_up", "setup", "lt-modprof run"),
        ("profiler", "", "every_n_train_steps"),
    ],
)
def test_a_plain_loop_is_told_no_trainers_setting(tmp_path, kind, name, words):
    budget = (BudgetRow(kind="train", name="", seconds=80), BudgetRow(kind=kind, name=name, seconds=20))
    (finding,) = with_findings(replace(loop((0, 0)).load(tmp_path), budget=budget, budget_steps=10)).findings
    assert words in finding.message
    assert not any(word in finding.message for word in ("Trainer", "_val_", "Checkpoint"))
