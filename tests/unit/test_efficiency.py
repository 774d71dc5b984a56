"""Shares of a GPU's peak, on built and recorded traces."""

import json

import pytest
from builder import TraceBuilder
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from recorded import trace_path

from lt_modprof import load
from lt_modprof.analysis.flops.formulas import COUNTED, count_work
from lt_modprof.analysis.flops.gpu_peaks import peaks_of
from lt_modprof.trace.document import Args

A100, BF16, SIDE = "NVIDIA A100-SXM4-80GB", "c10::BFloat16", 8192
FLOPS = 2 * SIDE**3


def built(folder, gpu=A100, dtype=BF16, kernel="gemm", product_ms=10, custom_ms=0, custom="my_flash_fwd"):
    """A product of two square matrices, and a GELU of 1 ms on one of them, in a step of 200 ms."""
    trace = TraceBuilder()
    trace.header["deviceProperties"] = [{"name": gpu}]
    trace.step(0, 200)
    for index, (module, op, inputs, name, length) in enumerate(
        [
            ("fc", "aten::mm", 2, kernel, product_ms),
            ("act", "aten::gelu", 1, "gelu", 1),
            ("own", "Mine", 1, custom, custom_ms),
        ]
    ):
        start, begin = index, 100 * bool(index) + 10 * index + 1
        trace.module(module, start, start + 1)
        trace.op(
            op, start, start + 1, **{"Input Dims": [[SIDE, SIDE]] * inputs, "Input type": [dtype] * inputs}
        )
        if length:
            trace.launch(start + 0.1, start + 0.2, (begin, begin + length), name=name)
    result = trace.load(folder)
    return result, {row.name: row for row in result.modules}


def test_a_product_is_bound_by_compute_and_an_activation_by_memory(tmp_path):
    result, rows = built(tmp_path)
    assert (rows["fc"].flops, rows["fc"].moved_bytes, rows["fc"].dtype) == (FLOPS, 3 * 2 * SIDE**2, "bf16")
    assert (rows["fc"].bound, rows["fc"].share_of_peak) == ("compute", pytest.approx(FLOPS / 312e12 / 0.01))
    assert (rows["act"].bound, rows["act"].share_of_peak) == (
        "memory",
        pytest.approx(4 * SIDE**2 / 2039e9 / 0.001),
    )
    assert result.metrics()["modprof/step/tflops"] == pytest.approx(FLOPS / 0.2 / 1e12)
    assert result.metrics()["modprof/step/mfu"] == pytest.approx(FLOPS / 0.2 / 312e12)
    assert "1.8% of the GPU's peak" in " ".join(str(result).split())
    assert list(result.to_dataframe().set_index("name").loc[["fc", "act"], "bound"]) == ["compute", "memory"]


@pytest.mark.parametrize(
    ("kernel", "ms", "dtype"),
    [("ampere_sgemm", 80, "fp32"), ("xmma_gemm_tf32f32", 80, "tf32"), ("nameless", 10, "tf32")],
)
def test_tf32_is_told_by_name_or_speed(tmp_path, kernel, ms, dtype):
    assert built(tmp_path, dtype="float", kernel=kernel, product_ms=ms)[1]["fc"].dtype == dtype


@pytest.mark.parametrize(
    "gpu", ["NVIDIA RTX A4000", f"{A100} MIG 1g.10gb", "Tesla T4"], ids=["other", "slice", "no bf16"]
)
def test_an_unknown_peak_gives_a_rate_and_no_mfu(tmp_path, gpu):
    result, rows = built(tmp_path, gpu)
    assert "modprof/step/mfu" not in result.metrics() and "modprof/step/tflops" in result.metrics()
    assert rows["fc"].bound is rows["fc"].share_of_peak is None
    assert "there is no MFU" in " ".join(str(result).split())


