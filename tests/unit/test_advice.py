"""The rules that read kernels and runtime calls: each fires on its mistake alone."""

import itertools
from collections import Counter

import pytest
from builder import TraceBuilder, module_tree, with_own_classes
from device_model import ADD, COMPUTE, HALF_GEMM, record
from recorded import recorded_profile

from lt_modprof.analysis.gpu.kernel_kinds import precision_of
from lt_modprof.reporters.sections.glossary import explain
from lt_modprof.reporters.text import summary
from lt_modprof.trace import metadata, names

COPY = "void at::native::elementwise_kernel<128, 2, at::native::direct_copy_kernel_cuda>"


def found(profile, code):
    (finding,) = [each for each in profile.findings if each.code == code]
    return finding


def codes(profile):
    return [finding.code for finding in profile.findings]


def healthy(device):
    """GPU-bound, in half precision, with a little of everything that the rules look for."""
    device.fetch(3)
    with device.range(names.DDP_RANGE):
        broadcast(device, 0.05)
        for index in range(4):
            with device.module(f"layers.{index}"):
                device.kernel(10)
                device.kernel(0.1, "nchwToNhwcKernel", "aten::cudnn_convolution")
                device.kernel(0.2, COPY, "aten::contiguous")
                device.kernel(
                    2, "pytorch_flash::flash_fwd_kernel<bfloat16_t>", "aten::scaled_dot_product_attention"
                )
                device.kernel(0.1, "ampere_sgemm_32x32")
            device.all_reduce(2)
    device.kernel(5)
    device.join()
    with device.range(names.OPTIMIZER_RANGE):
        for _ in range(40):
            device.kernel(0.05, "multi_tensor_apply_kernel<float>", "aten::_foreach_add_")


def broadcast(device, unpack_ms):
    for name in ("aten::flatten_dense_tensors", "c10d::broadcast_"):
        device.kernel(0.01, COPY, name)
    with device.op("aten::unflatten_dense_tensors"):
        device.work(unpack_ms)
    device.kernel(0.01, COPY, "aten::copy_")


def planted(mistake, folder, **run):
    def program(device):
        healthy(device)
        with device.module("bad"):
            mistake(device)

    return record(program, **run).load(folder)


def test_a_healthy_run_gets_no_advice(tmp_path):
    profile = record(healthy).load(tmp_path)
    assert (profile.findings, profile.bound) == ((), "gpu")
    assert "*" not in summary(profile, 10)


def math_attention(device):
    with (
        device.op("aten::scaled_dot_product_attention"),
        device.op("aten::_scaled_dot_product_attention_math"),
    ):
        device.kernel(4, op="aten::bmm")
        device.kernel(16, "softmax_warp_forward<float>", "aten::_softmax")


def retry(device):
    with device.op("aten::empty"):
        device.call("cudaMalloc", 5)
        device.sync("cudaFree")
        device.call("cudaMalloc", 15)


@pytest.mark.parametrize(
    ("mistake", "code", "gain", "words"),
    [
        (
            lambda d: d.kernel(20, "nhwcToNchwKernel", "aten::cudnn_convolution"),
            "channels-last",
            20.4,
            "_last",
        ),
        (lambda d: d.kernel(20, COPY, "aten::contiguous"), "needless-copy", 20, "ms a step. Drop it"),
        (lambda d: d.kernel(20, COPY, "aten::to"), "needless-copy", 20, "upcasts"),
        (
            lambda d: d.kernel(20, ADD.replace("c10::BFloat16", "double"), "aten::add"),
            "double-precision",
            10,
            "numpy",
        ),
        (math_attention, "attention-fallback", 16, "in bad runs on the math"),
        (retry, "allocator", 18.1, "retries"),
        (lambda d: d.work(80), "slow-host", 26.8, "bad (forward)"),
    ],
)
def test_each_mistake_gets_its_own_finding_and_no_other(tmp_path, mistake, code, gain, words):
    (finding,) = planted(mistake, tmp_path).findings
    assert (finding.code, finding.cost_ms) == (code, pytest.approx(gain, abs=1))
    assert finding.up_to == (code != "allocator")
    assert words in finding.message


