"""Floating-point operations from input shapes, for the operators that torch's profiler counts.

torch leaves its own counts out of the exported trace.
"""

from math import prod
from typing import Any

import msgspec

from lt_modprof.trace.reader import Span

# The position of the left matrix among the inputs.
_MATRIX_PRODUCTS = {"aten::mm": 0, "aten::addmm": 1, "aten::bmm": 0, "aten::baddbmm": 1}
COUNTED = {*_MATRIX_PRODUCTS, "aten::conv2d", "aten::add", "aten::mul"}


def count_flops(operator: Span) -> float | None:
    try:
        dims = msgspec.json.decode(operator.args.dims, type=list[list[int]])
        if operator.name in _MATRIX_PRODUCTS:
            left, right = dims[_MATRIX_PRODUCTS[operator.name] :][:2]
            return 2.0 * prod(left) * right[-1]
        if operator.name == "aten::conv2d":
            return _convolution(dims[0], dims[1], msgspec.json.decode(operator.args.concrete_inputs))
        return float(prod(dims[0]))
    except (ValueError, LookupError, TypeError, ArithmeticError, msgspec.DecodeError):
        return None  # shapes were not recorded, or this overload has other arguments


def _convolution(image: list[int], weight: list[int], inputs: Any) -> float:
    stride, padding, dilation = ((msgspec.json.decode(text, type=list[int]) * 2)[:2] for text in inputs[3:6])
    positions = prod(
        (image[axis] + 2 * padding[axis] - dilation[axis] * (weight[axis] - 1) - 1) // stride[axis] + 1
        for axis in (-2, -1)
    )
    return 2.0 * prod(image[:-3]) * positions * prod(weight)
