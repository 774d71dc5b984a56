"""What differs between windows apart from the code: the size of the batches, and the state of the machine."""

from dataclasses import replace
from math import exp, hypot, inf, log

import numpy as np
from msgspec.structs import astuple

from lt_modprof.profiles.schema import Device
from lt_modprof.regression.ancova import Array, Covariate, Design, Fit, Noise
from lt_modprof.regression.baseline import ENOUGH_WINDOWS
from lt_modprof.regression.samples import Samples

NOISE: dict[Device, Noise] = {"cuda": Noise(0.01, 0.01, 0.02), "cpu": Noise(0.03, 0.02, 0.1)}
SIZE_MARGIN = 1.25  # how far a prediction may reach beyond the sizes that were seen
# A change that all modules share is the code's if the machine is this unlikely a cause, and may be
# from here on.
SHARED_IS_REAL, SHARED_MAY_BE_REAL = 0.005, 0.02
PACE_DRIFT = 0.07  # of a CPU, between any two windows
# In a spell, neighbours in the same core or cache slow all code by up to this, with no wait to show for it.
SLOW_SPELL = log(1.6)
UNEVEN_SPELL = 2  # the median module loses at most this many times what the steadiest do
# Modules differ in what a slower pace costs them. On a CPU that also differs from one spell to the next,
# so little of it is learned as a slope, and the rest is left as noise: the variances add up alike.
PACE_LEEWAY: dict[Device, float] = {"cuda": 0.15, "cpu": 0.07}
# One may lose far more at a slower pace than the median module, but at a quicker one all of them gain.
UNEVEN_LOSS: dict[Device, float] = {"cuda": 0.25, "cpu": 0.283}
UNEVEN_GAIN: dict[Device, float] = {"cuda": 0.1, "cpu": 0.166}
ODD_FIRST_WINDOW = 0.12  # a CPU's deviation, until further windows can outvote it
OWN_CHANGE = 0.1  # a module that leaves the others by more has no say in the pace
_LEAST_SHARED, _LEAST_UNSETTLED = log(1.05), log(1.1)
_PACE_SERIES = 6  # fewer cannot outvote a module that changed
_SCATTER_SERIES = 200  # it looks at every pair of them
_QN_TO_DEVIATION = 2.219  # of a normal distribution
_WORTH_A_NOTE = 0.02
UNKNOWN_LENGTH = (
    "A trace marks no steps and has no optimizer or DataLoader to tell them by, so the sides may hold "
    "different amounts of work. Call step() on the profiler after each batch."
)


