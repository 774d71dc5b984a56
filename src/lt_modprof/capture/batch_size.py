"""How much work a batch holds, from its tensors' shapes. No value is read, so nothing waits for a GPU."""

from collections.abc import Mapping
from itertools import islice
from math import prod
from typing import Any

import numpy
import torch

from lt_modprof.schema import BatchSize

MAX_PARTS = 4096  # containers and what they hold; a batch may even hold itself
_PARTS_PER_STEP = 8
_SEQUENCES, _MAPPINGS = (list, tuple), (dict, Mapping)
_PLAIN = (str, bytes, int, float, type(None))


class BatchMeter:
    """Outside windows it skips steps after a batch of many parts, to keep to a few microseconds a step."""

    def __init__(self) -> None:
        self._skipping = 0

    def measure(self, batch: object, always: bool) -> BatchSize | None:
        if self._skipping and not always:
            self._skipping -= 1
            return None
        try:
            size, parts = measure_batch(batch)
        except Exception:  # a tensor subclass or a container with ways of its own; unknown is a fair answer
            size, parts = None, MAX_PARTS
        self._skipping = parts // _PARTS_PER_STEP
        return size


def measure_batch(batch: object) -> tuple[BatchSize | None, int]:
    """The size, if the batch holds tensors or arrays, and how many of its parts were looked at."""
    samples = elements = 0
    pairs = 0.0
    token_ids = None
    parts = [batch]
    for part in parts:
        if type(part) in _SEQUENCES:  # the usual batch, and `isinstance` on a tensor's class is slow
            parts += _inner_parts(part, MAX_PARTS - len(parts))
            continue
        if isinstance(part, torch.Tensor):
            count = part.numel()
            rows = part.size(0) if count > 1 else 1
        elif isinstance(part, numpy.ndarray):
            count = part.size
            rows = len(part) if count > 1 else 1
        else:
            if not isinstance(part, _PLAIN):
                if token_ids is None and not isinstance(part, _SEQUENCES):
                    token_ids = _token_ids(part)
                parts += _inner_parts(part, MAX_PARTS - len(parts))
            continue
        if samples <= 1 and count:  # a scalar may come first
            samples = rows
        elements += count
        pairs += count * count / rows
    tokens = None
    if token_ids is not None:
        samples, tokens = prod(token_ids.shape[:-1][:1]), float(prod(token_ids.shape))
    return (BatchSize(float(samples), float(elements), pairs, tokens) if elements else None), len(parts)


def _token_ids(part: object) -> "torch.Tensor | numpy.ndarray[Any, Any] | None":
    if isinstance(part, _MAPPINGS):  # `in` first, since a defaultdict would gain the key
        found = part["input_ids"] if "input_ids" in part else None  # noqa: SIM401
    else:
        found = getattr(part, "__dict__", {}).get("input_ids")
    return found if isinstance(found, torch.Tensor | numpy.ndarray) else None


def _inner_parts(part: object, limit: int) -> list[object]:
    if isinstance(part, _SEQUENCES):
        # A long list of numbers or words says nothing, and would cost much.
        return [] if len(part) > 16 and isinstance(part[0], _PLAIN) else list(part[:limit])
    if isinstance(part, _MAPPINGS):
        return list(islice(part.values(), limit))
    if callable(part):  # a model or a class that travels with the batch
        return []
    if fields := getattr(type(part), "__slots__", None):
        return [getattr(part, name, None) for name in islice(fields, limit)]
    return list(islice(getattr(part, "__dict__", {}).values(), limit))