def test_a_copy_inside_another_operator_is_not_the_users(tmp_path):
    def autocast(device):
        with device.op("aten::linear"):
            device.kernel(20, COPY, "aten::to")

    assert planted(autocast, tmp_path).findings == ()


@pytest.mark.parametrize(
    ("op", "there", "back", "fires"),
    [
        ("aten::conv2d", "nchwToNhwc", "nhwcToNchw", True),
        ("aten::conv2d", "nhwcToNchw", "nchwToNhwc", False),  # it is channels-last already
        ("aten::conv1d", "nchwToNhwc", "nhwcToNchw", False),
    ],
)
def test_channels_last_is_advised_only_where_it_can_help(tmp_path, op, there, back, fires):
    def program(device):
        with device.module("a"), device.op(op):
            for name in (there, there, "xmma_fprop_bf16", back):
                device.kernel(5, name, "aten::cudnn_convolution")

    assert codes(record(program).load(tmp_path)) == ["channels-last"] * fires


@pytest.mark.parametrize(
    ("op", "kernel", "fires"),
    [
        ("aten::add_", ADD, True),
        ("aten::zeros_like", ADD, False),  # the first step makes the state
        ("aten::addmm", HALF_GEMM, False),  # Muon
    ],
)
def test_only_a_loop_that_can_be_fused_is_blamed(tmp_path, op, kernel, fires):
    def program(device):
        with device.range(names.OPTIMIZER_RANGE):
            for _ in range(40):
                device.kernel(0.5, kernel, op)

    assert codes(record(program).load(tmp_path)) == ["optimizer-loop"] * fires


def test_a_copy_inside_torchs_attention_module_is_not_the_users(tmp_path):
    def program(device):
        with device.module("a"):
            device.kernel(20, COPY, "aten::contiguous")

    trace = record(program)
    assert codes(trace.load(tmp_path)) == ["needless-copy"]
    trace.header[metadata.KEY]["modules"][-1][1] = "MultiheadAttention"
    assert codes(trace.load(tmp_path)) == []


def test_a_recompute_is_no_part_of_the_attention_whose_backward_began_it(tmp_path):
    trace = TraceBuilder()
    trace.module("a", 0, 10)
    trace.op("aten::_scaled_dot_product_attention_math", 1, 5)
    trace.op("aten::_softmax", 2, 3, sequence=1, kernel=(3, 13))
    trace.node("SoftmaxBackward0", 11, 20, sequence=1)
    trace.module("a", 12, 15)
    trace.op("aten::gelu", 13, 14, kernel=(14, 44))
    trace.step(0, 45)
    trace.describe(module_tree(["a"]))
    assert [each.spent_ms for each in trace.load(tmp_path).what_ifs if each.code == "attention-fallback"] == [
        10
    ]


@pytest.mark.parametrize(
    ("op", "copy", "words"),
    [
        ("aten::index", "HtoD (Pageable -> Device)", "copied from the host"),
        ("aten::nonzero", "DtoH (Device -> Pinned)", "torch.where"),
        ("aten::_unique2", "DtoH (Device -> Pinned)", "fixed size"),
        ("aten::repeat_interleave", "DtoH (Device -> Pinned)", "output_size"),
    ],
)
def test_the_advice_for_a_sync_fits_its_copy(tmp_path, op, copy, words):
    profile = planted(lambda device: device.item(op, f"Memcpy {copy}"), tmp_path)
    assert words in found(profile, "host-sync").message


def test_a_sync_in_a_callback_names_it(tmp_path):
    def program(device):
        device.kernel(40)
        with device.range(f"{names.CALLBACK_PREFIX}Watcher"):
            device.item()

    assert "aten::item in Watcher makes" in found(record(program).load(tmp_path), "host-sync").message


