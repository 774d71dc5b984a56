"""Traces that other tools wrote, built from explicit times."""

import gzip
import json
import os
import re
from collections import Counter

import pytest
from builder import TraceBuilder, training_trace
from recorded import recorded_profile
from simulated import simulated_path

from lt_modprof import diff, load
from lt_modprof.analysis.profile_reader import load_path
from lt_modprof.cli import main
from lt_modprof.profiles.labels import figure
from lt_modprof.reporters.html import report_html
from lt_modprof.reporters.text import operator_report
from lt_modprof.trace.names import is_collective_kernel

FETCH = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def unmarked(steps, loaders=0, optimizers=0, backward=True, ms=6):
    """Equal steps of 10 ms, with no ProfilerStep."""
    trace = TraceBuilder()
    for start in range(0, 10 * steps + 1, 10):
        for index in range(loaders):  # the last call only finds that the data has ended
            trace.range(FETCH, start + index / 4, start + index / 4 + 0.2)
            trace.op("aten::stack", start + index / 4 + 0.05, start + index / 4 + 0.1)
        if start < 10 * steps:
            trace.op("aten::mm", start + 1, start + 1 + ms, sequence=start)
            if backward:
                trace.node("MmBackward0", start + 8, start + 9, sequence=start)
            for index in range(optimizers):
                trace.range("Optimizer.step#Adam.step", start + 9 + index / 2, start + 9.4 + index / 2)
    return trace


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ({"optimizers": 1}, "optimizer"),
        ({"optimizers": 2}, "optimizer"),
        ({"loaders": 1, "optimizers": 1}, "loader"),
        ({"loaders": 2}, "loader"),
        ({"loaders": 2, "backward": False}, "loader"),
    ],
)
def test_steps_are_inferred_and_said_to_be(tmp_path, options, source):
    few, many = (unmarked(steps, **options).load(tmp_path) for steps in (5, 40))
    assert (few.steps, many.steps, few.run.steps_from) == (5, 40, source)
    assert few.phases.forward_ms == many.phases.forward_ms == pytest.approx(6)
    assert "They are inferred from" in str(few) and "inferred" in str(diff(few, many))
    assert not diff(few, many).regressions and few.wall_ms == pytest.approx(many.wall_ms, rel=0.03)
    assert diff(unmarked(5, ms=3, **options).load(tmp_path), many).verdict == "slower"


@pytest.mark.parametrize(("has_loader", "second"), [(False, "SGD"), (True, "SGD"), (True, "Adam")])
def test_optimizers_that_take_turns_make_one_step(tmp_path, has_loader, second):
    trace = TraceBuilder()
    for start in range(0, 50, 10):
        if has_loader:
            trace.range(FETCH, start, start + 1)
        for at, name in ((start + 1, "Adam"), (start + 5, second)):
            trace.op("aten::mm", at, at + 2, sequence=at)
            trace.node("MmBackward0", at + 2, at + 3, sequence=at)
            trace.range(f"Optimizer.step#{name}.step", at + 3, at + 4)
    result = trace.load(tmp_path)
    assert (result.steps, result.phases.forward_ms) == (5, pytest.approx(4))


@pytest.mark.parametrize(("gpu_ms", "wall_ms"), [(2, 10), (30, 30)])  # the second with the host far ahead
@pytest.mark.parametrize("place", [0, 2, 5])
def test_a_validation_loop_is_no_part_of_an_inferred_step(tmp_path, place, gpu_ms, wall_ms):
    trace = TraceBuilder()
    for index, trains in enumerate([True] * place + [False] * 9 + [True] * (5 - place)):
        trace.range(FETCH, start := 10 * index, start + 1)
        trace.op("aten::mm", start + 1, start + 7, sequence=index)
        trace.launch(start + 2, start + 3, (wall_ms * index + 3, wall_ms * index + 3 + gpu_ms))
        if trains:
            trace.node("MmBackward0", start + 7, start + 10, sequence=index)
    result = trace.load(tmp_path)
    assert (result.steps, result.phases.forward_ms) == pytest.approx((5, gpu_ms))
    assert result.wall_ms == pytest.approx(wall_ms, abs=0.7)  # the first kernel begins 3 ms late
    assert "those with no backward" in " ".join(str(result).split())


