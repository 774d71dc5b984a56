"""A finding names a cause, and promises a gain, only with evidence for it."""

import itertools
from functools import partial

import pytest
from builder import TraceBuilder, module_tree, training_trace
from device_model import ADD, record, step_ms
from msgspec.structs import replace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.schema import BudgetRow, Clock, Recompile, Recompiles
from lt_modprof.reporters.sections.step_remarks import clock_summary
from lt_modprof.trace import metadata, names

COPY = "void at::native::elementwise_kernel<128, 2, at::native::direct_copy_kernel_cuda>"


def found(profile, code):
    return [finding for finding in profile.findings if finding.code == code]


def experts(folder, sizes=None, gpu=True, **run):
    """The first takes 26 ms, and the others 2."""
    times = {f"experts.{index}.fc": (1, 1) if index else (13, 13) for index in range(4)}
    inputs = zip(times, sizes, strict=True) if sizes else ()
    return found(training_trace([times] * 3, gpu, inputs=inputs, **run).load(folder), "outlier-instance")


@pytest.mark.parametrize("gpu", [True, False])
@pytest.mark.parametrize(
    ("sizes", "gains"),
    [
        ((1300.0, 100.0, 100.0, 100.0), []),
        ((100.0, 100.0, 100.0, 100.0), [24]),
        ((200.0, 100.0, 100.0, 100.0), [18]),  # twice the input may take four times as long
        (None, [0]),
    ],
    ids=["more tokens", "equal", "too few more", "unknown"],
)
def test_a_block_is_blamed_only_for_what_its_inputs_do_not_explain(tmp_path, sizes, gains, gpu):
    assert [each.cost_ms for each in experts(tmp_path, sizes, gpu)] == pytest.approx(gains, abs=0.01)


@pytest.mark.parametrize(("launches", "is_bound"), [(2, False), (150, True)])
def test_a_gain_that_rests_on_the_hosts_unknown_speed_is_a_bound(tmp_path, launches, is_bound):
    """Recording slows the host, and while the slow block sets the pace the clock cannot tell by how much."""

    def program(device, slow_ms=80):
        for index in range(4):
            with device.module(f"blocks.{index}"):
                for _ in range(launches):
                    device.kernel(0.001, ADD, op="aten::add", host_ms=0.02)
                if index == 0:
                    device.kernel(slow_ms)

    clock = Clock(steps=9, wall_ms=step_ms(program))
    profile = with_findings(replace(record(program, event_cost=0.02).load(tmp_path), clock=clock))
    (finding,) = found(profile, "outlier-instance")
    true_ms = clock.wall_ms - step_ms(lambda device: program(device, slow_ms=0.001))
    assert finding.up_to == is_bound
    assert 0.97 * true_ms <= finding.cost_ms <= 80


def test_the_hosts_times_blame_no_block_for_a_gpus_work(tmp_path):
    assert experts(tmp_path, (100.0,) * 4, gpu=False, gpu_in_use=True) == []


def test_an_experts_own_python_code_may_grow_with_its_input_too(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 60)
    for index, ms in enumerate((12, 1, 1)):
        trace.module(f"experts.{index}", 20 * index, 20 * index + ms)
    inputs = {"experts.0": 1200.0, "experts.1": 100.0, "experts.2": 100.0}
    trace.describe(module_tree(inputs), inputs=inputs.items())
    assert found(trace.load(tmp_path), "outlier-instance") == []


def test_an_expert_that_picks_its_tokens_by_a_mask_gets_no_gain(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 60)
    for index, ms in enumerate((12, 1, 1)):
        trace.module(f"experts.{index}", 20 * index, 20 * index + 1 + ms)
        trace.op("aten::nonzero", 20 * index, 20 * index + 1)
        trace.op("aten::mm", 20 * index + 1, 20 * index + 1 + ms)
    paths = [f"experts.{index}" for index in range(3)]
    trace.describe(module_tree(paths), inputs=[(path, 100.0) for path in paths])
    assert [each.cost_ms for each in found(trace.load(tmp_path), "outlier-instance")] == [0]


