"""Notices on the every-step clock that training has become slower, and says why."""

from collections.abc import Iterable, Sequence
from math import inf
from statistics import fmean, median, quantiles

from msgspec.structs import replace

from lt_modprof.regression.alerts import AlertEvent, event
from lt_modprof.regression.changes import Change
from lt_modprof.schema import ProfileData, figure

SLOWER = 1.2
BLOCKS_TO_LAST = 2
USUAL_BLOCKS = 5
FIRST_REST = 100  # batches
SLOWER_AFTER_FIRST_WINDOW = 1.08
_STEP_CULPRITS = ("data_wait", "communication", "optimizer")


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
    opening = (
        f"steps slowed from {figure(usual_ms, 4)} to {figure(slow_ms, 4)} ms before step {slow.run.step}"
    )
    culprit = max(suspects, key=lambda change: change.increase_ms, default=None)
    if culprit is None:
        nothing = f"{opening}, but no module, data loading or communication stands out."
        return event(slow, step, " ".join([nothing, *conditions]))
    stragglers = [finding.message for finding in slow.findings if finding.code == "straggler"]
    return event(slow, culprit, " ".join([f"{opening}: {culprit}.", *stragglers, *conditions]))


def lasting_cost_of_profiling(
    before_ms: Sequence[float], after_ms: Sequence[float], latest_ms: Sequence[float], profile: ProfileData
) -> str | None:
    """Advice, if steps became slower right after the first window and have stayed so.

    CUPTI stays attached after a window, and is reported to slow every launch from then on. The lists hold
    the steps just before that window, just after it, and of late, each less its wait for data.
    """
    idle = profile.totals.gpu_idle
    if idle is None or min(len(before_ms), len(latest_ms)) < 2:
        return None
    # Early steps may be quick for reasons of their own, but none can beat the GPU's work.
    before = max(median(before_ms), *before_ms[-2:], profile.totals.wall_ms - idle.total_ms)
    if min(quantiles(after_ms)[0], quantiles(latest_ms)[0]) <= SLOWER_AFTER_FIRST_WINDOW * before:
        return None
    return (
        f"steps took {figure(before, 4)} ms before the first window and {figure(median(latest_ms), 4)} ms "
        f"since. CUPTI stays attached after profiling and may be the cause. This rests on {len(before_ms)} "
        "early steps: confirm it with wait=25. If it holds, set TEARDOWN_CUPTI=1 (unsafe with CUDA graphs), "
        "or profile short runs only; fewer windows will not help."
    )