def test_one_batch_used_again_and_again_is_of_unknown_length(tmp_path):
    few, many = (unmarked(steps) for steps in (5, 40))
    for trace in (few, many):
        trace.range(FETCH, 0, 0.5)
    assert diff(few.load(tmp_path), many.load(tmp_path)).verdict == "inconclusive"


def test_there_is_no_verdict_on_unknown_lengths(tmp_path):
    few, many = (unmarked(steps).load(tmp_path) for steps in (5, 40))
    assert "times are for all of it" in str(few)
    for result in (diff(few, many), diff(many, few)):
        assert (result.verdict, result.regressions, result.improvements) == ("inconclusive", (), ())
        assert "different amounts of work" in " ".join(str(result).split())


def with_stack(blocks, shapes=None):
    """`blocks` holds each one's number of Linears. Two more Linears follow them."""
    trace, now, counts = TraceBuilder(), 0, Counter()

    def call(kind, start, end):
        trace.event("python_function", f"nn.Module: {kind}_{counts[kind]}", start, end)
        counts[kind] += 1

    def linear(start, width):
        call("Linear", start, start + 1)
        trace.op("aten::linear", start + 0.1, start + 0.9, **{"Input Dims": [[width, 8]]} if shapes else {})

    call("Net", 0, 1000)
    for index, linears in enumerate(blocks):
        call("Block", now := now + 10, now + 9)
        for place in range(linears):
            linear(now + 1 + 2 * place, shapes[index] + place if shapes else 0)
    linear(900, 1)
    linear(910, 1)
    return trace


def test_equal_modules_are_folded(tmp_path):
    result = with_stack([2] * 24).load(tmp_path)
    folded = {row.name: row.instances for row in result.top(99)}
    inside = {"Block_N": 24, "Block_N.Linear_0": 24, "Block_N.Linear_1": 24}
    assert folded == {"Net_0": 1, **inside, "Linear_48": 1, "Linear_49": 1}
    assert "more)" not in str(result)


def test_modules_that_differ_are_not_folded_together(tmp_path):
    def blocks(trace):
        return {row.name: row.instances for row in trace.load(tmp_path).top(99) if row.type == "Block"}

    assert blocks(with_stack([2, 2, 3, 2])) == {"Block_N": 3, "Block_2": 1}
    assert blocks(with_stack([2] * 4, shapes=[8, 8, 16, 16])) == {"Block_N-0": 2, "Block_N-2": 2}
    assert "Linear_N" in {row.name for row in with_stack([1], shapes=[4]).load(tmp_path).top()}


def test_each_kernel_has_its_own_time(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 30)
    trace.op("aten::mm", 3, 4)
    for start, name, kernel in [
        (1, "quick", (2, 3)),
        (2, "slow", (3, 10)),
        (3.1, "gemm", (10, 12)),
        (3.6, "splitk", (12, 17)),
    ]:
        trace.launch(start, start + 0.2, kernel, name=name)
    result = trace.load(tmp_path)
    assert {row.name: row.cuda_ms for row in result.operators if row.cuda_ms} == {
        "quick": 1,
        "slow": 7,
        "aten::mm": 7,
    }
    assert re.search(r"\ngemm .* aten::mm +1 +2\.000 +7\.000", operator_report(result, "gemm", 10))
    assert re.search(r"\nquick .* 1 +1\.000\n", operator_report(result, "quick", 10))


