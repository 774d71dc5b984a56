"""An operator's floating-point operations and memory traffic, from its inputs' shapes.

FLOPs are those of matrix products, as torch's `FlopCounterMode` counts them. Traffic is the least that the
operator can do with: it reads each input once, and writes its output once.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import msgspec

from lt_modprof.trace.document import Args

# By the trace's name for it: ours, and an element's bytes.
_DTYPES = {
    "double": ("fp64", 8),
    "float": ("fp32", 4),
    "c10::Half": ("fp16", 2),
    "c10::BFloat16": ("bf16", 2),
    **{f"c10::Float8_{kind}": ("fp8", 1) for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")},
    "long int": ("int64", 8),
    "long": ("int64", 8),
    "int": ("int32", 4),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
}


class OperatorWork(NamedTuple):
    flops: float
    moved_bytes: float
    dtype: str


class _Inputs:
    def __init__(self, args: Args) -> None:
        self.dims: list[Any] = msgspec.json.decode(args.dims, type=list[Any])
        self.types = msgspec.json.decode(args.types, type=list[str])
        self._values = args.concrete_inputs
        # Older traces have none.
        self._strides: list[Any] = msgspec.json.decode(args.strides, type=list[Any]) if args.strides else []

    def has_sparse_tensor(self) -> bool:
        """Such a tensor has a shape and no strides. The trace does not tell how many values it holds."""
        return any(
            name in _DTYPES and dims and not strides
            for name, dims, strides in zip(self.types, self.dims, self._strides, strict=False)
        )

    def value(self, position: int) -> Any:
        text = msgspec.json.decode(self._values, type=list[str])[position]
        return msgspec.json.decode(text.lower())

    def size(self, position: int) -> int:
        """In elements. Unlike a bare `prod`, it cannot be made to repeat a text or a list."""
        return prod(map(int, self.dims[position]))

    def work(self, flops: float, elements: float, like: int) -> OperatorWork:
        dtype, element_bytes = _DTYPES[self.types[like]]
        return OperatorWork(float(flops), float(elements * element_bytes), dtype)


def _product(first: int, inputs: _Inputs) -> OperatorWork:
    """`first` is the position of the left matrix. Either may be a batch of them, and the right a vector."""
    left, right = inputs.dims[first : first + 2]
    columns = int(right[-1]) if len(right) > 1 else 1
    rows = prod(map(int, left[:-1] if len(left) <= max(len(right), 2) else left[1:-1]))
    moved = inputs.size(first) + inputs.size(first + 1) + rows * columns
    return inputs.work(2 * rows * int(left[-1]) * columns, moved, first)


def _convolution(inputs: _Inputs) -> OperatorWork:
    image, weight = inputs.dims[:2]
    axes = len(weight) - 2
    stride, padding, dilation, extra = ((inputs.value(at) * axes)[:axes] or [0] * axes for at in (3, 4, 5, 7))
    is_transposed, lengths = inputs.value(6), []
    for axis, (length, kernel) in enumerate(zip(image[2:], weight[2:], strict=True)):
        reach = dilation[axis] * (kernel - 1) + 1 - 2 * padding[axis]
        lengths.append(
            (length - 1) * stride[axis] + reach + extra[axis]
            if is_transposed
            else (length - reach) // stride[axis] + 1
        )
    channels = int(weight[1]) * int(inputs.value(8)) if is_transposed else int(weight[0])
    positions = int(image[0]) * prod(map(int, image[2:] if is_transposed else lengths))
    output = int(image[0]) * channels * prod(lengths)
    return inputs.work(2 * positions * inputs.size(1), inputs.size(0) + inputs.size(1) + output, 0)


def _convolution_backward(inputs: _Inputs) -> OperatorWork:
    """Each of the gradients for input and weight costs what forward did."""
    walked = inputs.dims[1 if inputs.value(7) else 0]
    gradients = sum(map(bool, inputs.value(10)[:2]))
    flops = 2 * prod(map(int, [walked[0], *walked[2:]])) * inputs.size(2)
    return inputs.work(gradients * flops, gradients * sum(map(inputs.size, range(3))), 0)


def _attention(is_backward: bool, inputs: _Inputs) -> OperatorWork:
    """A causal mask is not allowed for. Backward computes the scores again."""
    query, key, value = ([*map(int, dims)] for dims in inputs.dims[is_backward : is_backward + 3])
    scores = prod(query[:-1]) * key[-2]
    widths = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
    moved = prod(query) + prod(key) + prod(value) + prod(query[:-1]) * value[-1]
    return inputs.work(2 * scores * widths, moved * (1 + is_backward), 0)


def _recurrent(passes: int, inputs: _Inputs) -> OperatorWork:
    """Each position goes through each weight matrix. They come as one list, or one layer's as two."""
    listed = inputs.dims[1] if inputs.types[1] == "TensorList" else inputs.dims[1:3]
    weights = sum(int(dims[0]) * int(dims[1]) for dims in listed if len(dims) == 2)
    if not weights:  # a long list is not recorded
        raise ValueError
    positions = inputs.size(0) // int(inputs.dims[0][-1])
    return inputs.work(2 * passes * positions * weights, passes * (weights + 2 * inputs.size(0)), 0)