def test_a_step_of_no_length(tmp_path):
    trace = TraceBuilder()
    trace.op("aten::add", 0, 0, kernel=(0, 0))
    assert trace.load(tmp_path).findings == ()


def test_expandable_segments_are_not_advised_when_they_are_on(tmp_path):
    def program(device):
        with device.module("a"), device.op("aten::empty"):
            device.call("cuMemCreate", 4)
            device.launch(1)

    assert "Try fewer different shapes" in found(record(program).load(tmp_path), "allocator").message


@pytest.mark.parametrize(
    ("kernel", "gpu", "host_ms", "gain"),
    [
        ("ampere_sgemm_128x64_nn", "A100", 0, 30),
        ("sm90_xmma_gemm_f32f32_tf32f32_f32", "H100", 0, 16),
        ("Cijk_Alik_Bljk_SB_Bias", "MI250", 0, 30),
        ("Cijk_Alik_Bljk_BBS_BH_Bias", "MI250", 0, None),
        ("nvjet_tst_128x256", "H100", 0, None),
        ("nvjet_sm90_sss_tf32_128x128_32x6_4x2_h_bz_TNT", "H100", 0, 16),
        ("sm80_xmma_gemm_i8i8_i8i32_f32_tn_n", "A100", 0, None),
        ("sgemm_128x64_nn", "GeForce GTX 1080", 0, None),
        ("ampere_sgemm_128x64_nn", "A100", 31, None),  # the host would set the same pace
    ],
)
def test_mixed_precision(tmp_path, kernel, gpu, host_ms, gain):
    def program(device):
        with device.module("a"):
            device.kernel(32, kernel, host_ms=host_ms)

    profile = record(program, gpu=gpu).load(tmp_path)
    assert [each.cost_ms for each in profile.findings] == ([pytest.approx(gain, abs=0.05)] if gain else [])


@pytest.mark.parametrize(
    ("kernel", "precision"),
    [
        ("nvjet_sm90_tst_128x64_64x8_1x2_h_bz_TNT", "half"),
        ("nvjet_sm90_tss_64x16_64x16_4x1_v_bz_splitK_NNT", "half"),
        ("nvjet_sm90_hsh_128x256_64x4_2x1_v_bz_coopA_NTN", "half"),
        ("nvjet_sm100_qqtst_128x256_128x6_2x1_2cta_v_bz_bias_TNT", "half"),
        ("nvjet_sm100_oosss_128x256_256x5_2x1_2cta_v_bz_TNT", "half"),
        ("nvjet_sm120_sss_tf32_mma_32x32x64", "tf32"),
        ("nvjet_sm100_sss_128x256", "fp32"),
        ("nvjet_sm100_ddd_128x256", "fp64"),
        ("nvjet_sm130_xyz_128x256", None),
    ],
)
def test_the_precision_of_nvjet_kernels(kernel, precision):
    assert precision_of(kernel) == precision


@pytest.mark.parametrize(
    ("kernel", "ms", "gain"),
    [
        ("nvjet_sm90_tst_128x64_64x8_1x2_h_bz_TNT", 50, None),
        ("triton_tem_fused_mm_0", 50, None),
        ("a_new_gemm", 50, None),
        ("a_new_gemm", 0.25, 15),  # a helper's worth, from which nothing is promised
    ],
)
def test_an_fp32_head_beside_products_that_may_be_in_half_precision(tmp_path, kernel, ms, gain):
    def program(device):
        with device.module("body"):
            device.kernel(ms, kernel)
        with device.module("head"):
            device.kernel(16, "ampere_sgemm_128x64_nn")

    profile = record(program, gpu="H100").load(tmp_path)
    assert [each.cost_ms for each in profile.findings] == ([pytest.approx(gain, abs=0.05)] if gain else [])


