"""Compares one window with earlier ones. docs/attribution.md explains the method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from lt_modprof.profiles.schema import Clock, ProfileData
from lt_modprof.regression.ancova import Array, Design, Fit, p_value
from lt_modprof.regression.changes import CLOCKED, MIN_CHANGE, STEP_QUANTITIES, Change, Key
from lt_modprof.regression.compared_modules import ComparedModules
from lt_modprof.regression.conditions import NOISE, Conditions
from lt_modprof.regression.evidence import Evidence
from lt_modprof.regression.samples import Samples

FALSE_ALARM_RATE = 0.01  # shared among all the series of one comparison (Bonferroni)
SUSPICIOUS = 0.05  # a p-value that is worth remembering
# Noise seldom raises one series in three windows in a row, so their p-value need not be shared out.
PERSISTENT_WINDOWS, PERSISTENT_IS_REAL = 3, 0.002
# A change under these or MIN_CHANGE does not matter, however certain it is.
MIN_SHARE_OF_STEP, MIN_MS = 0.0075, 0.01
MIN_UNCLEAR = 0.1  # an increase that cannot be passed over in silence
RUNS_REGULARLY = 0.75  # of the steps; rarer work may have been missed on the other side by chance
MIN_CLOCK_STEPS = 6
_ALL_NEW = (np.log(1e3), 1e-6, 0, 1e3)  # as a result of `_estimates`: large, and certain

Verdict = Literal["slower", "faster", "unclear", "same"]


class _Series(NamedTuple):
    keys: list[Key]
    times: Array  # a row for each key
    before_ms: Array
    after_ms: Array
    design: Design
    has_extra_work: Array
    excused_factor: float
    doubt_ms: Array | float = 0.0  # how much of a change lost GPU records could account for


class Comparison:
    """All windows are of one device. `earlier` is the evidence of the windows just before `after`.

    With `may_grow`, further windows can join `before`, so doubt can wait for them.
    """

    def __init__(
        self,
        before: Sequence[ProfileData],
        after: ProfileData,
        earlier: Mapping[Key, Evidence] | None = None,
        with_clock: bool = True,
        may_grow: bool = False,
    ) -> None:
        self._earlier = earlier or {}
        self._samples = samples = Samples([*before, after])
        self.tree = ComparedModules(samples.profiles)
        self_times = samples.self_times(self.tree.names)
        self.conditions = Conditions(samples, self_times, may_grow)
        # Every figure of a module is a sum of these: by module, phase, and side.
        figures = self._figures(self_times.reshape(-1, len(samples.rows))).reshape(-1, 2, 2)
        self.self_ms = dict(zip(self.tree.names, figures, strict=True))
        # The earlier step, scaled to the later batches and pace.
        self.step_ms = float(self._figures(np.array([[row.phases.total_ms for row in samples.rows]]))[0, 0])
        self._least_ms = max(MIN_SHARE_OF_STEP * self.step_ms, MIN_MS)
        self.moved = self.tree.moved(*figures.sum(axis=1).T)

        self.step: list[Change] = []  # every quantity that was measured
        self.changes: dict[Verdict, list[Change]] = {"slower": [], "faster": [], "unclear": []}
        self.suspects: list[Change] = []  # slower, or likely enough to be
        self.evidence: dict[Key, Evidence] = {}  # for each suspect, pooled with the earlier
        self.established: set[Key] = set()  # suspects that several windows bear out
        clocked = self._clock_series() if with_clock else []
        tables = [self._module_series(self_times, figures), *clocked, self._step_series(clocked)]
        threshold = FALSE_ALARM_RATE / max(sum(len(table.keys) for table in tables), 1)
        for table in tables:
            self._judge(table, threshold)
        self.step.sort(key=lambda change: STEP_QUANTITIES.index(change.quantity))

    def named(self, verdict: Verdict) -> list[Change]:
        """The most specific modules, and then the step's quantities."""
        changes = self.changes[verdict]
        modules = self.tree.culprits(change for change in changes if change.module is not None)
        return [*modules, *(change for change in changes if change.module is None)]

    def _figures(self, times: Array) -> Array:
        before = Fit(times, self.conditions.design).predicted_ms()
        return np.column_stack([before, self._samples.means(times)[1]]).round(6)

    def _recorded(self, keys: list[Key], times: Array, figures: Array, doubt_ms: Array | float) -> _Series:
        design, excused = self.conditions.design, self.conditions.excused_factor
        before, after = figures.T
        return _Series(keys, times, before, after, design, self._samples.has_extra_work, excused, doubt_ms)

    def _module_series(self, self_times: Array, figures: Array) -> _Series:
        doubts = self._samples.self_doubts(self.tree.names)
        keys, rows = self.tree.series(np.concatenate([doubts, self_times, figures], axis=2))
        large = np.flatnonzero(rows[:, -2:].max(axis=1) >= self._least_ms)
        kept = [index for index in large if self.tree.can_name(keys[index], self.moved)]
        return self._recorded(
            [keys[index] for index in kept], rows[kept, 1:-2], rows[kept, -2:], rows[kept, 0]
        )

    def _step_series(self, clocked: list[_Series]) -> _Series:
        """Profiled steps are slower than the clock's, so the two kinds are never mixed."""
        taken = {table.keys[0].quantity for table in clocked}
        found = {name: self._samples.step_times(name) for name in STEP_QUANTITIES if name not in taken}
        times = np.array([each for each in found.values() if each is not None])
        keys = [Key(None, name) for name, each in found.items() if each is not None]
        return self._recorded(keys, times, self._figures(times), self._samples.step_doubt_ms())

    def _clock_series(self) -> list[_Series]:
        clocks = [
            each.clock
            for each in self._samples.profiles
            if each.clock and each.clock.steps >= MIN_CLOCK_STEPS
        ]
        if len(clocks) < 2 or clocks[-1] is not self._samples.profiles[-1].clock:
            return []
        timed = [name for name in CLOCKED if all(getattr(c, f"{name}_ms") is not None for c in clocks)]
        return [self._of_clocks(clocks, name) for name in timed]

    def _of_clocks(self, clocks: list[Clock], quantity: str) -> _Series:
        """The figures are the logged ones, unscaled. The samples are the means of blocks of steps."""
        medians = [getattr(clock, f"{quantity}_ms") for clock in clocks]
        blocks = [  # where a clock has none, its median is the one sample
            getattr(c, f"{quantity}_by_block_ms") or [ms] for c, ms in zip(clocks, medians, strict=True)
        ]
        spread = max(getattr(clock, f"{quantity}_spread_ms") for clock in clocks) / (max(medians) or 1)
        windows = np.repeat(np.arange(len(clocks)), [len(each) for each in blocks])
        noise = replace(NOISE["cpu"], if_unmeasured=spread)  # the host has a part in it on any device
        sizes = [clock.batch_elements for clock in clocks if clock.batch_elements]
        growth = sizes[-1] / float(np.median(sizes[:-1])) if len(sizes) == len(clocks) else 1.0
        return _Series(
            [Key(None, quantity)],
            np.concatenate(blocks)[None],
            np.array([np.median(medians[:-1])]),
            np.array(medians[-1:]),
            Design(windows, np.ones(len(windows)), noise),
            np.zeros(len(windows), bool),
            max(self.conditions.excused_factor, growth**2) * max(self.conditions.pace_factor, 1),
        )

    def _judge(self, table: _Series, threshold: float) -> None:
        before, after = table.before_ms, table.after_ms
        matters = abs(after - before) - table.doubt_ms >= np.maximum(self._least_ms, MIN_CHANGE * before)
        is_slower = after > before
        p, estimates = np.ones(len(before)), np.zeros((len(before), 4))
        is_tested = matters | np.array([key in self._earlier for key in table.keys], bool)
        if is_tested.any():
            p, estimates = _estimates(table, is_slower, threshold)
        unexcused = after - before * table.excused_factor - self.conditions.excused_ms
        is_clear = np.where(
            is_slower,
            unexcused >= np.maximum(self._least_ms, MIN_CHANGE * before),
            not self.conditions.doubts,
        )
        is_excused = ~is_clear & (table.excused_factor > 1 or self.conditions.excused_ms > 0)
        for index, key in enumerate(table.keys):
            if not (is_tested[index] or key.module is None):
                continue
            significant = bool(matters[index] and is_clear[index] and p[index] <= threshold)
            before_ms, after_ms = (round(float(side[index]), 6) for side in (before, after))
            change = Change(**key._asdict(), before_ms=before_ms, after_ms=after_ms, significant=significant)
            if key.module is None:
                self.step.append(change)
            if significant:
                self.changes["slower" if is_slower[index] else "faster"].append(change)
            elif matters[index] and change.increase_pct >= 100 * MIN_UNCLEAR:
                self.changes["unclear"].append(change)
            if is_tested[index] and is_slower[index] and not is_excused[index]:
                self._pool(change, estimates[index], matters[index], is_clear[index], threshold)

    def _pool(self, change: Change, estimate: Array, matters: bool, is_clear: bool, threshold: float) -> None:
        """A window too weak to raise a suspicion may still be too slow to clear one."""
        shift, own, shared, freedom = estimate.tolist()
        pooled = Evidence(shift, own, shared).after(self._earlier.get(change.key))
        p = float(p_value(*map(np.array, (pooled.shift, pooled.variance, freedom))))
        if not (p <= SUSPICIOUS and (matters or pooled.windows > 1)):
            return
        self.suspects.append(change)
        self.evidence[change.key] = pooled
        if pooled.windows >= PERSISTENT_WINDOWS:
            is_real = p <= max(threshold, PERSISTENT_IS_REAL)
        else:
            is_real = p <= threshold and pooled.windows > 1 and not self.conditions.may_pass(pooled.shift)
        # Windows in a row can share a small drift, so a small change must hold in this one alone.
        if is_real and (change.significant or (is_clear and pooled.increase_pct >= 100 * MIN_UNCLEAR)):
            self.established.add(change.key)


