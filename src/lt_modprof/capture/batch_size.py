"""How much work a batch holds, from its tensors' shapes. No value is read, so nothing waits for a GPU."""

from collections.abc import Mapping
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch
from torch.utils.data import BatchSampler

from lt_modprof.profiles.schema import BatchSize

MAX_PARTS = 4096  # containers and what they hold; a batch may even hold itself
_PARTS_PER_STEP = 8
_SEQUENCES, _MAPPINGS = (list, tuple), (dict, Mapping)
_PLAIN = (str, bytes, int, float, type(None))
_TOKENS = "input_ids"
_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc}


class BatchMeter:
    """Outside windows it skips steps after a batch of many parts, to keep to a few microseconds a step."""

    def __init__(self) -> None:
        self._skipping = 0
        self._samples = SampleCounter()
        self._items: WeakKeyDictionary[BatchSampler, int] = WeakKeyDictionary()

    def measure(self, batch: object, always: bool, batch_sampler: object = None) -> BatchSize | None:
        """`batch_sampler` is that of the DataLoader which made the batch."""
        if self._skipping and not always:
            self._skipping -= 1
            return None
        try:
            size, parts = measure_batch(batch)
        except Exception:  # a tensor subclass or a container with ways of its own; unknown is a fair answer
            size, parts = None, MAX_PARTS
        self._skipping = parts // _PARTS_PER_STEP
        # A subclass may mean anything by its `batch_size`, such as a budget of tokens.
        if size is None or type(batch_sampler) is not BatchSampler:
            return size
        samples = self._samples.count(int(size.samples), self._full_size(batch_sampler))
        return BatchSize(float(samples), size.elements, size.pairs, size.tokens)

    def _full_size(self, batch_sampler: BatchSampler) -> int:
        """A data set may have fewer items than a batch has room for. Its length may be slow to get."""
        items = self._items.get(batch_sampler)
        if items is None:
            try:
                items = len(batch_sampler.sampler)  # type: ignore[arg-type]
            except Exception:  # a stream has none
                items = 0
            self._items[batch_sampler] = items
        return min(batch_sampler.batch_size, items or batch_sampler.batch_size)


class SampleCounter:
    """Counts the dataset's items in a batch, which its first dimension need not be.

    That holds two rows for each preference pair, one for all packed sequences, or the time steps. So the
    DataLoader's batch size decides, and the first dimension only tells how short an epoch's last batch is.
    """

    def __init__(self) -> None:
        self._batch_size = self._full_rows = 0
        self._was_short = self._rows_vary = False

    def count(self, rows: int, batch_size: int) -> int:
        if batch_size != self._batch_size:
            self._batch_size, self._full_rows = batch_size, rows
            self._was_short = self._rows_vary = False
        is_short = rows < self._full_rows
        self._rows_vary |= is_short and self._was_short  # no two batches in a row are the last
        self._was_short, self._full_rows = is_short, max(self._full_rows, rows)
        rows_per_sample, rest = divmod(self._full_rows, batch_size)
        if is_short and not self._rows_vary and not rest and rows % rows_per_sample == 0:
            return rows // rows_per_sample
        return batch_size


def measure_batch(batch: object) -> tuple[BatchSize | None, int]:
    """The size, if the batch holds tensors or arrays, and how many of its parts were looked at."""
    samples = elements = 0
    pairs = 0.0
    token_ids: list[Any] = []
    parts = [batch]
    for part in parts:
        if type(part) in _SEQUENCES:  # the usual batch, and `isinstance` on a tensor's class is slow
            parts += _inner_parts(part, MAX_PARTS - len(parts))
            continue
        if isinstance(part, torch.Tensor):
            count = part._nnz() if part.layout in _SPARSE else part.numel()
            rows = part.size(0) if count > 1 else 1
        elif isinstance(part, numpy.ndarray):
            count = part.size
            rows = len(part) if count > 1 else 1
        else:
            if not isinstance(part, _PLAIN):
                if not isinstance(part, _SEQUENCES):
                    token_ids += _token_ids(part)
                parts += _inner_parts(part, MAX_PARTS - len(parts))
            continue
        if samples <= 1 and count:  # a scalar may come first
            samples = rows
        elements += count
        pairs += count * count / rows
    tokens = None
    if token_ids:
        is_batched = token_ids[0].ndim > 1
        samples = token_ids[0].shape[0] if is_batched else len(token_ids)
        tokens = float(sum(each.numel() if torch.is_tensor(each) else each.size for each in token_ids))
    return (BatchSize(float(samples), float(elements), pairs, tokens) if elements else None), len(parts)


def _token_ids(part: object) -> list[Any]:
    """Its `input_ids`, or else those of each of its texts, such as `query_input_ids`."""
    fields = part if isinstance(part, _MAPPINGS) else getattr(part, "__dict__", {})
    if _TOKENS in fields:  # `in` first, since a defaultdict would gain the key
        keys = [_TOKENS]
    else:
        keys = [key for key in islice(fields, MAX_PARTS) if isinstance(key, str) and key.endswith(_TOKENS)]
    values = [fields[key] for key in keys]
    return [value for value in values if isinstance(value, torch.Tensor | numpy.ndarray)]


def _inner_parts(part: object, limit: int) -> list[object]:
    if isinstance(part, _SEQUENCES):
        # A long list of numbers or words says nothing, and would cost much.
        return [] if len(part) > 16 and isinstance(part[0], _PLAIN) else list(part[:limit])
    if isinstance(part, _MAPPINGS):
        return list(islice(part.values(), limit))
    if callable(part):  # a model or a class that travels with the batch
        return []
    fields = getattr(type(part), "__slots__", None)
    if fields:
        return [getattr(part, name, None) for name in islice(fields, limit)]
    return list(islice(getattr(part, "__dict__", {}).values(), limit))