def test_a_step_that_waits_for_its_experts_exchange_is_not_all_compute(tmp_path):
    def program(device):
        with device.module("experts"):
            device.kernel(23, "void dpsk::ep::internode::dispatch<false, 8, true, 8>(int4*)", op="dispatch")
            device.kernel(54, "void dpsk::gemm::fp8_gemm_kernel<4096u, 7168u>(__nv_bfloat16*)", op="gemm")
            device.kernel(23, "void dpsk::ep::internode::combine<false, 8>(int4*)", op="combine")

    profile = record(program).load(tmp_path)
    assert (profile.bound, profile.phases.communication_ms) == ("communication", 46)
    assert profile.modules[-1].cuda.forward_ms == 54


@pytest.mark.parametrize(("kind", "advice"), [("2", "from the device to the host"), (1, "pinned memory")])
def test_a_copy_that_rocm_calls_dtod(tmp_path, kind, advice):
    def program(device):
        with device.module("a"):
            device.kernel(5)
            with device.op("aten::to"):
                device.launch(2, "Memcpy DtoD (Device -> Device)", call="hipMemcpyWithStream")
                call = device.trace.events[-2]
                call["args"]["kind"] = kind
                call["dur"] += (device.free[COMPUTE] - device.now) * 1000
                device.now = device.free[COMPUTE]
            device.work(0.5)

    profile = record(program).load(tmp_path)
    assert codes(profile) == ["host-sync"]
    assert advice in found(profile, "host-sync").message


def test_copies_in_a_recorded_rocm_trace_are_named_after_their_calls():
    calls = Counter()
    for row in recorded_profile("rocm_vllm").operators:
        calls.update({part.name[7:11]: part.calls for part in row.kernels if part.name.startswith("Memcpy")})
    assert calls == {"HtoD": 9, "DtoD": 1}


def test_a_wait_inside_cudnn_is_not_the_users(tmp_path):
    def search(device):
        with device.op("aten::conv2d"), device.op("aten::cudnn_convolution"):
            device.sync("cudaEventSynchronize")
            device.call("cudaFree", 0.01)

    profile = planted(search, tmp_path)
    assert {(sync.source, sync.in_library) for sync in profile.syncs} == {("cuDNN", True)}
    assert "host-sync" not in codes(profile)


def test_a_gpu_that_idles_in_allocation_calls_in_every_step(tmp_path):
    def program(device):
        for index in range(10):
            with device.module(f"layers.{index}"), device.op("aten::miopen_convolution"):
                device.call("hipMalloc", 6)
                device.launch(1)
                device.call("hipFree", 2, until=device.ends[-1])

    profile = record(program).load(tmp_path)
    (finding,) = profile.findings
    assert profile.totals.gpu_idle.total_ms / profile.wall_ms == pytest.approx(0.89, abs=0.01)
    assert (finding.code, finding.module, finding.op) == ("allocator", "layers.N", "hipMalloc")
    assert finding.cost_ms == pytest.approx(80, abs=0.5)


def test_a_large_loss_with_no_known_cause_says_where_it_lies(tmp_path):
    def program(device):
        for index in range(15):
            with device.module(f"part{index}"):
                device.kernel(1, host_ms=5 if index == 3 else 4)

    (finding,) = with_own_classes(record(program)).load(tmp_path).findings
    assert (finding.code, finding.module, finding.up_to) == ("idle-gpu", "part3", True)
    assert finding.cost_ms == pytest.approx(46, abs=0.3)


