"""Who owns the GPU's idle time, what bounds the step, and kernels by kind."""

from collections import Counter

import pytest
from builder import training_trace
from device_model import ADD, record
from msgspec.structs import replace
from recorded import TRACES, recorded_profile
from simulated import SIMULATED, simulated_profile

from lt_modprof import load
from lt_modprof.analysis.findings import with_findings
from lt_modprof.analysis.gpu.kernel_kinds import kind_of
from lt_modprof.profiles.schema import BatchSize, Clock
from lt_modprof.reporters.text import summary


def every_cause(device):
    """The GPU's kernels are so short that it idles for all of the host's time but the sync's."""
    device.fetch(11)
    with device.module("slow"):
        device.kernel(0.001, host_ms=7)
    with device.module("many"):
        for _ in range(50):
            device.kernel(0.001, ADD, "aten::add", host_ms=0.1)
    with device.module("grows"), device.op("aten::empty"):
        device.call("cudaMalloc", 3)
    device.all_reduce(0.001, host_ms=2)
    with device.module("reads"):
        device.kernel(20)
        device.item()
        device.kernel(0.001, host_ms=4)
    device.call("cudaDeviceSynchronize")


def test_each_cause_has_its_owner(tmp_path):
    profile = record(every_cause).load(tmp_path)
    assert {(row.module, row.cause): row.ms for row in profile.idle if row.ms > 0.5} == pytest.approx(
        {
            (None, "data"): 11,
            ("slow", "host"): 7,
            ("many", "launches"): 5,
            ("grows", "allocator"): 3,
            (None, "communication"): 2,
            ("reads", "sync"): 4,
        },
        abs=0.3,
    )
    assert "GPU idle: 32." in summary(profile, 10)
    assert "(data 11.00, slow host code 7.0" in summary(profile, 10)
    lines = [line.split() for line in str(profile).splitlines()]
    assert ["grows", "allocation", "3.000", "5.7%"] in lines
    assert ["matrix", "products", "3", "20.002", "99.7%"] in lines


@pytest.mark.parametrize("name", TRACES + SIMULATED)
def test_the_parts_add_up(name):
    profile = recorded_profile(name) if name in TRACES else simulated_profile(name)
    assert sum(row.ms for row in profile.idle) == pytest.approx(profile.totals.gpu_idle.total_ms, abs=0.001)
    assert sum(row.ms for row in profile.kernel_kinds) == pytest.approx(profile.totals.cuda_ms, abs=0.001)
    by_module = Counter()
    for row in profile.idle:
        by_module[row.module] += row.ms
    assert all(row.gpu_idle_ms == pytest.approx(by_module[row.name], abs=0.001) for row in profile.modules)


def test_the_parts_of_merged_ranks_add_up(tmp_path):
    for rank, program in enumerate((every_cause, lambda device: device.kernel(50))):
        record(program, rank=rank, world_size=2).save(tmp_path / f"rank{rank}.json")
    merged = load(tmp_path)
    assert sum(row.ms for row in merged.idle) == pytest.approx(merged.totals.gpu_idle.total_ms)
    assert sum(row.ms for row in merged.kernel_kinds) == pytest.approx(merged.totals.cuda_ms)


@pytest.mark.parametrize(
    ("load_ms", "host_ms", "wire_ms", "bound", "words"),
    [
        (10, 10, 2, "gpu", "the GPU, which computes for 95%"),
        (60, 0, 0, "input", "input: the GPU waits for it 33%"),
        (0, 80, 0, "host", "the host: the GPU waits for it 50%"),
        (0, 0, 60, "communication", "communication: the GPU waits for it 60%"),
    ],
)
def test_the_text_opens_with_what_bounds_the_step(tmp_path, load_ms, host_ms, wire_ms, bound, words):
    def program(device):
        device.fetch(load_ms)
        device.kernel(40, host_ms=host_ms)
        device.all_reduce(wire_ms)
        device.join()

    profile = record(program).load(tmp_path)
    assert profile.to_dict()["bound"] == bound
    assert summary(profile, 5).startswith(f"The step is bound by {words}")
    assert str(profile).startswith(f"The step is bound by {words}")


def test_a_step_that_only_recording_slows_is_not_bound_by_the_host(tmp_path):
    profile = record(lambda device: device.kernel(40, host_ms=80)).load(tmp_path)
    unprofiled = with_findings(replace(profile, clock=Clock(steps=9, wall_ms=40.5)))
    assert (profile.bound, unprofiled.bound, unprofiled.findings) == ("host", "gpu", ())


@pytest.mark.parametrize(
    ("gpu_ms", "usual_size", "clock_ms", "bound"), [(10, 8, 80, "gpu"), (45, 1 / 3, 50, "host")]
)
def test_the_bound_is_that_of_the_usual_batch(tmp_path, gpu_ms, usual_size, clock_ms, bound):
    def program(device):
        with device.module("a"):
            for _ in range(100):
                device.kernel(gpu_ms / 100, host_ms=0.5 if bound == "gpu" else 0.6)

    profile = record(program).load(tmp_path)
    rows = tuple(replace(row, batch=BatchSize(1, 300, 1)) for row in profile.step_rows)
    clock = Clock(steps=9, wall_ms=clock_ms, batch_elements=300 * usual_size)
    profile = with_findings(replace(profile, step_rows=rows, clock=clock))
    assert profile.bound == bound
    assert any(finding.cost_ms for finding in profile.findings) == (bound == "host")


def test_bounds_on_a_cpu_and_where_they_are_unknown(tmp_path):
    def bound(**options):
        return training_trace([{"a": (5, 5)}], gpu=False, **options).load(tmp_path).bound

    assert [bound(), bound(data_wait=10), bound(communication=10)] == ["host", "input", "communication"]
    assert [bound(gpu_in_use=True), bound(untraced_device="mps")] == [None, None]


@pytest.mark.parametrize(
    ("kernel", "operator", "kind"),
    [
        ("ampere_sgemm_128x64_nn", "aten::addmm", "matmul"),
        ("ampere_sgemm_128x64_nn", "aten::cudnn_convolution", "convolution"),
        ("void cudnn::ops::nchwToNhwcKernel<float>", "aten::cudnn_convolution", "layout"),
        ("batched_transpose_16x32_half", "aten::miopen_convolution", "layout"),
        ("Memset (Device)", "aten::convolution_backward", "copy"),
        ("void at::native::elementwise_kernel<128, 2>", "aten::copy_", "copy"),
        ("fmha_cutlassF_bf16_aligned_64x64_rf_sm80", "", "attention"),
        ("triton_poi_fused_convolution_relu_0", "", "elementwise"),
        ("triton_tem_fused_mm_1", "", "matmul"),
        ("void at::native::vectorized_layer_norm_kernel<float>", "aten::native_layer_norm", "reduction"),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "", "communication"),
        ("void fbgemm_gpu::permute_2D_data_kernel<long>", "", "other"),
        ("my_kernel", "", "other"),
    ],
)
def test_kinds(kernel, operator, kind):
    assert kind_of(kernel, operator) == kind
