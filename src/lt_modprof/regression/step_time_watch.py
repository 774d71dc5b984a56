"""Notices on the every-step clock that steps have lastingly changed in length, and since when."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from math import dist, exp, log, sqrt
from statistics import fmean, median

from lt_modprof.profiles.job_facts import StepTimeChange

LEAST_CHANGE, LARGE_CHANGE = log(1.1), log(1.5)
# A large change must last this long. One of half the size must last four times as many seconds.
LEAST_STEPS, LEAST_MS = 40, 1000.0
_BLOCK_STEPS, _BLOCK_MS = 20, 500.0  # at least. Its mean is one value, since a change may come in bursts
_ENOUGH_BLOCKS = 3  # before which start-up may be the cause of all but a large slowdown
_BLOCKS_FOR_NOISE = 8  # from which on they show it themselves
_MOST_USUAL, _MOST_SUSPECT = 64, 128  # blocks. The usual ones are the first, so that a creep is seen too
_DEVIATIONS, _MOST_LUCK = 6, 4
_DEVIATIONS_PER_MAD = 1.48

Block = list[tuple[int, float]]  # each step's number and ms


class StepTimeWatch:
    """Blocks are suspect for as long as their deviations add up to one side (CUSUM)."""

    def __init__(self) -> None:
        self._block: Block = []
        self._block_ms = 0.0
        self._usual: list[float] = []  # the logarithms of the blocks' means
        self._errors: list[float] = []  # of those, from their steps' spread
        self._level = 0.0
        self._last_usual: deque[Block] = deque(maxlen=_BLOCKS_FOR_NOISE)  # the onset may lie in them
        self._suspects: deque[tuple[float, Block]] = deque(maxlen=_MOST_SUSPECT)
        self._side = 1
        self._excess = 0.0
        self.usual_ms: float | None = None

    def add(self, number: int, ms: float) -> StepTimeChange | None:
        self._block.append((number, ms))
        self._block_ms += ms
        is_long_enough = self._block_ms >= _BLOCK_MS or (self._block_ms > 0 and not self._usual)
        if len(self._block) < _BLOCK_STEPS or not is_long_enough:
            return None
        block, value = self._block, log(self._block_ms / len(self._block))
        self._block, self._block_ms = [], 0.0
        shift = value - self._level if self._usual else 0.0
        if not self._suspects:
            self._side, self._excess = (1 if shift > 0 else -1), 0.0
        self._suspects.append((value, block))
        self._excess += min(self._side * shift, LARGE_CHANGE) - LEAST_CHANGE / 2
        is_early = len(self._usual) < _ENOUGH_BLOCKS and shift < LARGE_CHANGE
        if self._excess > 0 and not is_early:
            return self._change()
        self._accept([block for _, block in self._suspects])
        return None

    def _accept(self, blocks: Sequence[Block]) -> None:
        self._suspects.clear()
        self._last_usual.extend(blocks)
        for block in blocks[: _MOST_USUAL - len(self._usual)]:
            times = [ms for _, ms in block]
            mean = fmean(times)
            self._usual.append(log(mean))
            self._errors.append(dist(times, [mean] * len(times)) / mean / len(times))
            self._level = median(self._usual)
            self.usual_ms = _ms(self._level)

    def _noise(self) -> float:
        """Of a block. Few blocks can agree by luck, but steps that come in bursts overstate it."""
        by_blocks = _DEVIATIONS_PER_MAD * median(abs(each - self._level) for each in self._usual)
        by_steps = median(self._errors)
        if len(self._usual) >= _BLOCKS_FOR_NOISE:
            by_steps = min(by_steps, _MOST_LUCK * by_blocks)
        return max(by_blocks, by_steps)

    def _change(self) -> StepTimeChange | None:
        """It looks at ever more of the latest blocks, since noise may have begun the suspicion early."""
        values = [value for value, _ in self._suspects]
        count = 2
        while count < 2 * len(values) and len(values) > 1:
            shift = median(values[-count:]) - self._level
            blocks = [block for _, block in self._suspects][-count:]
            if self._is_clear(shift, values[-count:], blocks):
                return self._since_onset(shift)
            count *= 2
        return None

    def _is_clear(self, shift: float, values: Sequence[float], blocks: Sequence[Block]) -> bool:
        if self._side * shift < LEAST_CHANGE:
            return False
        if self._side * shift < _DEVIATIONS * self._noise() * sqrt(1 / len(values) + 1 / len(self._usual)):
            return False
        if any((value - self._level) / shift < 0.5 for value in values[-2:]):  # it is over, or was a burst
            return False
        lasted_ms = sum(len(block) * _ms(value) for value, block in zip(values, blocks, strict=True))
        return lasted_ms >= LEAST_MS * max(LARGE_CHANGE / abs(shift), 1.0) ** 2

    def _since_onset(self, shift: float) -> StepTimeChange | None:
        blocks = [*self._last_usual, *(block for _, block in self._suspects)]
        steps = [step for block in blocks for step in block]
        before_ms, after_ms = _ms(self._level), _ms(self._level + shift)
        middle_ms, most_ms = (before_ms + after_ms) / 2, _BLOCK_STEPS * abs(after_ms - before_ms)
        # From the onset on, the steps lie the furthest beyond the middle. One stall must not decide that.
        beyond = [self._side * min(ms - middle_ms, most_ms) for _, ms in reversed(steps)]
        sums = list(accumulate(beyond))
        later = steps[-(sums.index(max(sums)) + 1) :]
        if len(later) < LEAST_STEPS or sums[_BLOCK_STEPS // 2] < 0:  # the latter: it has just ended
            return None
        size = max(len(self._suspects[-1][1]), _BLOCK_STEPS)
        blocks = [later[first : first + size] for first in range(0, max(len(later) - size + 1, 1), size)]
        self._usual, self._errors = [], []
        self._last_usual.clear()
        self._accept(blocks[-_MOST_USUAL:])
        if self._side * (self._level - log(before_ms)) < LEAST_CHANGE / 2:
            return None
        return StepTimeChange(step=later[0][0], before_ms=before_ms, after_ms=_ms(self._level))


def _ms(value: float) -> float:
    return round(exp(value), 6)
