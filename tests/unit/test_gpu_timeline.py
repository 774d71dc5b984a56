"""Steps on the GPU's timeline and lost records, on traces with explicit times."""

import pytest
from builder import TraceBuilder, module_tree
from msgspec.structs import replace

from lt_modprof import load
from lt_modprof.analysis.intervals import length_within
from lt_modprof.cli import main
from lt_modprof.profiles.schema import Clock
from lt_modprof.reporters.metrics import metrics
from lt_modprof.reporters.text import summary
from lt_modprof.trace import metadata, names


def as_ours(trace, folder, lag_ms=0.0, ends_at=None, weights=None):
    """With `ends_at`, it closes with a wait for the GPU at that time, as a whole recording does."""
    if ends_at is not None:
        trace.event("cuda_runtime", "cudaDeviceSynchronize", ends_at, ends_at + 1, correlation=10**6)
    trace.describe(module_tree(["a", "b"]), weights, torch_version="2.14", gpu_in_use=True)
    trace.header[metadata.KEY]["gpu_lag_ms"] = lag_ms
    return trace.load(folder)


def found(profile, code):
    return [finding for finding in profile.findings if finding.code == code]


def test_loading_overlaps_the_kernels_of_the_step_before(tmp_path):
    trace = TraceBuilder()
    trace.event("kernel", "earlier", 10, 47, thread=7, pid=0, correlation=-1)
    for start in (0, 84, 168):
        trace.step(start, start + 84)
        trace.range(names.FETCH_RANGE, start, start + 80)
        trace.op("aten::mm", start + 80, start + 82, kernel=(start + 81, start + 131))
    totals = as_ours(trace, tmp_path, lag_ms=47, ends_at=253).totals
    assert (totals.wall_ms, totals.cuda_ms, totals.no_launch_cuda_ms) == (84, 50, 0)
    assert (totals.gpu_idle.total_ms, totals.gpu_idle.data_ms) == (34, 33)


@pytest.mark.parametrize("lag_error", [0, 0.5])
def test_each_step_lasts_as_long_as_its_own_kernels(tmp_path, lag_error):
    trace = TraceBuilder()
    for start, kernel in ((0, (100, 600)), (3, (600, 700)), (6, (700, 1000))):
        trace.step(start, start + 2)
        trace.op("aten::mm", start, start + 1, kernel=kernel)
    profile = as_ours(trace, tmp_path, lag_ms=100 + lag_error, ends_at=1000)
    assert [row.wall_ms for row in profile.step_rows] == [500, 100, 300]
    assert (profile.totals.gpu_idle.total_ms, profile.findings) == (0, ())


def test_a_kernel_whose_launch_went_unrecorded_is_still_reported(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 30)
    trace.op("aten::mm", 0, 1, kernel=(1, 11))
    trace.event("kernel", "cooperative", 11, 21, thread=7, pid=0, correlation=500)
    (finding,) = found(as_ours(trace, tmp_path, ends_at=31), "incomplete-trace")
    assert finding.message.startswith("10 ms of GPU work")
    assert "synchronize" not in finding.message


def steps_of_two_kernels(lost=(), records_until=99, optimizer=(), call="cudaLaunchKernel"):
    """In step n, module `a` has two kernels of n + 1 ms each. `lost` steps lack the second."""
    trace = TraceBuilder()
    for step, start in enumerate((0, 20, 40)):
        trace.step(start, start + 20)
        trace.module("a", start, start + 10)
        for second, at in enumerate((start, start + 5)):
            trace.op("aten::mm", at, at + 1)
            if at < records_until:
                kernel = None if second and step in lost else (at + 1, at + 2 + step)
                trace.launch(at, at + 0.5, kernel, call=call if second and step else "cudaLaunchKernel")
        if step in optimizer:
            trace.range(names.OPTIMIZER_RANGE, start + 10, start + 11)
    return trace