def six_blocks(mistake, naming):
    def program(device, fixed):
        for index in range(6):
            with device.module(naming.format(index)):
                device.kernel(5)
                if not fixed:
                    mistake(device)
                device.kernel(0.01, host_ms=0.9)

    return program


@pytest.mark.parametrize("naming", ["blocks.{}", "block{}", "stage{}.block"])
@pytest.mark.parametrize(
    ("code", "mistake"),
    [
        ("host-sync", lambda device: device.item()),
        ("needless-copy", lambda device: device.kernel(2, COPY, "aten::contiguous")),
        ("slow-host", lambda device: device.work(12)),
    ],
)
def test_one_line_in_six_blocks_is_one_finding_with_the_gain_of_that_line(tmp_path, naming, code, mistake):
    planted, fixed = (partial(six_blocks(mistake, naming), fixed=fixed) for fixed in (False, True))
    (finding,) = found(record(planted).load(tmp_path), code)
    assert finding.cost_ms == pytest.approx(step_ms(planted) - step_ms(fixed), rel=0.05)
    assert ("5 more modules with the same code" in finding.message) == (naming != "blocks.{}")


def test_one_line_in_six_blocks_of_another_tools_trace(tmp_path):
    trace = record(partial(six_blocks(lambda device: device.item(), "{}"), fixed=False))
    del trace.header[metadata.KEY]
    for event in trace.events:
        if event["name"].startswith(names.MODULE_PREFIX):
            event.update(cat="python_function", name=f"nn.Module: Block_{event['name'][-1]}")
    (finding,) = found(trace.load(tmp_path), "host-sync")
    assert (finding.module, finding.count) == ("Block_0", 6)


def test_a_line_that_waits_again_in_recompute_is_one_finding(tmp_path):
    def program(device):
        with device.module("a"):
            device.kernel(5)
            device.item()
        with device.range(names.BACKWARD_RANGE), device.module("a"):
            device.kernel(5, host_ms=0.5)
            device.item()

    assert [each.count for each in found(record(program).load(tmp_path), "host-sync")] == [2]


def allocating(folder, mallocs, frees, around="aten::addmm"):
    """So many calls in each recorded step."""
    counts = itertools.chain([(0, 0)], zip(mallocs, frees, strict=True))

    def program(device):
        allocated, freed = next(counts)
        with device.module("a"):
            with device.op(around):
                for call in ["cudaFree"] * freed + ["cudaMalloc"] * allocated:
                    device.call(call, 0.5)
            device.kernel(5)
            device.sync("cudaDeviceSynchronize")

    return record(program, steps=len(mallocs)).load(folder)


@pytest.mark.parametrize(
    ("mallocs", "frees"),
    [((56,), (2,)), ((56, 0, 0), (2, 0, 0)), ((40, 14, 2), (2, 0, 0)), ((0, 56, 0), (0, 0, 0))],
)
def test_filling_the_allocators_cache_is_start_up(tmp_path, mallocs, frees):
    profile = allocating(tmp_path, mallocs, frees)
    assert not found(profile, "allocator") and "out of memory" not in str(profile)
    assert (
        f"filling the allocator's cache ({sum(mallocs + frees)} calls)"
        in found(profile, "cold-step")[0].message
    )


