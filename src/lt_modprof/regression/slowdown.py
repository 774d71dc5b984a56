"""Notices on the every-step clock that training has become slower, and says why."""

from collections.abc import Iterable
from math import inf
from statistics import fmean, median

from msgspec.structs import replace

from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.regression.alerts import AlertEvent, event
from lt_modprof.regression.changes import Change

SLOWER = 1.2
BLOCKS_TO_LAST = 2
USUAL_BLOCKS = 5
FIRST_REST = 100  # batches
_STEP_CULPRITS = ("data_wait", "preparation", "communication", "optimizer")


class SlowdownWatch:
    """Sees the step times block by block. The rest after each catch doubles, which bounds their number."""

    def __init__(self) -> None:
        self.slow_ms = 0.0
        self._usual_blocks: list[float] = []
        self._slow_blocks = 0
        self._rest = FIRST_REST
        self._resting_until = 0

    @property
    def usual_ms(self) -> float:
        return median(self._usual_blocks or [inf])

    def is_slow(self, block_ms: Iterable[float]) -> bool:
        self.slow_ms = fmean(block_ms)  # not the median: a slowdown may come in bursts
        self._slow_blocks = self._slow_blocks + 1 if self.slow_ms > SLOWER * self.usual_ms else 0
        if not self._slow_blocks and len(self._usual_blocks) < USUAL_BLOCKS:
            self._usual_blocks.append(self.slow_ms)
        return self._slow_blocks >= BLOCKS_TO_LAST

    def may_catch(self, step: int) -> bool:
        return step >= self._resting_until

    def caught(self, step: int) -> None:
        """The new pace is the usual one from here on, so one slowdown opens one window."""
        self._resting_until = step + self._rest
        self._rest *= 2
        self._slow_blocks = 0
        self._usual_blocks = []


def explain(good: ProfileData, slow: ProfileData, usual_ms: float, slow_ms: float) -> AlertEvent:
    from lt_modprof.regression.comparison import Comparison  # reports do without numpy

    # The clock has shown the slowdown already, so a suspect need not be significant by itself.
    comparison = Comparison([replace(good, clock=None)], replace(slow, clock=None))
    suspects = comparison.tree.culprits(each for each in comparison.suspects if each.module is not None)
    suspects += [
        each for each in comparison.suspects if each.module is None and each.quantity in _STEP_CULPRITS
    ]
    conditions = [*comparison.conditions.doubts, *comparison.conditions.notes]
    step = Change(module=None, quantity="wall", before_ms=usual_ms, after_ms=slow_ms)
    opening = f"steps slowed from {figure(usual_ms, 4)} to {figure(slow_ms, 4)} ms"
    culprit = max(suspects, key=lambda change: change.increase_ms, default=None)
    if culprit is None:
        nothing = f"{opening}, but no module, data loading or communication stands out."
        if slow.data_wait_ms is None:
            nothing = f"{opening}, but no module or communication stands out. Loading is not seen."
        return event(slow, step, " ".join([nothing, *conditions]))
    stragglers = [finding.message for finding in slow.findings if finding.code == "straggler"]
    return event(slow, culprit, " ".join([f"{opening}: {culprit}.", *stragglers, *conditions]))