@pytest.mark.parametrize(
    "kernel", ["my_flash_fwd", "matmul_kernel", "ampere_scudnn_128x64_relu", "volta_fp16_s884cudnn_fp16"]
)
def test_products_of_unknown_size_leave_the_step_without_a_rate(tmp_path, kernel):
    result, rows = built(tmp_path, custom_ms=3, custom=kernel)
    assert (rows["fc"].flops, rows["own"].flops, result.totals.flops) == (FLOPS, None, None)
    assert not {"modprof/step/mfu", "modprof/step/tflops"} & result.metrics().keys()
    assert "FLOPs are unknown for 3.00 ms" in str(result)


def test_a_recorded_vgg():
    result = load(trace_path("h100_vgg13"))
    # VGG-13 is published as 11.3 G multiply-adds an image. Backward is twice that, but for the first layer.
    assert result.totals.flops == pytest.approx(512 * 3 * 2 * 11.3e9, rel=0.01)
    products = [row for row in result.modules if row.flops]
    assert len(products) == 13 and all(0.01 < row.share_of_peak < 1 for row in products)
    convolutions = {row.name: row.dtype for row in products if row.type == "Conv2d"}
    assert convolutions == {f"Conv2d_{index}": "tf32" if index else "fp32" for index in range(10)}
    assert {row.bound for row in result.modules if row.type == "ReLU"} == {"memory"}


def test_a_recorded_trace_whose_products_are_in_graphs():
    result = load(trace_path("rocm_vllm"))
    assert result.totals.uncounted_products_ms > 0 and result.flops_per_second is None


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        (A100, "a100"),
        ("NVIDIA H100 80GB HBM3", "h100 sxm"),
        ("NVIDIA H100 PCIe", "h100 pcie"),
        ("Tesla V100-SXM2-32GB", "v100 sxm"),
        ("Tesla T4", "t4"),
        ("NVIDIA L4", "l4"),
    ],
)
def test_peaks_agree_with_lightnings(name, chip):
    import torch
    from lightning.fabric.utilities.throughput import _CUDA_FLOPS

    ours, theirs = peaks_of(name).flops_per_second, _CUDA_FLOPS[chip]
    assert (ours["fp32"], ours["fp16"]) == pytest.approx((theirs[torch.float32], theirs[torch.float16]))


@pytest.mark.parametrize(
    ("name", "bf16_tflops", "gb_per_s"),
    [
        ("NVIDIA B200", 2250, 7700),
        ("NVIDIA GH200 480GB", 989.4, 4000),
        ("NVIDIA GH200 144G HBM3e", 989.4, 4900),
        ("NVIDIA H800", 989.4, 3350),
        ("NVIDIA H800 PCIe", 756, 2000),
        ("NVIDIA A10G", 70, 600),
        ("AMD Instinct MI250X", 191.5, 1638),
        ("AMD Instinct MI300X VF", 1307.4, 5300),
        ("AMD Instinct Mi325X VF", 1307.4, 6000),
    ],
)
def test_peaks_by_the_names_that_drivers_give(name, bf16_tflops, gb_per_s):
    peaks = peaks_of(name)
    assert (peaks.flops_per_second["bf16"] / 1e12, peaks.bytes_per_second / 1e9) == pytest.approx(
        (bf16_tflops, gb_per_s)
    )


@pytest.mark.parametrize("name", ["AMD Instinct MI250X/MI250", "NVIDIA B200 MIG 1g.23gb", "NVIDIA GB200"])
def test_a_name_that_may_be_another_chip_has_no_peak(name):
    assert peaks_of(name) is None


anything = st.recursive(
    st.integers(-2, 10**12) | st.sampled_from(["", "float", "[1,1]", "True", None]), st.lists, max_leaves=12
)


@given(
    st.sampled_from(sorted(COUNTED)),
    anything,
    st.lists(st.sampled_from(["float", "", "TensorList"])),
    anything,
)
def test_any_arguments_give_a_sound_count_or_none(operator, dims, types, values):
    dims, types, values = (Raw(json.dumps(each).encode()) for each in (dims, types, values))
    work = count_work(operator, Args(dims=dims, types=types, concrete_inputs=values))
    assert work is None or min(work.flops, work.moved_bytes) >= 0
