"""A lost record costs only what it touches. Whole traces are damaged, and compared with what they were."""

import copy
import gzip
import json
import random

import pytest
from device_model import ADD, COMPUTE, record
from recorded import recorded_profile, trace_path

from lt_modprof import diff, load
from lt_modprof.profiles.merging import merge
from lt_modprof.reporters.metrics import metrics
from lt_modprof.reporters.text import summary
from lt_modprof.trace import metadata
from lt_modprof.trace.names import is_collective_kernel

MODULES = ("embed", "attention", "mlp", "head")


def training(sizes=(1, 1, 1), host_ms=0.0, noise=0.0, graph=None, extra=(0, 0, 0)):
    """Three steps of 8 layers. `host_ms` before each operator can keep the GPU waiting."""
    chance, size_of, extra_of = random.Random(1), iter([1, *sizes]), iter([0, *extra])

    def kernels(size):
        yield "embed", 0.005, ADD
        for _ in range(8):
            yield "attention", 0.4 * size, "gemm"
            yield "attention", 0.3 * size**2, "flash_fwd_kernel"
            yield "attention", 0.005, ADD
            yield "mlp", 0.7 * size, "gemm"
            yield "mlp", 0.1 * size, ADD
        yield "head", 3 * size, "wide_gemm"

    def program(device):
        work = [
            (module, ms * chance.uniform(1 - noise, 1 + noise), name)
            for module, ms, name in kernels(next(size_of))
        ]
        work += [("head", 0.5, "multi_tensor_apply_kernel")] * next(extra_of)
        if graph:
            return replay(device, work)
        for module, ms, name in work:
            with device.module(module):
                device.kernel(ms, name, op=f"aten::{name[:4]}", host_ms=host_ms)

    def replay(device, work):
        with device.module("embed"):
            device.kernel(1, host_ms=host_ms)
        with device.module("mlp"):
            correlation = len(device.ends) + 1
            device.call(graph, correlation=correlation)
            for _, ms, name in work:
                start = max(device.now, device.free[COMPUTE]) + 0.001
                device.free[COMPUTE] = start + ms
                device.trace.event("kernel", name, start, start + ms, COMPUTE, 0, correlation=correlation)
            device.ends.append(device.free[COMPUTE])
        with device.module("head"):
            device.kernel(2)

    trace = record(program)
    trace.header[metadata.KEY]["step_facts"] = [
        {"batch": {"samples": 1, "elements": 100 * size, "pairs": (100 * size) ** 2}} for size in sizes
    ]
    return trace


def without(trace, is_lost):
    """`is_lost` gets a GPU event's step, and its place in that step."""
    kernels = [event for event in trace.events if event["cat"] == "kernel"]
    lost = {id(each) for index, each in enumerate(kernels) if is_lost(*divmod(index, len(kernels) // 3))}
    damaged = copy.copy(trace)
    damaged.events = [event for event in trace.events if id(event) not in lost]
    return damaged


def gpu_metrics(profile):
    logged = metrics(profile, MODULES, watch=MODULES)
    return {key: ms for key, ms in logged.items() if key.endswith("_ms") or "cuda_ms/" in key}


def true_ms(whole, profile, module):
    """Over the steps that the profile counts."""
    (row,) = [row for row in whole.modules if row.name == module]
    batches = [step.batch for step in whole.step_rows]
    return sum(row.forward_by_step_ms[batches.index(step.batch)] * step.weight for step in profile.step_rows)


@pytest.mark.parametrize("every", [5, 13, 29])
@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"sizes": (1, 3, 0.5), "noise": 0.05},
        {"host_ms": 4},
        {"host_ms": 4, "noise": 0.01},
        {"graph": "cudaGraphLaunch", "noise": 0.02},
        {"graph": "hipGraphLaunch", "noise": 0.02},
    ],
    ids=str,
)
def test_scattered_losses_cost_nothing(tmp_path, setting, every):
    trace = training(**setting)
    whole = trace.load(tmp_path)
    profile = without(trace, lambda step, place: (step * 43 + place) % every == 2).load(tmp_path)
    assert gpu_metrics(profile) == pytest.approx(gpu_metrics(whole), rel=0.01)
    assert (profile.steps, profile.lacks_kernels) == (3, False)
    assert [each.code for each in profile.findings] == [each.code for each in whole.findings]
    assert profile.totals.estimated_cuda_ms > 0