def _estimates(table: _Series, is_slower: Array, threshold: float) -> tuple[Array, Array]:
    """P-values for the direction in which the figures went, and rows of shift, its two variances and freedom.

    Steps with periodic work are compared among themselves, and the kind of step that says more counts.
    """
    after, ran = table.design.is_after, table.times > 0
    kinds = [steps for steps in (~table.has_extra_work, table.has_extra_work) if steps.any()]
    # One fit for both kinds, so that the rare one can borrow the other's measure of noise.
    fit = Fit(np.concatenate([table.times * steps for steps in kinds]), table.design)
    shift, variances = fit.shift * np.tile(np.where(is_slower, 1, -1), len(kinds)), fit.variances()
    p = p_value(shift, np.add(*variances), fit.freedom)
    best = np.where(p <= threshold, -shift, p).reshape(len(kinds), -1).argmin(axis=0)
    chosen = best * len(ran) + np.arange(len(ran))
    p, estimates = p[chosen], np.column_stack([shift, *variances, fit.freedom])[chosen]
    for steps in kinds:
        for side in (after, ~after):  # time that is all new, or all gone
            if (steps & side).any():
                is_new = (ran[:, steps & side].mean(axis=1) >= RUNS_REGULARLY) & ~ran[:, ~side].any(axis=1)
                p[is_new], estimates[is_new] = 0, _ALL_NEW
    return p, estimates