def _streaming(writes: int, reads_first: bool, inputs: _Inputs) -> OperatorWork:
    """It passes over its tensors once, and may write one as large as the largest."""
    tensors = [at for at, name in enumerate(inputs.types) if name in _DTYPES]
    sizes = {at: inputs.size(at) * _DTYPES[inputs.types[at]][1] for at in tensors}
    largest = max(tensors, key=sizes.__getitem__)
    written = writes * sizes[largest] if reads_first else 0  # else the first is the one that it writes
    return OperatorWork(0.0, float(sum(sizes.values()) + written), _DTYPES[inputs.types[largest]][0])


_ATTENTIONS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_ELEMENTWISE = (
    "add sub mul div neg pow sqrt rsqrt exp log abs where masked_fill clamp clamp_min hardtanh relu "
    "leaky_relu elu gelu silu mish hardswish hardsigmoid sigmoid tanh softplus threshold _softmax "
    "_log_softmax native_dropout native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm "
    "miopen_batch_norm _fused_rms_norm"
)
_WITH_FLOPS: dict[str, Callable[[_Inputs], OperatorWork]] = {
    **dict.fromkeys(["mm", "bmm", "mv", "_scaled_mm", "_int_mm", "_grouped_mm"], partial(_product, 0)),
    **dict.fromkeys(
        ["addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addmv"], partial(_product, 1)
    ),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    "convolution_backward": _convolution_backward,
    **{f"_scaled_dot_product_{kind}": partial(_attention, False) for kind in _ATTENTIONS},
    **{f"_scaled_dot_product_{kind}_backward": partial(_attention, True) for kind in _ATTENTIONS},
    **{name: partial(_recurrent, 1) for name in ("_cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer")},
    **{
        f"{name}_backward": partial(_recurrent, 2)
        for name in ("_cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer")
    },
}
_TRAFFIC_ONLY: dict[str, Callable[[_Inputs], OperatorWork]] = {
    **{
        name + ending: partial(_streaming, 1, True)
        for name in _ELEMENTWISE.split()
        for ending in ("", "_", "_backward", "_backward_data")
    },
    **dict.fromkeys(["sum", "mean", "max_pool2d_with_indices", "avg_pool2d"], partial(_streaming, 0, True)),
    **dict.fromkeys(["copy_", "fill_", "max_pool2d_with_indices_backward"], partial(_streaming, 0, False)),
}
_FORMULAS = {f"aten::{name}": formula for name, formula in (_WITH_FLOPS | _TRAFFIC_ONLY).items()}
COUNTED = frozenset(_FORMULAS)
HAS_FLOPS = frozenset(f"aten::{name}" for name in _WITH_FLOPS)


def count_work(operator: str, args: Args) -> OperatorWork | None:
    """None if an input is sparse, shapes or arguments were not recorded, or this overload has others."""
    try:
        inputs = _Inputs(args)
        if inputs.has_sparse_tensor():
            return None
        work = _FORMULAS[operator](inputs)
    except (ValueError, LookupError, TypeError, ArithmeticError, msgspec.DecodeError, RecursionError):
        return None
    return work if 0 <= work.flops < 1e30 and 0 <= work.moved_bytes < 1e30 else None
