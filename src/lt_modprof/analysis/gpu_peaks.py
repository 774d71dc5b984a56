"""What each GPU can do at best, from its maker's data sheet: dense, and accumulating in fp32.

Lightning's table needs a live device, has no bandwidths, and takes an L40S for an L4. A name that is not
here in full, as that of a MIG slice, has no peak.
"""

from typing import NamedTuple


class Peaks(NamedTuple):
    flops_per_second: dict[str, float]  # by dtype
    bytes_per_second: float


_DTYPES = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8")
_V100_SXM, _V100_PCIE = (7.8, 15.7, 0, 125, 0, 0), (7, 14, 0, 112, 0, 0)
_A100 = (19.5, 19.5, 156, 312, 312, 0)
_HOPPER_SXM, _HOPPER_NVL = (66.9, 66.9, 494.7, 989.4, 989.4, 1978.9), (60, 60, 417.5, 835.5, 835.5, 1670.5)
# TFLOP/s in the order of `_DTYPES` (0: none, or not listed), and GB/s.
_GPUS: dict[str, tuple[tuple[float, ...], float]] = {
    "Tesla V100-SXM2-16GB": (_V100_SXM, 900),
    "Tesla V100-SXM2-32GB": (_V100_SXM, 900),
    "Tesla V100-PCIE-16GB": (_V100_PCIE, 900),
    "Tesla V100-PCIE-32GB": (_V100_PCIE, 900),
    "Tesla T4": ((0, 8.1, 0, 65, 0, 0), 320),
    "A100-SXM4-40GB": (_A100, 1555),
    "A100-SXM4-80GB": (_A100, 2039),
    "A100-PCIE-40GB": (_A100, 1555),
    "A100 80GB PCIe": (_A100, 1935),
    "A10": ((0, 31.2, 62.5, 125, 125, 0), 600),
    "A40": ((0, 37.4, 74.8, 149.7, 149.7, 0), 696),
    "RTX A6000": ((0, 38.7, 77.4, 154.8, 154.8, 0), 768),
    "L4": ((0, 30.3, 60, 121, 121, 242), 300),
    "L40": ((0, 90.5, 90.5, 181, 181, 362), 864),
    "L40S": ((0, 91.6, 183, 362, 362, 733), 864),
    "GeForce RTX 3090": ((0, 35.6, 35.6, 71, 71, 0), 936),
    "GeForce RTX 4090": ((0, 82.6, 82.6, 165.2, 165.2, 330.3), 1008),
    "H100 80GB HBM3": (_HOPPER_SXM, 3350),
    "H100 PCIe": ((51.2, 51.2, 378, 756, 756, 1513), 2000),
    "H100 NVL": (_HOPPER_NVL, 3900),
    "H200": (_HOPPER_SXM, 4800),
    "H200 NVL": (_HOPPER_NVL, 4800),
    "AMD Instinct MI300X": ((163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9), 5300),
}


def peaks_of(gpu: str | None) -> Peaks | None:
    if (found := _GPUS.get((gpu or "").removeprefix("NVIDIA "))) is None:
        return None
    rates = {dtype: tera * 1e12 for dtype, tera in zip(_DTYPES, found[0], strict=True) if tera}
    return Peaks(rates, found[1] * 1e9)
