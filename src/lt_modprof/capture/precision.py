"""The number formats that a model computes in."""

from collections import Counter
from contextlib import suppress

import torch
from torch import nn


def format_of_weights(model: nn.Module) -> torch.dtype | None:
    """That of most of them."""
    counts = Counter(each.dtype for each in model.parameters())
    return counts.most_common(1)[0][0] if counts else None


def describe_precision(weights: torch.dtype, autocast: torch.dtype | None, on_gpu: bool) -> str:
    if autocast is not None:
        return f"{_name(weights)} with {_name(autocast)} autocast"
    if on_gpu and weights is torch.float32 and _multiplies_in_tf32():
        return "float32 with TF32"
    return _name(weights)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _multiplies_in_tf32() -> bool:
    with suppress(AttributeError):  # since torch 2.9, where the older getter raises once this has been set
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return torch.get_float32_matmul_precision() != "highest"