class Conditions:
    """Makes the design for the test, and knows what the test cannot allow for."""

    def __init__(self, samples: Samples, self_times: Array, may_grow: bool) -> None:
        self._samples = samples
        self.design = Design(samples.windows, samples.weights, NOISE[samples.device])
        self.notes: list[str] = []  # how the figures were adjusted
        self.unknowns: list[str] = []
        self.doubts: list[str] = []  # why a slowdown may go unseen
        # An increase within this factor, plus this time, may be due to the conditions.
        self.excused_factor, self.excused_ms = 1.0, 0.0
        self.pace_factor = 1.0  # how much longer the later steps are in all modules alike, put down to pace
        self.unsettled: list[str] = []  # all modules are slower for an unknown reason, put down to pace
        self.may_all_be_slower = False
        self._all_have_changed = False  # on a CPU, alike and beyond what a slow spell explains
        self.has_new_sizes = False
        self._was_busy_before = any(each.was_disturbed for each in samples.profiles[:-1])
        self._allow_for_sizes()
        self._allow_for_disturbance()
        self._allow_for_lost_kernels()
        if any(each.run.steps_from == "unknown" for each in samples.profiles):
            self.doubts.append(UNKNOWN_LENGTH)
            self.excused_ms = inf
        elif any(each.run.steps_from for each in samples.profiles):
            self.notes.append(
                "A trace marks no steps, so they are inferred from its DataLoader or optimizer."
            )
        if samples.device == "cpu" or self.unknowns:  # the pace also stands in for sizes that are unknown
            self._allow_for_pace(self_times.reshape(-1, len(samples.rows)))
        earlier = len(samples.profiles) - 1
        if samples.device == "cpu" and may_grow and earlier < ENOUGH_WINDOWS and not self._all_have_changed:
            self.design = _noisier(self.design, ODD_FIRST_WINDOW / earlier)
        if samples.without_extra_work:
            self.notes.append(
                "Steps with periodic work are left out, since a window did not cover it evenly."
            )

    def may_pass(self, shift: float) -> bool:
        """Whether a slow spell could cause this. A spell ends, and a change in the code does not."""
        return self._samples.device == "cpu" and (shift < SLOW_SPELL or self._all_have_changed)

    def _add(self, *covariates: Covariate) -> None:
        varying = [each for each in covariates if np.ptp(each.values) > 0]
        self.design = replace(self.design, covariates=(*self.design.covariates, *varying))

    def _allow_for_sizes(self) -> None:
        samples = self._samples
        batches = [
            row.batch for row in samples.rows if row.batch and min(row.batch.elements, row.batch.pairs) > 0
        ]
        if len(batches) < len(samples.rows):
            self.unknowns.append("the batches' sizes")
            return
        size = np.log([batch.elements for batch in batches])
        length = np.log([batch.pairs / batch.elements for batch in batches])
        before, after = samples.means(np.exp(size))
        outside = _is_outside(size, samples.is_after) | _is_outside(length, samples.is_after)
        seen = f"{_span(size[~samples.is_after])} elements before, {_span(size[samples.is_after])} after"
        if samples.means(outside)[1] > 0.51:  # most of the later window
            self.has_new_sizes = True
            self.doubts.append(f"The batches' sizes lie outside those seen before ({seen}).")
            # No module is expected to grow faster than the square of the size, or than attention does.
            growths = [
                each[samples.is_after].max() - each[~samples.is_after].min()
                for each in (2 * size, size + length)
            ]
            self.excused_factor = exp(max(0, *growths))
            return
        # Slope 0 is a flat module and 1 a linear one. Attention has the length's slope on top, and a sum of
        # such terms is curved.
        self._add(
            Covariate(size, 1, 1), Covariate(length, 0, 1), Covariate((size - size.mean()) ** 2, 0, 0.3)
        )
        if abs(after / before - 1) >= _WORTH_A_NOTE:
            self.notes.append(f"Earlier times are scaled to batches of {after / before:.2f} times the size.")
        if outside.any():
            self.notes.append(f"Some batches' sizes lie outside those seen before ({seen}).")

    def _allow_for_disturbance(self) -> None:
        """Nothing says which modules waited for a core, so any of them may hold all the later waits.

        Earlier waits only make an increase look smaller.
        """
        if self._samples.device == "cpu" and not all(row.host for row in self._samples.rows):
            self.unknowns.append("the machine's load")
        after = self._samples.profiles[-1]
        for side, was_disturbed in (("before", self._was_busy_before), ("after", after.was_disturbed)):
            if was_disturbed:
                self.doubts.append(f"The machine was busy {side}: other work kept the steps off their cores.")
        self.excused_ms = after.disturbance_ms
        if self._was_busy_before or after.was_disturbed:  # whoever took the core also took its cache
            self.excused_factor *= exp(SLOW_SPELL)

    def _allow_for_lost_kernels(self) -> None:
        """Such a window's times are lower bounds, from which no increase can be measured."""
        *before, after = (each.lacks_kernels for each in self._samples.profiles)
        for side, lacks_kernels in (("before", any(before)), ("after", after)):
            if lacks_kernels:
                self.doubts.append(f"The window {side} lost some of the GPU's records.")
        if any(before):
            self.excused_ms = inf
        if any(each.has_host_times_only for each in self._samples.profiles):
            self.doubts.append("The work ran on a GPU, but only the host's times were recorded.")
            self.excused_ms = inf

    def _allow_for_pace(self, times: Array) -> None:
        """A core's speed changes from step to step, and the median module shows it."""
        samples = self._samples
        steady = times[(times > 0).all(axis=1)]
        spell = self._most_spell(steady)
        if len(steady) < _PACE_SERIES:
            if samples.device == "cpu":
                self.design = _noisier(self.design, PACE_DRIFT, spell / 2)  # as two deviations
            return
        # The larger half: tiny modules are mostly the profiler's own cost.
        largest = np.argsort(-samples.means(steady)[0])[: max(len(steady) // 2, _PACE_SERIES)]
        pace = _median_module(Fit(steady[largest], self.design).unexplained(), samples.is_after)
        pace -= self._change_in_all_modules(pace, spell) * samples.is_after
        if self._was_busy_before:  # a module that did not wait cannot gain with those that did
            before, after = map(float, samples.means(pace))
            pace += max(before - after, 0) * samples.is_after
        self._add(Covariate(pace, 1, PACE_LEEWAY[samples.device]))
        before, after = map(float, samples.means(pace))
        usual = before
        if samples.device == "cpu":  # one earlier window in a spell must not make the next spell look mild
            usual = float(np.median(np.bincount(samples.windows, samples.weights * pace)[:-1]))
        uneven = UNEVEN_LOSS if after > usual else UNEVEN_GAIN
        deviation = uneven[samples.device] * abs(after - usual)
        if samples.device == "cpu":
            shifts = Fit(steady[largest[:_SCATTER_SERIES]], self.design).shift
            deviation = max(deviation, _scatter(shifts[abs(shifts) < SLOW_SPELL]))  # the rest are the code's
        self.design = _noisier(self.design, deviation)
        self.pace_factor = exp(after - before)
        if abs(self.pace_factor - 1) >= _WORTH_A_NOTE:
            self.notes.append(
                f"Earlier times are scaled by {self.pace_factor:.2f} for the pace of the median module."
            )

    def _most_spell(self, steady: Array) -> float:
        """How much of the log pace a slow spell can explain. It would have moved the steadiest series too."""
        if self._samples.device != "cpu":
            return 0.0
        if not len(steady):  # in a trace without modules, the step's phases stand in
            phases = np.array([astuple(row.phases) for row in self._samples.rows]).T
            steady = phases[(phases > 0).all(axis=1)]
        if not len(steady):
            return SLOW_SPELL
        shifts = np.sort(abs(Fit(steady, self.design).shift))
        steadiest_quarter = float(shifts[(len(shifts) - 1) // 4])
        return min(UNEVEN_SPELL * steadiest_quarter, SLOW_SPELL)

    def _change_in_all_modules(self, pace: Array, spell: float) -> float:
        """The part of the later window's log pace that is not the machine's doing."""
        on_cpu = self._samples.device == "cpu"
        sizes = [replace(each, slope=0) for each in self.design.covariates]
        design = _noisier(replace(self.design, covariates=sizes), PACE_DRIFT if on_cpu else 0.0)
        fit = Fit(np.exp(pace)[None], design)
        shift = float(fit.shift[0])
        if abs(shift) < _LEAST_SHARED:
            return 0.0
        if fit.p_values(explained=spell)[0] <= SHARED_IS_REAL:
            self._all_have_changed = on_cpu
            return shift
        unsettled = f"All modules are {abs(exp(shift) - 1):.0%} {'slower' if shift > 0 else 'faster'} alike, "
        if on_cpu:
            unsettled += "which on a CPU the machine can cause as well as the code."
        else:
            unsettled += (
                "but the steps were too few or too unsteady to tell whether the code or the machine is "
                "the cause."
            )
        if shift >= _LEAST_UNSETTLED:
            self.unsettled.append(unsettled)
        elif shift <= -_LEAST_UNSETTLED:  # a speed-up hides no slowdown
            self.notes.append(unsettled)
        self.may_all_be_slower = bool(shift > 0 and fit.p_values()[0] <= SHARED_MAY_BE_REAL)
        return 0.0


def _median_module(logs: Array, is_after: Array) -> Array:
    """Of those that went with the others: a slower block would drag the median along, and look less slow."""
    pace = np.median(logs, axis=0)
    for _ in range(2):
        after, before = (np.median((logs - pace)[:, side], axis=1) for side in (is_after, ~is_after))
        distance = abs(after - before)
        pace = np.median(logs[distance <= max(OWN_CHANGE, np.median(distance))], axis=0)
    return np.asarray(pace)


def _scatter(shifts: Array) -> float:
    """How far the series' shifts lie apart, as a deviation.

    A change in the machine moves each module by another amount, while one in the code leaves the rest
    together. This is Rousseeuw and Croux's Qn, which stays small even if half of the series have changed.
    """
    if len(shifts) < 2:
        return 0.0
    first, second = np.triu_indices(len(shifts), 1)
    return _QN_TO_DEVIATION * float(np.quantile(abs(shifts[first] - shifts[second]), 0.25))


def _noisier(design: Design, *deviations: float) -> Design:
    return replace(design, noise=replace(design.noise, lasting=hypot(design.noise.lasting, *deviations)))


def _is_outside(logs: Array, is_after: Array) -> Array:
    seen, margin = logs[~is_after], log(SIZE_MARGIN)
    return np.asarray((logs < seen.min() - margin) | (logs > seen.max() + margin))


def _span(logs: Array) -> str:
    least, most = (f"{exp(each):,.0f}" for each in (logs.min(), logs.max()))
    return least if least == most else f"{least} to {most}"