@pytest.mark.parametrize(
    ("mallocs", "frees", "words"),
    [
        ((9, 9, 9), (9, 9, 9), "out of memory"),
        ((0, 9, 0), (0, 9, 0), "out of memory"),
        ((9, 9, 9), (2, 0, 0), "grows"),
    ],
)
def test_allocations_that_come_back_are_advised_on(tmp_path, mallocs, frees, words):
    assert words in found(allocating(tmp_path, mallocs, frees), "allocator")[0].message


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return training_trace([{"a": (2, 4)}] * 3).load(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(
    ("kind", "name", "starts", "gain"),
    [
        ("start_up", "setup", None, 0),
        ("start_up", "first step", None, 0),
        ("other", "", None, 0),
        ("start_up", "worker start", 1, 0),
        ("start_up", "worker start", 4, 15),
    ],
)
def test_a_part_of_the_run_with_no_known_fix_is_only_stated(plain, kind, name, starts, gain):
    budget = (
        BudgetRow(kind="train", name="", seconds=80),
        BudgetRow(kind=kind, name=name, seconds=20, starts=starts),
    )
    (finding,) = found(with_findings(replace(plain, budget=budget, budget_steps=1000)), "outside-model")
    assert (finding.cost_ms, "persistent_workers" in finding.message) == (gain, gain > 0)
    assert "20.0 s, 20% of the run" in finding.message
    assert "prepare_data" not in finding.message and "benchmark" not in finding.message


def timed(folder, profiled, blocks, gpu=False):
    profile = training_trace([{"a": (ms / 2, ms / 2)} for ms in profiled], gpu).load(folder)
    clock = Clock(steps=30, wall_ms=sorted(blocks)[len(blocks) // 2], wall_by_block_ms=blocks)
    return with_findings(replace(profile, clock=clock))


@pytest.mark.parametrize(
    ("profiled", "blocks", "gpu", "ratio"),
    [
        ((36, 36, 36), (29, 30, 31), False, "1.20"),
        ((30, 30, 30), (30, 30, 30), True, "1.00"),
        ((36, 400, 36), (29, 30, 31), False, None),
        ((36, 36, 36), (55, 55, 55), False, None),
        ((36, 36, 36), (20, 35, 35), False, None),
        ((90, 90, 90), (30, 30, 30), True, None),
        ((400,), (29, 30, 31), False, None),
    ],
    ids=["alike", "hidden", "evaluation", "slowed later", "slowed a little", "more kernels", "one step"],
)
def test_the_profiler_is_blamed_only_if_the_steps_are_alike_otherwise(tmp_path, profiled, blocks, gpu, ratio):
    text = clock_summary(timed(tmp_path, profiled, blocks, gpu))
    assert "Median of 30 unprofiled" in text
    assert f"{ratio} times as long under the profiler" in text if ratio else "times as long" not in text


def test_an_evaluation_in_the_window_is_pointed_out(tmp_path):
    (finding,) = found(timed(tmp_path, (36, 400, 36), (30, 30, 30)), "untypical-window")
    assert "One of this window's steps took 400.0 ms, and the others 36.0 ms" in finding.message


def test_a_fused_optimizer_is_not_told_to_fuse(tmp_path):
    def program(device):
        with device.range(names.OPTIMIZER_RANGE):
            for _ in range(40):
                device.kernel(0.5, ADD, "aten::clamp_")
            device.kernel(0.5, ADD, "aten::_fused_adamw_")

    (finding,) = found(record(program).load(tmp_path), "optimizer-loop")
    assert "fused=True" not in finding.message and "clipping" in finding.message


@pytest.mark.parametrize(("gpu", "gain"), [("NVIDIA L4", 63), ("Tesla V100-PCIE-16GB", 32)])
def test_leaving_float64_saves_less_on_a_gpu_that_is_built_for_it(tmp_path, gpu, gain):
    profile = record(lambda device: device.kernel(64, "volta_dgemm_128x64_nn"), gpu=gpu).load(tmp_path)
    assert found(profile, "double-precision")[0].cost_ms == pytest.approx(gain, abs=0.05)


@pytest.mark.parametrize(
    ("guard", "pads"), [("tensor 'x' size mismatch at index 0", True), ("self.window_size == 3", False)]
)
def test_padding_is_advised_only_for_a_tensors_size(plain, guard, pads):
    recompiles = Recompiles(steps=10, causes=(Recompile(function="f", guard=guard, count=2, seconds=9),))
    (finding,) = found(with_findings(replace(plain, recompiles=recompiles)), "recompiles")
    assert ("Pad batches" in finding.message, finding.up_to) == (pads, True)
