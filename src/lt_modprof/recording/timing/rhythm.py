"""Reads from the clock's steps what a window should cover: periodic work, and a typical stretch."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from math import comb, log
from statistics import fmean, median

from lt_modprof.profiles.schema import Repeat

MIN_CYCLES = 3  # that the clock must have seen
MAX_PERIOD = 128
# Periodic work matters if a step with it is this much longer, and if it is this share of training.
MIN_RATIO, MIN_EXTRA_MS, MIN_SHARE = 1.25, 5.0, 0.03
MAX_CHANCE = 0.005  # that long steps in random order would look as regular
MAX_MISFITS = 0.25  # steps on the wrong side, for each long one
_SEARCHED_STEPS = 4 * MAX_PERIOD
_TYPICAL_WITHIN = 0.1


# Its number, its ms without the wait for data (which comes in bursts of its own), and its batch's elements.
TimedStep = tuple[int, float, float | None]


def find_repeat(steps: Sequence[TimedStep]) -> Repeat | None:
    """The period whose remainders best sort the steps into long and short ones."""
    steps = steps[:_SEARCHED_STEPS]
    times = sorted(ms for _, ms, _ in steps)
    if len(times) < 2 * MIN_CYCLES or not _is_much_longer(times[-MIN_CYCLES], times[MIN_CYCLES - 1]):
        return None
    periods = range(2, min((steps[-1][0] - steps[0][0] + 1) // MIN_CYCLES, MAX_PERIOD) + 1)
    found = [each for period in periods if (each := _try_period(steps, period))]
    log_chance, repeat = min(found, key=lambda each: each[0], default=(0.0, None))
    return repeat if log_chance <= log(MAX_CHANCE) else None


def _is_much_longer(long_ms: float, short_ms: float) -> bool:
    return long_ms >= max(MIN_RATIO * short_ms, short_ms + MIN_EXTRA_MS)


def _try_period(steps: Sequence[TimedStep], period: int) -> tuple[float, Repeat] | None:
    by_remainder: dict[int, list[float]] = defaultdict(list)
    for number, ms, _ in steps:
        by_remainder[number % period].append(ms)
    usual = {remainder: median(times) for remainder, times in by_remainder.items()}
    boundary = (min(usual.values()) + max(usual.values())) / 2
    heavy = tuple(sorted(remainder for remainder, ms in usual.items() if ms > boundary))
    long = [ms for remainder in heavy for ms in by_remainder[remainder]]
    short = [ms for remainder in usual.keys() - heavy for ms in by_remainder[remainder]]
    if min(len(long), len(short)) < MIN_CYCLES or not _is_much_longer(median(long), median(short)):
        return None
    repeat = Repeat(period=period, steps=heavy, extra_ms=median(long) - median(short))
    misfits = sum(ms <= boundary for ms in long) + sum(ms > boundary for ms in short)
    if misfits > MAX_MISFITS * min(
        len(long), len(short)
    ) or repeat.extra_ms * repeat.share < MIN_SHARE * median(short):
        return None
    # Of all ways to choose so many long steps, those that fit some pattern of this period as well.
    patterns = comb(period, len(heavy)) * comb(len(steps), misfits)
    return log(patterns) - log(comb(len(steps), len(long))), repeat


def find_typical_step(steps: Sequence[TimedStep], length: int) -> int | None:
    """Where `length` steps in a row were like the mean one: in size if sizes vary, and otherwise in time."""
    by_size = [(number, elements) for number, _, elements in steps if elements]
    by_time = [(number, ms) for number, ms, _ in steps]
    pairs = by_size if len({elements for _, elements in by_size}) > 1 else by_time
    if len(pairs) <= length:
        return None
    numbers, values = zip(*pairs, strict=True)
    sums, usual = [0.0, *accumulate(values)], length * fmean(values) or 1.0
    errors = [abs((end - start) / usual - 1) for start, end in zip(sums, sums[length:], strict=False)]
    good_enough = max(min(errors), _TYPICAL_WITHIN)
    return next(int(number) for number, error in zip(numbers, errors, strict=False) if error <= good_enough)