@pytest.mark.parametrize(
    ("damage", "ends_at", "by_step"),
    [
        ({}, 61, (2, 4, 6)),
        ({"lost": [0]}, 61, (4, 6)),
        ({"lost": [2]}, 61, (2, 4)),
        ({"records_until": 22}, None, (2,)),
        ({"records_until": 42}, None, (2, 4)),
        ({"lost": [0, 1], "call": "cudaMemcpyAsync"}, 61, (6,)),
        ({"lost": [1], "call": "cudaMemcpyAsync"}, 61, (2, 6)),
    ],
)
def test_steps_that_lost_too_much_are_left_out(tmp_path, damage, ends_at, by_step):
    profile = as_ours(steps_of_two_kernels(**damage), tmp_path, ends_at=ends_at)
    assert profile.modules[-1].forward_by_step_ms == by_step
    assert metrics(profile, ["a"])["modprof/cuda_ms/a"] == pytest.approx(sum(by_step) / len(by_step))
    assert [row.wall_ms for row in profile.step_rows] == [20] * len(by_step)
    assert (
        main(["report", str(tmp_path / "built.json"), "--format", "tensorboard", "-o", str(tmp_path / "tb")])
        == 0
    )
    assert load(tmp_path / "tb") == profile
    assert len(found(profile, "incomplete-trace")) == ("left out" in summary(profile, 5)) == bool(damage)


def test_an_empty_copy_is_no_loss(tmp_path):
    profile = as_ours(steps_of_two_kernels(lost=[1, 2], call="cudaMemcpyAsync"), tmp_path, ends_at=61)
    assert (profile.steps, found(profile, "incomplete-trace")) == (3, [])
    assert (profile.modules[-1].forward_by_step_ms, profile.totals.estimated_cuda_ms) == ((2, 2, 3), 0)


def test_a_full_buffer_is_noticed_in_other_tools_traces(tmp_path):
    profile = steps_of_two_kernels(records_until=22).load(tmp_path)
    assert (profile.steps, profile.totals.cuda_ms, len(found(profile, "incomplete-trace"))) == (1, 2, 1)


def test_the_optimizers_step_keeps_its_share_under_accumulation(tmp_path):
    trace = steps_of_two_kernels(lost=[0], optimizer=[2])
    profile = as_ours(trace, tmp_path, ends_at=61, weights=[3 / 8, 3 / 8, 1 / 4])
    assert [row.weight for row in profile.step_rows] == [3 / 4, 1 / 4]


@pytest.mark.parametrize("damage", [{"lost": [0, 1, 2]}, {"lost": [2], "optimizer": [2]}])
def test_without_whole_steps_the_times_that_were_touched_are_not_logged(tmp_path, damage):
    profile = as_ours(steps_of_two_kernels(**damage), tmp_path, ends_at=61)
    assert profile.lacks_kernels
    assert [finding.code for finding in profile.findings] == ["incomplete-trace"]
    assert "over 2% off: the total, a." in " ".join(summary(profile, 5).split())
    assert not any(metrics(profile, ["a"], watch=["a"]).values())
    assert {"modprof/cuda_ms/a", "modprof/step/cuda_ms"}.isdisjoint(metrics(profile, ["a"]))


def test_where_the_records_stop_in_the_first_step_no_gpu_time_is_logged(tmp_path):
    profile = as_ours(steps_of_two_kernels(records_until=2), tmp_path)
    assert [finding.code for finding in profile.findings] == ["incomplete-trace"]
    assert "these times are too low" in summary(profile, 5)
    assert metrics(profile, ["a"], watch=["a"]) == {}
    assert metrics(replace(profile, clock=Clock(steps=5, wall_ms=19)), ["a"]) == {"modprof/step/wall_ms": 19}


def test_the_length_of_a_union_within_any_bounds():
    intervals = [(1, 4), (5, 5), (6, 7), (9, 12)]
    busy = {1, 2, 3, 6, 9, 10, 11}
    for start in range(14):
        for end in range(start, 14):
            assert length_within(intervals, (start, end)) == len(busy & set(range(start, end)))
