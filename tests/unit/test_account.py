"""One account of the step: nothing is left over, and every report goes by it."""

import random
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
from builder import TraceBuilder, module_tree
from device_model import ADD, SIDE, Device, record, step_ms
from msgspec.structs import astuple, replace
from recorded import TRACES, recorded_profile, trace_path
from simulated import SIMULATED, simulated_profile

from lt_modprof import diff, load
from lt_modprof.analysis.findings import with_findings
from lt_modprof.analysis.step.account import step_account
from lt_modprof.profiles.schema import Clock
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.sections.verdict import bound_sentence
from lt_modprof.reporters.text import SCREEN_LINES, summary
from lt_modprof.trace import names

PREPARE = names.PREPARE_PREFIX + "on_after_batch_transfer"
KERNEL_FIXES = ("mixed-precision", "channels-last", "needless-copy", "double-precision", "attention-fallback")


def found(profile):
    return {finding.code: finding for finding in profile.findings}


def timed(profile, **clock):
    return with_findings(replace(profile, clock=Clock(steps=9, **clock)))


def table_of(profile):
    """The self time on each line of the step's table."""
    lines = str(profile).partition("ms per step")[2].splitlines()
    cells = (re.match(r"(\(.*?\)|\S+) .*? (-?\d[\d,]*\.\d{3})( +[\d.]+%| *$)", line) for line in lines)
    rows = [(each[1], float(each[2].replace(",", ""))) for each in cells if each]
    return dict(rows[: [name for name, _ in rows].index("total") + 1])


def check_identities(profile):
    totals, account, wall_ms = profile.totals, profile.account, profile.wall_ms
    close = partial(pytest.approx, rel=1e-4, abs=1e-4)
    for each in (account, totals.cpu_account, totals.cuda_account):
        assert each is None or min(astuple(each)) >= 0
    assert account.wall_ms == close(wall_ms)
    assert sum(account.main_parts.values()) == close(wall_ms)
    profiled = totals.cuda_account or totals.cpu_account
    assert profiled.wall_ms == close(totals.wall_ms)
    if profile.device == "cuda":
        busy_ms = profiled.compute_ms + profiled.copy_ms + profiled.communication_ms
        assert busy_ms + totals.gpu_idle.total_ms == close(totals.wall_ms)
        assert profiled.communication_ms == close(totals.exposed_communication_ms)
        assert account.compute_ms <= profiled.compute_ms + 1e-4

    measures = report_view(profile).measures
    for measure in measures:
        assert sum(part.ms or 0 for part in measure.bar.segments) == pytest.approx(measure.wall_ms, rel=1e-3)
    assert measures[0].wall_ms == pytest.approx(totals.wall_ms, rel=1e-3)

    headline = bound_sentence(profile)
    if share := re.search(r"computes for (\d+)% of (an un|a )profiled", headline):
        assert profile.bound == "gpu" and (share[2] == "an un") == bool(profile.clock)
        assert int(share[1]) == pytest.approx(100 * account.compute_ms / wall_ms, abs=0.51)
        assert account.compute_ms + account.unrecorded_ms >= wall_ms / 2 - 1e-4

    metrics = profile.metrics()
    if profile.clock:
        assert sum(ms for key, ms in metrics.items() if "/account/" in key) == close(wall_ms)
    assert metrics.get("modprof/step/data_wait_ms", 0) == close(account.data_wait_ms)
    assert metrics.get("modprof/step/preparation_ms", 0) == close(account.main_parts["preparation"])
    if profile.modules:
        *lines, total = table_of(profile).values()
        assert sum(lines) == pytest.approx(total, abs=0.001 * len(lines))

    if profile.bound == "input":
        assert {"input-bound", "batch-preparation"} & set(found(profile))
    if account.host_wait_ms >= 0.2 * wall_ms and profiled.host_wait_ms:
        assert any(finding.cost_ms for finding in profile.findings)
    for finding in profile.findings:
        causes = [each for each in profile.what_ifs or () if each.code == finding.code]
        assert 0 <= finding.cost_ms <= wall_ms + 1e-4
        if finding.code in KERNEL_FIXES:
            assert finding.cost_ms <= max(each.spent_ms for each in causes) + 1e-3
        elif causes and not any(each.kernel_ms for each in causes):
            assert finding.cost_ms <= account.spare_ms + 1e-4


def with_clocks(profile, draw):
    """As it is, and with unprofiled steps that are quicker, as quick, and slower."""
    yield profile
    for ratio in (0.3, 1.0, 3.0):
        wall_ms = profile.totals.wall_ms * ratio
        waits = {
            name: draw.choice([None, 0.0, draw.random() * wall_ms]) for name in ("data_wait", "preparation")
        }
        yield timed(profile, wall_ms=wall_ms, **{f"{name}_ms": ms for name, ms in waits.items()})


