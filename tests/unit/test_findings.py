"""Each rule fires where it should, and stays quiet where it should not."""

import pytest
from builder import TraceBuilder, module_tree, training_trace
from msgspec.structs import replace
from recorded import recorded_profile

from lt_modprof import load
from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.schema import Clock
from lt_modprof.reporters.text import summary
from lt_modprof.trace import names


def found(profile, code):
    return [finding for finding in profile.findings if finding.code == code]


def test_reading_a_cpu_tensor_is_no_sync():
    vgg = recorded_profile("h100_vgg13")
    assert sum(op.calls for op in vgg.operators if op.name == "aten::item") == 52
    assert (found(vgg, "host-sync"), vgg.totals.host_syncs) == ([], 0)


def test_host_sync():
    (finding,) = found(recorded_profile("h100_bert"), "host-sync")
    assert (finding.module, finding.op, finding.count) == ("BertModel_0", "aten::item", 1)
    assert 0 < finding.cost_ms < 0.1
    assert "modeling_attn_mask_utils.py(429)" in finding.message


def test_a_blocking_copy_counts_once_with_all_its_time():
    # Twelve copies in six steps, each a cudaMemcpyAsync and a cudaStreamSynchronize.
    (finding,) = found(recorded_profile("cuda_resnet50_legacy"), "host-sync")
    assert (finding.op, finding.count) == ("aten::to", 2)
    assert finding.cost_ms > 40.223 / 6  # the longest of them
    assert [sync.count for sync in recorded_profile("mi250_toy").syncs] == [2]  # hipMemcpyWithStream


def test_input_bound(tmp_path):
    step = [{"a": (10, 20)}] * 3
    (finding,) = found(training_trace(step, data_wait=15).load(tmp_path), "input-bound")
    assert finding.cost_ms == pytest.approx(15)
    assert "dataloader_workers=True" in finding.message
    assert not found(training_trace(step, data_wait=1).load(tmp_path), "input-bound")
    assert not found(recorded_profile("cuda_resnet50_legacy"), "input-bound")


def test_a_wait_for_data_is_free_while_the_gpu_is_busy(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 30)
    trace.op("aten::mm", 0, 1, kernel=(1, 30))
    trace.range(names.FETCH_RANGE, 1, 30)
    assert not found(trace.load(tmp_path), "input-bound")


def test_launch_bound():
    bert = recorded_profile("h100_bert")
    (finding,) = found(bert, "launch-bound")
    assert 3 < finding.cost_ms < bert.totals.wall_ms - bert.totals.cuda_ms
    assert finding.module == max(bert.modules, key=lambda row: row.gpu_idle_ms if row.kernels else 0).name
    assert not found(recorded_profile("mi300_norms"), "launch-bound")  # idle, but from start-up
    # If unprofiled steps are as short as the GPU's work, the idling was the profiler's doing.
    assert not found(with_findings(replace(bert, clock=Clock(steps=9, wall_ms=0.35))), "launch-bound")


def test_cold_step(tmp_path):
    (finding,) = found(recorded_profile("mi300_norms"), "cold-step")
    assert "331.6 ms for a kernel of 11 us" in finding.message
    assert not found(recorded_profile("a100_ddp"), "cold-step")
    slow_first = training_trace([{"a": (300, 10)}, {"a": (5, 5)}, {"a": (5, 5)}]).load(tmp_path)
    assert "took 310.0 ms, and the others 10.0 ms" in found(slow_first, "cold-step")[0].message
    assert "* cold-step: " in summary(slow_first, 10)  # it saves nothing, and is shown all the same


@pytest.mark.parametrize("queue_is_full", [False, True])
def test_a_slow_launch_is_start_up_only_if_the_gpu_is_idle(tmp_path, queue_is_full):
    trace = TraceBuilder()
    trace.op("aten::mm", 0, 1, kernel=(1, 2000 if queue_is_full else 2))
    trace.launch(2, 2002, (2002, 2002.025))
    assert bool(found(trace.load(tmp_path), "cold-step")) != queue_is_full


def test_exposed_communication():
    (finding,) = found(recorded_profile("v100_dlrm_rank1"), "exposed-communication")
    # Of 11.1 ms, the host sat out 7.6 in its syncs. During the rest it had work of its own.
    assert (finding.cost_ms, finding.up_to) == (pytest.approx(7.57, abs=0.2), True)
    assert not found(recorded_profile("a100_ddp"), "exposed-communication")


