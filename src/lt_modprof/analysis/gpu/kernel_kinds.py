"""What kind of work a GPU event is, and in which precision, going by its name and its operator's."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Literal

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.profiles.schema import KernelKind, KindRow
from lt_modprof.trace.names import ATTENTION_KERNEL, is_collective_kernel
from lt_modprof.trace.reader import Span

Precision = Literal["fp64", "fp32", "tf32", "half"]
PRODUCTS: tuple[KernelKind, ...] = ("matmul", "convolution", "attention")

# The first match decides. Each is searched for in "<operator> <kernel>": cuDNN runs convolutions as GEMMs.
_KINDS: tuple[tuple[KernelKind, str], ...] = (
    ("layout", r"n[cd]+hwton|n[dh]+wcton|batched_transpose|tensortransform|transpose_nchw|transpose_cnhw"),
    ("copy", r"^\S* mem(cpy|set)|^aten::(copy_|cat|_foreach_copy_) |copy_kernel|catarraybatchedcopy"),
    ("elementwise", r"^\S* triton_poi_"),
    ("reduction", r"^\S* triton_(red|per)_"),  # their names go on to list whatever was fused
    ("attention", ATTENTION_KERNEL),
    ("convolution", r"convol|conv[123]d|conv_|[dw]grad|fprop|winograd|[s\d]cudnn"),
    (
        "matmul",
        r"^aten::(_scaled_|_int_|add|b|badd)?mm |(?<!fb)gemm|gemv|matmul|cijk_|nvjet|triton_tem_|splitk",
    ),
    ("reduction", r"norm|softmax|reduce|pool|bn_[fb]w|moments|nll_loss|scan"),
    ("elementwise", r"elementwise|multi_tensor_apply|dropout"),
)
# cuBLAS's nvjet kernels spell their types in letters, the inputs' first: h is fp16, t bf16, q and r fp8,
# o fp4, s fp32 and d fp64.
_NVJET = r"nvjet_(sm\d+\w?_)?"
# "half" stands for all that is narrower too. The first match decides: such kernels name fp32 accumulators.
_PRECISIONS: tuple[tuple[Precision, str], ...] = (
    ("half", r"b?f(p|loat)?16|half|hgemm|h(884|1688|16816)|cijk_\w{9}_[hb]"),
    ("half", rf"f(p|loat)?8|e4m3|e5m2|e2m1|i8i8|int8|{_NVJET}[htqro]"),
    ("fp64", rf"dgemm|d884|f(p|loat)?64|(functor\w*|engine|gemv\w*)<double|cijk_\w{{9}}_d|{_NVJET}ddd"),
    ("tf32", r"tf32|tensorop_s1688"),
    ("fp32", rf"sgemm|scudnn|f(p|loat)?32|<float|cijk_\w{{9}}_s|{_NVJET}sss"),
)
# Tensor cores multiply halves up to 16 times as fast as fp32 and twice as fast as TF32 (an A100's peaks).
# Other kernels are bound by memory, and move half the bytes.
_SHARE_IN_HALF: dict[Precision | None, float] = {"fp32": 1 / 16, "tf32": 1 / 2}


@lru_cache(maxsize=4096)
def kind_of(kernel: str, operator: str = "") -> KernelKind:
    if is_collective_kernel(kernel):
        return "communication"
    text = f"{operator.replace(' ', '')} {kernel[:300]}".lower()
    return next((kind for kind, pattern in _KINDS if re.search(pattern, text)), "other")


@lru_cache(maxsize=4096)
def precision_of(kernel: str) -> Precision | None:
    text = kernel.lower()
    return next((precision for precision, pattern in _PRECISIONS if re.search(pattern, text)), None)


@lru_cache(maxsize=4096)
def least_share_in_half(kernel: str, kind: KernelKind) -> float:
    """The least that could be left of a kernel's time in half precision."""
    if kind == "communication":
        return 1.0
    precision = precision_of(kernel)
    if kind in PRODUCTS:
        return _SHARE_IN_HALF.get(precision, 1.0)
    return 1.0 if precision == "half" else 0.5


def events_by_kind(attribution: Attribution) -> dict[KernelKind, list[Span]]:
    by_names: dict[tuple[str, str], list[Span]] = defaultdict(list)
    for event in attribution.launched:
        around = event.parent.parent if event.parent else None
        by_names[event.name, around.name if around else ""].append(event)
    by_kind: dict[KernelKind, list[Span]] = defaultdict(list)
    for (kernel, around_name), events in by_names.items():
        by_kind[kind_of(kernel, around_name if around_name.startswith("aten::") else "")] += events
    return by_kind


def kind_rows(by_kind: dict[KernelKind, list[Span]], weights: list[float]) -> tuple[KindRow, ...]:
    rows = []
    for kind, events in by_kind.items():
        calls = ns = 0.0
        for event in events:
            weight = weights[event.step]
            calls += weight if event.share is None else weight * event.share.part
            ns += event.self_ns * weight
        if events:
            rows.append(KindRow(kind=kind, calls=round(calls, 6), ms=to_ms(ns)))
    return tuple(sorted(rows, key=lambda row: -row.ms))