@pytest.mark.parametrize("host_ms", [0, 0.5, 10])
@pytest.mark.parametrize("step", range(3))
def test_whichever_record_is_lost_what_is_logged_is_right(tmp_path, host_ms, step):
    trace = training(sizes=(1, 2.5, 1.4), host_ms=host_ms, noise=0.01)
    whole = trace.load(tmp_path)
    for place in (*range(7), 39, 40, 41):
        profile = without(trace, lambda *at, place=place: at == (step, place)).load(tmp_path)
        logged = {name: gpu_metrics(profile).get(f"modprof/cuda_ms/{name}") for name in MODULES}
        assert list(logged.values()).count(None) <= (host_ms > 0 or step == place == 0)  # no gap tells
        for name, ms in logged.items():
            assert ms is None or ms == pytest.approx(true_ms(whole, profile, name), rel=0.02)


def test_an_estimate_is_marked(tmp_path):
    profile = without(training(host_ms=4), lambda *at: at == (1, 41)).load(tmp_path)
    assert {row.name: row.estimated_ms for row in profile.modules if row.estimated_ms} == {"head": 1}
    assert (profile.totals.estimated_cuda_ms, profile.totals.lost_launches) == (1, pytest.approx(1 / 3))
    assert "1 ms a step is estimated" in summary(profile, 5)
    assert summary(profile, 5).count("estimated") == 2  # and a column


def test_only_the_module_in_doubt_is_withheld(tmp_path):
    """Its one kernel is lost in every step, in a gap that the host's pace explains too."""
    whole = training(host_ms=4).load(tmp_path)
    profile = without(training(host_ms=4), lambda step, place: place == 41).load(tmp_path)
    logged = gpu_metrics(profile)
    assert profile.lacks_kernels
    assert not [key for key, ms in logged.items() if ms and ("head" in key or "step/cuda" in key)]
    for name in ("embed", "attention", "mlp"):
        assert logged[f"modprof/cuda_ms/{name}"] == gpu_metrics(whole)[f"modprof/cuda_ms/{name}"]


def test_with_the_host_ahead_the_gap_tells_what_no_step_recorded(tmp_path):
    profile = without(training(), lambda step, place: place == 4).load(tmp_path)
    assert gpu_metrics(profile)["modprof/cuda_ms/mlp"] == pytest.approx(6.4, rel=0.001)


def test_a_wait_for_another_stream_is_not_taken_for_the_lost_kernel(tmp_path):
    waits = iter([1, 1, 9, 1])  # another rank is late once

    def program(device):
        for _ in range(3):
            device.kernel(5)
        device.all_reduce(next(waits))
        device.join()
        with device.module("head"):
            device.kernel(2)
        device.kernel(5)

    profile = without(record(program), lambda *at: at == (1, 4)).load(tmp_path)
    assert (profile.steps, gpu_metrics(profile)["modprof/cuda_ms/head"]) == (3, pytest.approx(2))


def test_a_lost_collective_may_have_waited_for_a_late_rank(tmp_path):
    waits = iter([1, 1, 9, 1])

    def program(device):
        with device.module("head"):
            device.kernel(20)
        device.all_reduce(next(waits))
        device.join()

    profile = without(record(program), lambda *at: at == (1, 1)).load(tmp_path)
    assert (profile.steps, profile.phases.communication_ms) == (2, pytest.approx(1))