@pytest.mark.parametrize(
    ("shell", "kernel", "call", "advice"),
    [
        ("aten::add", ADD, "cudaLaunchKernel", "Try torch.compile"),
        ("Torch-Compiled Region: 0/0", ADD, "cudaLaunchKernel", "compiled already"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0", "cuLaunchKernel", "compiled already"),
        ("aten::add", ADD, "cudaGraphLaunch", "Capture more"),
    ],
)
def test_compiled_code_is_not_told_to_compile(tmp_path, shell, kernel, call, advice):
    def program(device):
        for index in range(40):
            with device.module("a" if index < 30 else "b"), device.op(shell):
                device.work(0.5)
                device.launch(0.01, kernel, call=call)

    finding = found(record(program).load(tmp_path), "launch-bound")
    assert "largest part (75%) is in a" in finding.message
    assert advice in finding.message
    assert ("torch.compile" in finding.message) == (advice == "Try torch.compile")


@pytest.mark.parametrize(
    ("in_forward", "expected"), [(False, "unbucketed-all-reduce"), (True, "exposed-communication")]
)
def test_all_reduces_of_activations_cannot_be_bucketed(tmp_path, in_forward, expected):
    def program(device):
        for _ in range(40):
            with device.module("a") if in_forward else device.range(names.BACKWARD_RANGE):
                device.kernel(1)
                device.all_reduce(0.5)
                device.join()

    (finding,) = record(program).load(tmp_path).findings
    assert (finding.code, finding.cost_ms) == (expected, pytest.approx(20, abs=0.1))


def test_vgg13_on_an_h100():
    profile = recorded_profile("h100_vgg13")
    assert (profile.bound, codes(profile)) == ("gpu", ["mixed-precision", "channels-last"])
    assert all(finding.up_to for finding in profile.findings)
    assert "fp32/TF32" in profile.findings[0].message
    assert "68.5 of the GPU's 346 ms" in profile.findings[1].message
    assert profile.findings[1].cost_ms == pytest.approx(68.5, abs=0.5)


def test_unbucketed_gradients_on_a_v100():
    profile = recorded_profile("v100_memory")
    assert codes(profile) == ["launch-bound", "unbucketed-all-reduce", "optimizer-loop"]
    assert profile.findings[1].message.startswith(
        "404 unbucketed all-reduces take 71.5 ms a step, with no overlap"
    )
    assert profile.findings[2].count == 404
    # The host sets the pace, so the optimizer's time there is all saved, and the time on the wire is not.
    assert profile.findings[2].cost_ms == pytest.approx(profile.totals.cpu.optimizer_ms, rel=0.02)
    assert profile.findings[1].cost_ms == pytest.approx(profile.totals.cpu.communication_ms, rel=0.02)


def test_ddps_buffer_broadcast_on_an_a100():
    profile = recorded_profile("a100_ddp")
    assert codes(profile) == ["launch-bound", "buffer-broadcast"]
    assert "23.2 ms of it in the two largest gaps" in profile.findings[1].message


def test_copies_to_the_host_on_an_a100():
    profile = recorded_profile("a100_compile")
    finding = found(profile, "host-sync")
    assert "from the device to the host" in finding.message
    assert "pinned" not in finding.message
    assert 0 < finding.cost_ms == profile.syncs[0].idle_ms < profile.syncs[0].blocked_ms / 5
    assert finding.up_to  # the trace lacks part of the GPU's work


def test_the_glossary_does_not_repeat_a_name():
    assert explain("ReluBackward0") is None
    assert "two matrix products" in explain("AddmmBackward0")


def test_a_core_that_is_taken_away_here_and_there_is_no_slow_code(tmp_path):
    launched = itertools.count()

    def program(device):
        with device.module("a"):
            for _ in range(100):
                device.kernel(0.002, ADD, "aten::add", host_ms=0.02 if next(launched) % 23 else 4)

    assert codes(record(program).load(tmp_path)) == ["launch-bound"]


def test_the_broadcast_of_buffers_begins_with_gathering_them(tmp_path):
    def program(device):
        with device.range(names.DDP_RANGE):
            device.work(5)
            broadcast(device, 10)
            device.work(1)
            with device.module("a"):
                device.kernel(1, host_ms=2)

    finding = found(record(program).load(tmp_path), "buffer-broadcast")
    assert finding.cost_ms == pytest.approx(16, abs=0.1)
