"""Which call site launched each kernel of a CUDA graph's replay."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lt_modprof.analysis.attribution.graph_kernels import possible_sites

# Names as real GPUs give them.
GEMM, NVJET, ROCM_GEMM = "ampere_sgemm_32x128_nt", "nvjet_tst_128x256_64x4_2x1_v_bz_TNT", "Cijk_Ailk_Bjlk_SB"
SPLIT_K, MEMSET = "void cublasLt::splitKreduce_kernel<32, 16>", "Memset (Device)"
FLASH, FMHA = "void pytorch_flash::flash_fwd_kernel<cutlass::half_t>", "fmha_cutlassB_f32_aligned_64x64"
FILL, LAYOUT = "void at::native::vectorized_elementwise_kernel<4>", "void cudnn::nchwToNhwcKernel<float>"
MM, ATTENTION, CUSTOM = "aten::mm", "aten::_scaled_dot_product_flash_attention", "mine::op"


@pytest.mark.parametrize(
    ("sites", "kernels", "expected"),
    [
        ([MM, "triton_a", MM, "triton_a"], [MEMSET, GEMM, "triton_a", GEMM, "triton_a"], "0 0 1 2 3"),
        ([MM, MM, MM], [GEMM, NVJET, "an_unheard_of_name"], "0 1 2"),
        ([MM, MM], [GEMM, SPLIT_K, GEMM, SPLIT_K], "0 0 1 1"),
        ([MM, MM], [MEMSET, GEMM, MEMSET, GEMM], "0 0 01 1"),
        ([MM, MM], [GEMM, GEMM, GEMM], "0 01 1"),
        ([MM, ATTENTION, MM], [GEMM, FLASH, FILL, FMHA, GEMM], "0 1 1 1 2"),
        ([MM, CUSTOM, MM], [GEMM, GEMM], "0 2"),
        ([MM, CUSTOM], [GEMM, GEMM], "0 01"),
        ([MM, MM], [GEMM], "01"),
        (["triton_a", "triton_b"], ["triton_", "triton_"], "0 1"),
        (["triton_a"], [FILL, "triton_a"], " 0"),
    ],
)
def test_matches(sites, kernels, expected):
    assert " ".join("".join(map(str, each)) for each in possible_sites(sites, kernels)) == expected


@pytest.mark.parametrize("kernels", [["triton_a"], ["triton_b", "triton_a"], ["triton_a", "triton_b"] * 2])
def test_other_generated_kernels_mean_another_graph(kernels):
    assert possible_sites(["triton_a", "triton_b"], kernels) is None


def some(*names, least=0):
    return st.lists(st.sampled_from(names), min_size=least, max_size=2)


def launching(site, *parts):
    return st.tuples(*parts).map(lambda lists: (site, [name for each in lists for name in each]))


calls = st.one_of(
    st.sampled_from(["triton_a", "triton_b"]).map(lambda name: (name, [name])),
    launching(MM, some(MEMSET, FILL), some(GEMM, NVJET, ROCM_GEMM, least=1), some(SPLIT_K)),
    launching("aten::convolution", some(LAYOUT), some(GEMM, "winograd", least=1), some(LAYOUT)),
    launching(ATTENTION, some(FILL), some(FLASH, FMHA, least=1), some(FILL, "convert_dq")),
    launching(CUSTOM, some(GEMM, FLASH, FILL, SPLIT_K, "mine")),
)


@given(st.lists(calls, max_size=8))
def test_the_true_site_is_always_among_the_possible(captured):
    truth = [index for index, (_, kernels) in enumerate(captured) for _ in kernels]
    found = possible_sites([site for site, _ in captured], [name for _, names in captured for name in names])
    assert all(site in possible for site, possible in zip(truth, found, strict=True))