@pytest.mark.parametrize(("extra", "blamed"), [(0.5, []), (20, ["a"])])
def test_straggler_names_the_module(tmp_path, extra, blamed):
    for rank in range(3):
        late = extra * (rank == 2)
        trace = training_trace(
            [{"a": (10 + late, 10), "b": (5, 5)}] * 3, communication=1 + extra - late, rank=rank, world_size=3
        )
        trace.save(tmp_path / f"rank{rank}.json")
    assert [finding.module for finding in found(load(tmp_path), "straggler")] == blamed


@pytest.mark.parametrize(("slow_steps", "blamed"), [(3, ["l.2"]), (1, []), (0, [])])
def test_outlier_instance(tmp_path, slow_steps, blamed):
    steps = [
        {f"l.{i}.fc": (9 if i == 2 and step < slow_steps else 2, 2) for i in range(4)} for step in range(3)
    ]
    inputs = [(name, 64.0) for name in steps[0]]
    findings = found(training_trace(steps, inputs=inputs).load(tmp_path), "outlier-instance")
    assert [(finding.module, finding.cost_ms) for finding in findings] == [
        (name, pytest.approx(7, abs=0.01)) for name in blamed
    ]


@pytest.mark.parametrize(
    ("first_block", "sizes", "blamed"),
    [
        ([("aten::conv2d", 0, 6)], None, []),
        ([("aten::conv2d", 0, 6)], (28, 14, 14), []),
        ([("aten::conv2d", 0, 6)], (14, 14, 14), ["l.0"]),
        ([("aten::conv2d", 0, 2), ("aten::sort", 2, 6)], None, ["l.0"]),
        ([("aten::conv2d", start, start + 2) for start in (0, 2, 4)], (14, 14, 14), ["l.0"]),
        ([("aten::conv2d", start, start + 2) for start in (0, 2, 4)], None, []),  # it may work in tiles
    ],
)
def test_equal_convolutions_may_run_at_different_resolutions(tmp_path, first_block, sizes, blamed):
    trace = TraceBuilder()
    trace.step(0, 30)
    for index, operators in enumerate([first_block, [("aten::conv2d", 10, 12)], [("aten::conv2d", 20, 22)]]):
        trace.module(f"l.{index}.conv", operators[0][1], operators[-1][2])
        for operator in operators:
            trace.op(*operator, **{"Input Dims": [[8, 4, sizes[index], sizes[index]]]} if sizes else {})
    trace.describe(module_tree(f"l.{index}.conv" for index in range(3)))
    assert [finding.module for finding in found(trace.load(tmp_path), "outlier-instance")] == blamed


def test_incomplete_trace(tmp_path):
    (finding,) = found(recorded_profile("mi300_resnet_ckpt"), "incomplete-trace")
    assert (finding.cost_ms, finding.message[:7]) == (0, "10.6 ms")
    assert not found(recorded_profile("v100_dlrm_rank1"), "incomplete-trace")
    trace = TraceBuilder()
    for start in range(10):
        trace.launch(start, start + 0.5, (start, start + 1) if start < 6 else None)
    assert [finding.count for finding in found(trace.load(tmp_path), "incomplete-trace")] == [4]


def test_findings_are_sorted_and_the_summary_shows_three():
    profile = recorded_profile("v100_dlrm_rank0")
    costs = [finding.cost_ms for finding in profile.findings]
    assert len(costs) > 3
    assert costs == sorted(costs, reverse=True)
    assert summary(profile, 10).count("\n* ") == 3


def test_queued_work_that_does_not_start_means_something_is_unrecorded():
    assert [
        f
        for f in found(recorded_profile("a100_compile"), "incomplete-trace")
        if "work was queued and" in f.message
    ]
    assert not found(recorded_profile("v100_memory"), "incomplete-trace")


def test_graphs_whose_kernels_a_recorded_trace_lacks():
    profile = recorded_profile("a100_compile")
    assert profile.lacks_kernels
    assert profile.totals.doubt.total_ms == pytest.approx(58.6, abs=0.1)
    assert "modprof/step/cuda_ms" not in profile.metrics()


def test_a_compiled_model_is_not_told_to_compile():
    assert "Try torch.compile" not in found(recorded_profile("v100_memory"), "launch-bound")[0].message


def test_a_slow_launch_in_every_step_is_no_start_up(tmp_path):
    trace = TraceBuilder()
    for start in (0, 10, 20):
        trace.step(start, start + 10)
        trace.launch(start, start + 9, (start + 9, start + 10))
    assert not found(trace.load(tmp_path), "cold-step")