@pytest.mark.parametrize("name", TRACES + SIMULATED)
def test_identities_of_recorded_and_simulated_traces(name):
    profile = recorded_profile(name) if name in TRACES else simulated_profile(name)
    for each in with_clocks(profile, random.Random(name)):
        check_identities(each)


def random_program(draw, scale):
    kinds = [
        "fetch",
        "prepare",
        "teacher",
        "copy",
        "kernel",
        "kernel",
        "side",
        "host",
        "wire",
        "join",
        "item",
    ]
    parts = [(draw.choice(kinds), draw.uniform(0.1, 10) * scale) for _ in range(draw.randint(3, 12))]

    def program(device):
        size = draw.uniform(0.5, 1.5)  # of this step's batch
        for kind, ms in [*parts, ("kernel", scale)]:
            ms *= size
            if kind in ("prepare", "teacher"):
                with device.range(names.TRANSFER_RANGE), device.range(PREPARE):
                    device.work(ms)
                    with device.module(kind):
                        device.kernel(ms if kind == "teacher" else 0.001)
            elif kind == "copy":
                with device.range(names.TRANSFER_RANGE):
                    device.launch(ms, "Memcpy HtoD (Pinned -> Device)", call="cudaMemcpyAsync")
            elif kind in ("kernel", "side"):
                with device.module(kind), device.op("aten::mm"):
                    device.launch(ms, **({"stream": SIDE} if kind == "side" else {}))
            elif kind in ("join", "item"):
                getattr(device, kind)()
            else:
                {"fetch": device.fetch, "host": device.work, "wire": device.all_reduce}[kind](ms)

    return program


def foreign(program, steps=3, earlier_steps=2, sees_earlier_kernels=True):
    """Another tool's trace, which begins while the GPU may still be behind."""
    device = Device()
    for _ in range(earlier_steps):
        program(device)
    since = 1000 + device.now * 1000
    device.trace.events[:] = [
        event
        for event in device.trace.events
        if sees_earlier_kernels and event["cat"] == "kernel" and event["ts"] + event["dur"] > since
    ]
    for _ in range(steps):
        start = device.now
        program(device)
        device.work(0.001)
        device.trace.step(start, device.now)
    return device.trace


@pytest.mark.parametrize("seed", range(40))
def test_identities_of_generated_traces(tmp_path, seed):
    draw = random.Random(seed)
    program = random_program(draw, scale=draw.choice([0.02, 1, 30]))
    traces = [record(program), foreign(program), foreign(program, sees_earlier_kernels=False)]
    for trace in traces:
        for each in with_clocks(trace.load(tmp_path), draw):
            check_identities(each)
    for rank in range(2):
        record(random_program(draw, 1), rank=rank, world_size=2).save(tmp_path / "ranks" / f"rank{rank}.json")
    check_identities(load(tmp_path / "ranks"))


@pytest.mark.parametrize("name", ["profile-v1-cpu", "profile-v1-cuda-ranks", "profile-v1-0.2.0"])
def test_a_profile_that_was_saved_without_an_account_gets_one_from_its_sums(name):
    profile = load(Path(__file__).parents[1] / "formats" / f"{name}.json.gz")
    account = step_account(profile)
    assert min(astuple(account)) >= 0
    assert account.wall_ms == pytest.approx(profile.wall_ms, abs=1e-4)


@pytest.mark.parametrize("sees_earlier_kernels", [True, False])
def test_a_gpu_that_runs_behind_the_marks_is_timed_on_its_own_clock(tmp_path, sees_earlier_kernels):
    def program(device):
        device.kernel(12, host_ms=2)

    totals = foreign(program, sees_earlier_kernels=sees_earlier_kernels).load(tmp_path).totals
    assert (totals.wall_ms, totals.cuda_ms, totals.gpu_idle.total_ms) == pytest.approx((12, 12, 0), abs=0.01)


@pytest.mark.parametrize(("name", "computes"), [("a100_compile_graphs", 20), ("rocm_vllm", 51)])
def test_unrecorded_time_is_not_called_computing(name, computes):
    assert f"probably bound by the GPU, which computes for {computes}%" in str(recorded_profile(name))


def test_mixed_precision_names_all_the_work_that_its_gain_comes_from():
    finding = found(recorded_profile("h100_vgg13"))["mixed-precision"]
    assert "take 343 ms" in finding.message and "(154 ms)" in finding.message
    assert finding.cost_ms == pytest.approx(179.31, abs=0.01)


def test_a_rank_that_only_began_its_step_later_is_no_straggler(tmp_path):
    """Outside collectives, both ranks take 8.6 ms."""
    for rank in (0, 1):
        shutil.copy(trace_path(f"v100_dlrm_rank{rank}"), tmp_path)
    merged = load(tmp_path)
    assert "straggler" not in found(merged)
    assert not any(line.is_slow for line in report_view(merged).ranks)
    assert found(merged)["launch-bound"].message.endswith("(Measured on rank 0.)")


