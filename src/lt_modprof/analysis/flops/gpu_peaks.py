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
_HOPPER_PCIE = (51.2, 51.2, 378, 756, 756, 1513)
_CDNA3 = (163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9)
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
    "A10G": ((0, 35, 35, 70, 70, 0), 600),  # not the A10's, which Lightning's table gives it
    "A40": ((0, 37.4, 74.8, 149.7, 149.7, 0), 696),
    "RTX A6000": ((0, 38.7, 77.4, 154.8, 154.8, 0), 768),
    "L4": ((0, 30.3, 60, 121, 121, 242), 300),
    "L40": ((0, 90.5, 90.5, 181, 181, 362), 864),
    "L40S": ((0, 91.6, 183, 362, 362, 733), 864),
    "GeForce RTX 3090": ((0, 35.6, 35.6, 71, 71, 0), 936),
    "GeForce RTX 4090": ((0, 82.6, 82.6, 165.2, 165.2, 330.3), 1008),
    "H100 80GB HBM3": (_HOPPER_SXM, 3350),
    "H100 PCIe": (_HOPPER_PCIE, 2000),
    "H100 NVL": (_HOPPER_NVL, 3900),
    "H200": (_HOPPER_SXM, 4800),
    "H200 NVL": (_HOPPER_NVL, 4800),
    "H800": ((0, *_HOPPER_SXM[1:]), 3350),
    "H800 PCIe": ((0, *_HOPPER_PCIE[1:]), 2000),
    "GH200 96GB HBM3": (_HOPPER_SXM, 4000),
    "GH200 120GB": (_HOPPER_SXM, 4000),  # these two are named after their CPU's memory
    "GH200 480GB": (_HOPPER_SXM, 4000),
    "GH200 144G HBM3e": (_HOPPER_SXM, 4900),
    "B200": ((37, 75, 1100, 2250, 2250, 4500), 7700),
    # Half of the data sheet's: each of its two dies is a device. "MI250X/MI250" may be the slower MI250.
    "AMD Instinct MI250X": ((47.9, 47.9, 0, 191.5, 191.5, 0), 1638),
    "AMD Instinct MI300X": (_CDNA3, 5300),
    "AMD Instinct MI325X": (_CDNA3, 6000),
}
_BY_LOWER_NAME = {name.lower(): peaks for name, peaks in _GPUS.items()}


def peaks_of(gpu: str | None) -> Peaks | None:
    # In a virtual machine, AMD's names end in "VF", and some are spelled "Mi325X".
    name = (gpu or "").lower().removeprefix("nvidia ").removesuffix(" vf")
    if (found := _BY_LOWER_NAME.get(name)) is None:
        return None
    rates = {dtype: tera * 1e12 for dtype, tera in zip(_DTYPES, found[0], strict=True) if tera}
    return Peaks(rates, found[1] * 1e9)