@pytest.mark.parametrize("lost", [slice(0, None, 97), slice(31, None, 97), slice(20)], ids=str)
def test_a_recorded_trace(tmp_path, lost):
    """The last case is what a GPU's clock does that has drifted from the host's."""
    document = json.loads(gzip.decompress(trace_path("mi300_resnet_ckpt").read_bytes()))
    events = document["traceEvents"]
    launched = {each["args"]["correlation"] for each in events if each.get("cat") == "cuda_runtime"}
    on_gpu = [each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    on_gpu = sorted((e for e in on_gpu if e["args"]["correlation"] in launched), key=lambda e: e["ts"])
    on_gpu = [each for each in on_gpu if not is_collective_kernel(each["name"])]  # their steps would go
    gone = set(map(id, on_gpu[lost]))
    document["traceEvents"] = [each for each in events if id(each) not in gone]
    (tmp_path / "damaged.json").write_text(json.dumps(document))
    profile = load(tmp_path / "damaged.json")
    assert profile.totals.estimated_cuda_ms > 0
    assert profile.metrics() == pytest.approx(recorded_profile("mi300_resnet_ckpt").metrics(), rel=0.01)


def test_a_memset_with_no_record_is_no_loss(tmp_path):
    def program(device):
        with device.module("mlp"):
            device.call("cudaMemsetAsync", correlation=10**6 + len(device.ends))
            for _ in range(3):
                device.kernel(1, host_ms=2)

    profile = without(record(program), lambda *at: at == (1, 1)).load(tmp_path)
    assert (profile.steps, gpu_metrics(profile)["modprof/cuda_ms/mlp"]) == (3, pytest.approx(3))
    assert (profile.totals.lost_launches, profile.totals.doubt.total_ms) == (pytest.approx(1 / 3), 0)


@pytest.mark.parametrize("host_ms", [0, 30])
@pytest.mark.parametrize("lost", [range(1, 9), range(20, 28), range(35, 43)], ids=["first", "middle", "last"])
def test_a_run_of_kernels_that_rocm_loses_from_every_replay(tmp_path, host_ms, lost):
    trace = training(graph="hipGraphLaunch", host_ms=host_ms)
    logged = gpu_metrics(without(trace, lambda step, place: place in lost).load(tmp_path))
    assert {"modprof/cuda_ms/mlp", "modprof/step/cuda_ms"}.isdisjoint(logged)
    assert (logged["modprof/cuda_ms/embed"], logged["modprof/cuda_ms/head"]) == pytest.approx((1, 2))


@pytest.mark.parametrize("graph", ["cudaGraphLaunch", "hipGraphLaunch"])
@pytest.mark.parametrize("lost", [[1], [42], range(1, 9), range(20, 28), range(35, 43)], ids=str)
def test_kernels_lost_from_one_replay(tmp_path, graph, lost):
    trace = training(graph=graph)
    profile = without(trace, lambda step, place: step == 1 and place in lost).load(tmp_path)
    assert gpu_metrics(profile) == pytest.approx(gpu_metrics(trace.load(tmp_path)), rel=0.002)


@pytest.mark.parametrize("host_ms", [0, 30])
def test_another_graph_from_the_same_place_has_lost_nothing(tmp_path, host_ms):
    """As under gradient accumulation, where only the last step's graph holds the optimizer."""
    profile = training(graph="cudaGraphLaunch", host_ms=host_ms, extra=(0, 0, 2)).load(tmp_path)
    assert (profile.steps, profile.totals.estimated_cuda_ms, profile.totals.doubt.total_ms) == (3, 0, 0)


def with_syncs(mlp_ms=6, **run):
    """Where `embed` loses its second kernel in every step, nothing tells how long that took."""

    def program(device):
        with device.module("embed"):
            device.kernel(0.1)
            device.kernel(1)
            device.sync()
        with device.module("mlp"):
            device.kernel(mlp_ms)
        with device.module("head"):
            device.kernel(60)
            device.sync()

    return record(program, **run)


def test_a_ranks_doubt_stays_in_the_mean(tmp_path):
    damaged = without(with_syncs(rank=1), lambda step, place: place == 1).load(tmp_path)
    merged = merge([with_syncs().load(tmp_path), damaged])
    assert (len(merged.ranks), merged.lacks_kernels) == (2, False)
    assert "modprof/cuda_ms/embed" not in gpu_metrics(merged)
    assert gpu_metrics(merged)["modprof/cuda_ms/mlp"] == pytest.approx(6)
    assert "over 2% off: embed." in " ".join(summary(merged, 5).split())
    assert "incomplete-trace" in [each.code for each in damaged.findings]


def test_a_loss_is_no_change_and_hides_none(tmp_path):
    before = without(with_syncs(), lambda step, place: place == 1).load(tmp_path)
    assert not before.lacks_kernels
    assert not diff(before, with_syncs().load(tmp_path)).regressions
    slower = diff(before, with_syncs(mlp_ms=9).load(tmp_path))
    assert [each.module for each in slower.regressions if each.module] == ["mlp"]