def preparing(host_ms, teacher_ms=0.0, around=PREPARE):
    def program(device, fixed=False):
        with device.range(around):
            if teacher_ms:
                with device.module("teacher"):
                    device.kernel(teacher_ms)
                device.sync()
            device.work(0 if fixed else host_ms)
        with device.module("net"):
            device.kernel(30)

    return program


@pytest.mark.parametrize("around", [PREPARE, names.TRANSFER_RANGE])
def test_slow_preparation_is_the_bound_and_the_finding(tmp_path, around):
    program = preparing(100, around=around)
    profile = record(program).load(tmp_path)
    for each in (profile, timed(profile, wall_ms=100, data_wait_ms=0)):
        assert (each.bound, list(found(each))) == ("input", ["batch-preparation"])
        assert each.findings[0].cost_ms == pytest.approx(100 - step_ms(partial(program, fixed=True)), abs=0.1)
        assert ("on_after_batch_transfer" in each.findings[0].message) == (around == PREPARE)
        assert "as the batch is prepared" in bound_sentence(each)


def test_preparation_that_the_gpus_work_hides_costs_nothing(tmp_path):
    profile = record(preparing(20)).load(tmp_path)
    assert (profile.bound, profile.findings) == ("gpu", ())
    assert profile.account.main_parts["preparation"] == pytest.approx(0, abs=0.01)


def test_modules_that_prepare_the_batch_are_shown_in_it(tmp_path):
    profile = record(preparing(121, teacher_ms=60)).load(tmp_path)
    account, metrics = profile.account, profile.metrics()
    assert (account.preparation_ms, account.preparation_wait_ms, account.forward_ms) == pytest.approx(
        (60, 121, 30), abs=0.1
    )
    assert {row.name: row.preparation_ms for row in profile.modules} == {"": None, "net": None, "teacher": 60}
    assert [metrics[f"modprof/step/{name}_ms"] for name in ("forward", "preparation")] == pytest.approx(
        [30, 181], abs=0.1
    )
    assert "most in teacher" in found(profile)["batch-preparation"].message
    assert "most in teacher" in " ".join(report_view(profile).measures[0].remarks)
    text = summary(profile, 10)
    assert re.search(r"teacher +Layer +1 +60.000 +0.000 ", text) and "preparation 181, compute 30" in text
    assert text.count("\n") < SCREEN_LINES


def test_a_gain_beyond_the_ranks_mean_wait_names_the_rank(tmp_path):
    def program(device, is_late):
        preparing(150 * is_late)(device)
        device.all_reduce(1 if is_late else 151)
        device.join()
        device.sync()

    for rank in range(2):
        record(partial(program, is_late=rank), rank=rank, world_size=2).save(tmp_path / f"rank{rank}.json")
    findings = found(load(tmp_path))
    assert findings["batch-preparation"].cost_ms == pytest.approx(150, abs=0.1)
    assert "waiting for 75 of" in findings["batch-preparation"].message
    assert "150 ms a profiled step on rank 1" in findings["batch-preparation"].message
    assert "150 ms longer to prepare its batches" in findings["straggler"].message


def test_sampling_once_in_each_cycle_is_no_cold_step(tmp_path):
    reward_ms = iter([0, 400, 0, 0, 0])
    profile = record(lambda device: preparing(next(reward_ms))(device), steps=4).load(tmp_path)
    assert "cold-step" in found(timed(profile, wall_ms=30, preparation_ms=0))
    assert list(found(timed(profile, wall_ms=122, preparation_ms=92))) == ["batch-preparation"]


def test_a_copy_that_no_compute_hides_is_input(tmp_path):
    def program(device):
        with device.range(PREPARE):
            device.launch(40, "Memcpy HtoD (Pinned -> Device)", call="cudaMemcpyAsync")
        device.kernel(30)

    profile = record(program).load(tmp_path)
    for each in (profile, timed(profile, wall_ms=70, preparation_ms=40)):
        (finding,) = each.findings
        assert (each.bound, finding.cost_ms) == ("input", pytest.approx(40, abs=0.1))
        assert finding.message.startswith("Copying the batch to the GPU takes 40 of")


def sampling_on_a_cpu(reward_ms):
    trace = TraceBuilder()
    for step in range(3):
        start = step * (reward_ms + 100)
        trace.step(start, start + reward_ms + 100)
        trace.range(names.FETCH_RANGE, start, start + 1)
        trace.range(names.TRANSFER_RANGE, start + 1, start + reward_ms + 42)
        trace.range(names.PREPARE_PREFIX + "_prepare_inputs", start + 2, start + reward_ms + 42)
        trace.module("net", start + 2, start + 32)
        trace.op("aten::multinomial", start + 32, start + 42)
        trace.module("net", start + reward_ms + 42, start + reward_ms + 92)
    trace.describe(module_tree(["net"]))
    return trace


