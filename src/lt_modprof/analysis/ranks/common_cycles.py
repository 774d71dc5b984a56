"""Lines up the histories of many ranks. They were taken at different times, and some are missing."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lt_modprof.analysis.ranks.history_format import HEADER, ROW, ROW_FIELDS, last_step_and_steps

Table = NDArray[np.float32]  # a row for each rank, and a column for each cycle

MIN_CYCLES = 8
_CLEAR_CHANGE = 5.0  # standard errors
_NOTABLE_CHANGE = 0.05


@dataclass(frozen=True)
class CommonCycles:
    """Those that all of these ranks have, the oldest first. Times are in ms."""

    ranks: list[int]
    missing_ranks: int
    span: tuple[int, int]  # the first step and the last
    steps: int  # in all cycles together
    wall: NDArray[np.float32]  # of each cycle
    walls: Table  # the same on each rank's clock. Its steps end some time after the ranks have met
    waits: NDArray[np.float32]  # a table for each slot
    loading: Table
    collection: Table
    elements: Table  # NaN where unknown


def common_cycles(histories: Mapping[int, bytes]) -> CommonCycles | None:
    whole = {rank: packed for rank, packed in sorted(histories.items()) if _is_whole(packed)}
    rows = np.frombuffer(b"".join(packed[HEADER.size :] for packed in whole.values()), np.dtype(ROW_FIELDS))
    keys = np.unique(rows["key"])
    if len(whole) < 2 or len(keys) < MIN_CYCLES:
        return None
    keys, places = _places(rows["key"], keys, [len(packed) // ROW.size for packed in whole.values()])

    # As many ranks as have enough cycles in common, and then all the cycles that those have.
    coverage = (places >= 0).sum(axis=0)
    best_covered = np.argsort(coverage, kind="stable")[-MIN_CYCLES:]
    has_them = (places[:, best_covered] >= 0).all(axis=1)
    if has_them.sum() < 2:
        return None
    is_common = (places[has_them] >= 0).all(axis=0)
    keys, places = keys[is_common], places[has_them][:, is_common]

    walls = _ms(rows["wall"][places])
    wall = np.median(walls, axis=0)
    ends, lengths = zip(*(last_step_and_steps(int(key)) for key in keys), strict=True)
    first = _after_last_change(wall / lengths)
    places = places[:, first:]
    ranks = np.array(list(whole))[has_them].tolist()
    return CommonCycles(
        ranks=ranks,
        missing_ranks=max(HEADER.unpack_from(whole[ranks[0]])[0] - len(ranks), 0),
        span=(ends[first] - lengths[first] + 1, ends[-1]),
        steps=sum(lengths[first:]),
        wall=wall[first:],
        walls=walls[:, first:],
        waits=np.stack([_ms(slot[places]) for slot in rows["waits"].T]),
        loading=_ms(rows["loading"][places]),
        collection=_ms(rows["collection"][places]),
        elements=rows["elements"][places],
    )


def _is_whole(packed: bytes) -> bool:
    return len(packed) > HEADER.size and len(packed) % ROW.size == HEADER.size


def _places(
    row_keys: NDArray[np.uint64], keys: NDArray[np.uint64], rows_by_rank: list[int]
) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    """The keys in the order of their steps, and for each rank and key the row, or -1."""
    places = np.full((len(rows_by_rank), len(keys)), -1, np.int32)
    owners = np.repeat(np.arange(len(rows_by_rank)), rows_by_rank)
    places[owners, np.searchsorted(keys, row_keys)] = np.arange(len(row_keys))
    order = np.argsort([last_step_and_steps(int(key))[0] for key in keys])
    return keys[order], places[:, order]


def _ms(seconds: NDArray[np.float16]) -> Table:
    return seconds.astype(np.float32) * np.float32(1e3)


def _after_last_change(step_ms: NDArray[np.float64]) -> int:
    """Where the present pace began. A straggler that came or went since must not be averaged in."""
    count = len(step_ms)
    if count < 2 * MIN_CYCLES:
        return 0
    before = np.arange(1, count)
    sums = np.cumsum(step_ms - step_ms.mean())[:-1]
    scores = np.abs(sums) / np.sqrt(before * (count - before) / count)
    split = int(np.argmax(scores[MIN_CYCLES - 1 : count - MIN_CYCLES])) + MIN_CYCLES
    earlier, later = step_ms[:split], step_ms[split:]
    change = abs(later.mean() - earlier.mean())
    error = np.sqrt(earlier.var() / len(earlier) + later.var() / len(later))
    return split if change > max(_CLEAR_CHANGE * error, _NOTABLE_CHANGE * later.mean()) else 0