@pytest.mark.parametrize(
    ("kernel", "is_communication"),
    [
        ("void deep_ep::internode::combine<false, 8>(int4*)", True),
        ("void vllm::cross_device_reduce_1stage<half, 2>(RankData*)", True),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<float, 16>(float*)", True),
        ("nvshmemi_transfer_kernel", True),
        ("void dpsk::ep::internode::notify_dispatch<false, 4>(int const*)", True),
        ("dpsk::ep::internode::cached_notify(int, int)", True),
        ("void userbuffers_fp16_sum_inplace_gpu_rw_ag<8>(int, int)", True),
        ("kuserbuffers_pushsend(int*, int*, int4*)", True),
        ("void (anonymous namespace)::multimem_one_shot_reduce_kernel<float, 16>(float*)", True),
        ("c10d::symmetric_memory::barrier_kernel(unsigned int**, int)", True),
        ("c10d::nvshmem_extension::exchangeSplitAndOffset(long*, long*, int)", True),
        ("void vllm::mnnvl_lamport_kernel<half>(half*)", True),
        ("void cdpsk::ep::CUB_200400::DeviceScanKernel<int>(int*)", False),
        ("void dpsk::gemm::fp8_gemm_kernel<4096u, 7168u>(__nv_bfloat16*)", False),
        ("void at::native::fill<c10d::symmetric_memory::Pad>(int*)", False),
        ("ncclDevKernel_AllGather_RING_LL", True),
        ("void softmax<WarpAllReduce<float>>(float*)", False),
        ("triton_poi_fused_all_reduce_div_0", False),
        ("all_gather_gemm_kernel", False),
        ("void small_reduce_kernel<float>(float*)", False),
        ("void SmallGatherKernel(float*)", False),
        ("void trt::oneShotAllReduceKernel<half>(Params)", True),
        ("void at::native::reduce_kernel<512, 1>(ReduceOp)", False),
    ],
)
def test_communication_that_is_not_nccl(tmp_path, kernel, is_communication):
    trace = TraceBuilder()
    trace.op("mine", 0, 1)
    trace.launch(0.1, 0.2, (1, 4), name=kernel)
    assert is_collective_kernel(kernel) == is_communication
    assert trace.load(tmp_path).phases.communication_ms == 3 * is_communication


def on_device(runtime):
    trace = TraceBuilder()
    trace.step(0, 10)
    trace.op("aten::mm", 0, 1)
    trace.event(runtime, "urEnqueueKernelLaunch", 0.1, 0.2, correlation=9)
    trace.event("kernel", "gemm_kernel", 1, 6, thread=7, pid=0, correlation=9)
    return trace


def test_xpu_is_read_and_an_unknown_device_is_named(tmp_path):
    xpu = on_device("xpu_runtime").load(tmp_path)
    assert (xpu.phases.forward_ms, xpu.run.unread_categories) == (5, ())
    unknown = str(on_device("mtia_runtime").load(tmp_path))
    assert "unknown device or tool are left out: mtia_runtime" in unknown and "CUPTI" not in unknown


@pytest.mark.parametrize(
    "trace", ["a100_ddp", "cuda_resnet50_legacy", "mi300_resnet_ckpt", "rocm_vllm", "a100_event"]
)
def test_real_traces_have_nothing_unknown(trace):
    assert recorded_profile(trace).run.unread_categories == ()


def test_an_operator_on_a_second_thread_is_shown_beside_the_step(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 20)
    trace.op("aten::mm", 0, 2)
    trace.op("aten::sort", 5, 14, thread=3)
    trace.op("aten::copy_", 6, 7, thread=3)
    result = trace.load(tmp_path)
    assert (result.phases.forward_ms, result.phases.total_ms) == (2, 20)
    assert re.search(r"aten::sort \(other thread\) .* 9\.000", str(result))
    assert "Other threads run operators for 9 ms" in str(result)


@pytest.mark.parametrize(
    "names", [("rank0_trace.json", "rank1_trace.json"), ("rank_0/t.pt.trace.json", "rank_1/t.pt.trace.json")]
)
def test_ranks_that_only_their_names_tell_are_merged(tmp_path, names):
    for name, ms in zip(names, (2, 6), strict=True):
        unmarked(3, optimizers=1, ms=ms).save(tmp_path / name)
    result = load(tmp_path)
    assert [(row.rank, row.totals.cpu.forward_ms) for row in result.ranks] == [(0, 2), (1, 6)]