def test_on_a_cpu_the_logged_phases_add_up_to_the_step(tmp_path):
    profile = sampling_on_a_cpu(300).load(tmp_path)
    logged = {key.split("/")[-1]: ms for key, ms in profile.metrics().items() if "/step/" in key and ms}
    assert logged == {
        "wall_ms": 400,
        "data_wait_ms": 1,
        "preparation_ms": 341,
        "forward_ms": 50,
        "other_ms": 8,
    }
    lines = {name: ms for name, ms in table_of(profile).items() if ms}
    assert lines == {"net": 80, "data": 1, "preparation": 311, "remainder": 8, "total": 400}
    assert [row.phase for row in profile.operators] == ["preparation"]
    assert (profile.bound, found(profile)["batch-preparation"].cost_ms) == ("input", 341)


def test_a_comparison_names_slower_preparation(tmp_path):
    changes = diff(sampling_on_a_cpu(100).load(tmp_path), sampling_on_a_cpu(300).load(tmp_path)).regressions
    assert {each.quantity: each.after_ms - each.before_ms for each in changes} == {
        "wall": 200,
        "preparation": 200,
    }


@pytest.mark.parametrize("unseen", [30, 70])
def test_time_that_the_window_never_saw_is_not_given_to_the_gpu(tmp_path, unseen):
    profile = timed(record(lambda device: device.kernel(100 - unseen)).load(tmp_path), wall_ms=100)
    assert (profile.bound, profile.account.unexplained_ms) == (None, pytest.approx(unseen, abs=0.1))
    assert f"the window did not see {unseen}% of an unprofiled step" in str(profile)


def test_advice_says_that_its_times_are_of_the_profiled_step(tmp_path):
    def program(device):
        with device.module("a"):
            for _ in range(100):
                device.kernel(0.01, host_ms=0.5)

    profile = record(program).load(tmp_path)
    assert "Measured" not in profile.findings[0].message
    assert timed(profile, wall_ms=30).findings[0].message.endswith("(Measured in a profiled step.)")


def many_launches(device, scale):
    with device.module("a"):
        for _ in range(16):
            device.kernel(0.026 * scale, ADD, "aten::add", host_ms=0.075 * scale - 0.006)


def slow_loading(device, scale):
    device.fetch(0.9 * scale)
    device.kernel(0.3 * scale)


def slow_code(device, scale):
    with device.module("a"):
        device.kernel(0.3 * scale, host_ms=0.9 * scale)


def slow_hook(device, scale):
    with device.range(PREPARE):
        device.work(0.9 * scale)
    device.kernel(0.3 * scale)


@pytest.mark.parametrize(
    ("program", "code", "share"),
    [
        (many_launches, "launch-bound", 0.65),
        (slow_loading, "input-bound", 0.67),
        (slow_code, "slow-host", 0.67),
        (slow_hook, "batch-preparation", 0.67),
    ],
)
@pytest.mark.parametrize("scale", [0.5, 1, 10])
def test_a_short_step_gets_the_finding_of_a_long_one(tmp_path, program, code, share, scale):
    profile = record(partial(program, scale=scale)).load(tmp_path)
    (finding,) = profile.findings
    assert (finding.code, finding.cost_ms / profile.wall_ms) == (code, pytest.approx(share, abs=0.03))


def without_optimizer_range(updates, marks_steps):
    """The update runs without grad, so its operators carry the number of the next step's first node."""
    trace = TraceBuilder()
    for step in range(3):
        at = step * 20
        if marks_steps:
            trace.step(at, at + 20)
        trace.op("aten::mm", at, at + 1, sequence=step, kernel=(at + 1, at + 4))
        trace.node("MmBackward0", at + 4, at + 5, step, kernel=(at + 5, at + 11))
        if updates:
            trace.op("aten::add_", at + 11, at + 12, sequence=step + 1, kernel=(at + 12, at + 17))
    return trace


@pytest.mark.parametrize("marks_steps", [True, False])
def test_work_after_backward_is_not_forward(tmp_path, marks_steps):
    profile = without_optimizer_range(True, marks_steps).load(tmp_path)
    times = [profile.phases.forward_ms, profile.phases.backward_ms, profile.phases.other_ms]
    assert [ms * profile.steps / 3 for ms in times] == pytest.approx([3, 6, 5])
    assert "no optimizer step" not in str(profile) and "No range marks the optimizer" in str(profile)
    assert "modprof/step/optimizer_ms" not in profile.metrics()


def test_with_nothing_after_backward_there_is_no_optimizer_step(tmp_path):
    assert "holds no optimizer step" in str(without_optimizer_range(False, True).load(tmp_path))