@pytest.mark.parametrize("names", [("a.json", "b.json"), ("lora_rank8.json", "lora_rank16.json")])
def test_files_that_were_not_read_are_named(tmp_path, names):
    for name in names:
        unmarked(3, optimizers=1).save(tmp_path / name)
    result = load(tmp_path)
    assert not result.ranks and len(result.run.unread_files) == 1
    assert result.run.unread_files[0] in str(result)


def page_of(folder):
    profile, choice = load_path(str(folder))
    html = report_html(profile, str(folder), window=choice.window)
    return json.loads(re.search(r'id="view"[^>]*>(.*?)</script>', html, re.DOTALL)[1])


@pytest.mark.parametrize("names", [("a.json", "data.json"), ("w.1.pt.trace.json", "w.2.pt.trace.json")])
def test_a_page_names_only_the_file_that_it_shows(tmp_path, names):
    for age, name in enumerate(names):
        os.utime(unmarked(3, optimizers=1).save(tmp_path / name), (age, age))
    assert page_of(tmp_path)["sources"][0]["files"] == [f"{tmp_path.name}/{names[1]}"]


def test_a_ranks_view_is_its_own_whatever_else_the_folder_holds(tmp_path):
    for rank in range(2):
        built = training_trace([{"fc": (1 + 4 * rank, 1)}] * 2, rank=rank, world_size=2)
        built.save(tmp_path / f"rank{rank}.json")
    alone = {rank: view["folded"] for rank, view in page_of(tmp_path)["by_rank"].items()}
    load(tmp_path).save(tmp_path / "merged.json")
    (tmp_path / "config.json").write_text("{}")
    assert {rank: view["folded"] for rank, view in page_of(tmp_path)["by_rank"].items()} == alone
    assert alone["0"] != alone["1"]


def test_a_cpp_functions_node_comes_from_that_function():
    nodes = [row for row in recorded_profile("v100_dlrm_rank0").operators if "CppNode" in row.name]
    assert {row.forward_op for row in nodes} == {
        "SplitLookupFunction_adagrad_Op",
        "SplitLookupFunction_Dense_Op",
    }


def test_a_chrome_trace_of_something_else(tmp_path):
    trace = TraceBuilder()
    trace.event("devtools.timeline", "Layout", 0, 1)
    with pytest.raises(
        ValueError, match=r"not one of torch\.profiler's: its events are of devtools\.timeline"
    ):
        trace.load(tmp_path)
    trace.event("kernel", "gemm", 0, 1)
    with pytest.raises(ValueError, match=r"record with ProfilerActivity\.CPU"):
        trace.load(tmp_path)


def test_figures_have_no_exponent(tmp_path):
    assert [figure(each) for each in (16234.5, 999.6, 12.345, 0.00001234, 0, -2.5)] == [
        "16,234",
        "1,000",
        "12.3",
        "0.0000123",
        "0",
        "-2.5",
    ]
    slow = training_trace([{"fc": (2e4, 3e4)}] * 3, data_wait=16200, communication=9000).load(tmp_path)
    assert "16,200" in " ".join(each.message for each in slow.findings)
    assert not re.search(r"\de[+-]\d", str(slow))


def test_the_plain_export_has_one_launch_for_each_kernel(tmp_path):
    def launches(path):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        calls = [event for event in events if event.get("cat", "").lower().endswith(("runtime", "driver"))]
        return max(Counter(call["args"]["correlation"] for call in calls).values())

    assert main(["report", str(simulated_path("ddp")), "--format", "trace", "-o", str(tmp_path)]) == 0
    (plain,) = tmp_path.glob("*.gz")
    assert (launches(simulated_path("ddp")), launches(plain)) == (2, 1)
    assert load(plain) == load(simulated_path("ddp"))


def test_a_slow_start_without_a_schedule_gets_advice_that_fits(tmp_path):
    trace = unmarked(5, optimizers=1)
    trace.op("aten::uniform_", -500, -1)
    (cold,) = [each.message for each in trace.load(tmp_path).findings if each.code == "cold-step"]
    assert cold.endswith("Start the profiler after a few steps have run.")
