"""What differs between windows apart from the code: the size of the batches, and the state of the machine."""

from dataclasses import replace
from math import exp, hypot, inf, log

import numpy as np

from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Device
from lt_modprof.regression.ancova import Array, Covariate, Design, Fit, Noise
from lt_modprof.regression.baseline import ENOUGH_WINDOWS
from lt_modprof.regression.busy import unplaced_wait_ms, was_busy
from lt_modprof.regression.samples import Samples

NOISE: dict[Device, Noise] = {"cuda": Noise(0.01, 0.01, 0.02), "cpu": Noise(0.03, 0.02, 0.1)}
SIZE_MARGIN = 1.25  # how far a prediction may reach beyond the sizes that were seen
# A change that all modules share is the code's if the probe leaves it this unlikely, and may be from here on.
SHARED_IS_REAL, SHARED_MAY_BE_REAL = 0.005, 0.02
PACE_DRIFT = 0.07  # between windows, unseen by the probe
MEMORY_SLOPE = 0.35  # what the typical operator loses, of what the memory probe does
# Modules differ in what a slower core, or a shared one, costs them, even beyond their fitted slopes.
# One may lose far more on a slower core than the median module, but on a quicker core all of them gain.
UNEVEN_LOSS, UNEVEN_GAIN, UNEVEN_WAITS = 0.25, 0.1, 0.1
PACE_LEEWAY = 0.15
ODD_FIRST_WINDOW = 0.12  # a CPU's deviation, until further windows can outvote it
OWN_CHANGE = 0.1  # a module that leaves the others by more has no say in the pace
MISPLACED = 0.02  # of the waits for a core, as noise in the time that is left
OVERLOADED = 0.75  # of a step spent waiting
# The same for all modules together. The probe needs no cache, so it misses what sharing a core costs them.
UNEVEN_PROBE, SHARED_CORE = 0.25, 0.4
_LEAST_SHARED, _LEAST_UNSETTLED = log(1.05), log(1.1)
_PACE_SERIES = 6  # fewer cannot outvote a module that changed
_WORTH_A_NOTE = 0.02
_FIXED = 1e-4  # as a slope's leeway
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
        self.machine_factor = 1.0  # how much longer the machine made the later steps, waits included
        self.unsettled: list[str] = []  # all modules are slower for an unknown reason, put down to pace
        self.may_all_be_slower = False
        self.all_have_changed = False  # on a CPU, alike and beyond what the probes explain
        self.has_new_sizes = False
        self._wait_change = self._wait_share = 0.0
        self._allow_for_sizes()
        if samples.device == "cpu":
            self._allow_for_waits()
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
        if samples.device == "cpu" and may_grow and earlier < ENOUGH_WINDOWS and not self.all_have_changed:
            self.design = _noisier(self.design, ODD_FIRST_WINDOW / earlier)
        if samples.without_extra_work:
            self.notes.append(
                "Steps with periodic work are left out, since a window did not cover it evenly."
            )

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

    def _allow_for_waits(self) -> None:
        rows, means = self._samples.rows, self._samples.means
        walls = means(np.array([row.wall_ms for row in rows]))
        placed = means(np.array([row.queued.total_ms if row.queued else 0.0 for row in rows]))
        shares = [float(ms / wall) if wall else 0.0 for ms, wall in zip(placed, walls, strict=True)]
        self._wait_change, self._wait_share = abs(shares[1] - shares[0]), max(shares)
        self.machine_factor = (1 - min(shares[0], 0.99)) / (1 - min(shares[1], 0.99))
        self.design = _noisier(self.design, MISPLACED * self._wait_share / max(1 - self._wait_share, 0.01))
        if self._wait_share > OVERLOADED:
            self.doubts.append(
                f"The machine was overloaded: {self._wait_share:.0%} of a step was waiting for a core."
            )
        if max(shares) >= _WORTH_A_NOTE:
            self.notes.append(
                f"Waits for a core are left out ({shares[0]:.0%} before, {shares[1]:.0%} after)."
            )
        *before, after = self._samples.profiles
        for side, profile in (("before", before[0]), ("after", after)):  # a busy window joins no others
            if was_busy(profile):
                self.doubts.append(
                    f"The machine was busy {side}: in steps of {figure(profile.totals.wall_ms)} ms, threads "
                    f"were off their cores for {figure(unplaced_wait_ms(profile))} ms."
                )
                self.excused_ms = unplaced_wait_ms(after)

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
        """A core's speed changes from step to step. The median module shows it, and the probe checks it."""
        samples = self._samples
        probes = [row.host.probe_ms for row in samples.rows if row.host and row.host.probe_ms > 0]
        # Pure Python loses about twice as much to a busy core as the typical operator. That slope is not
        # fitted: the probe's own noise would flatten it, and a slow core would then pass for slow code.
        probe = [Covariate(np.log(probes), 0.5, _FIXED)] if len(probes) == len(samples.rows) else []
        if samples.device == "cpu" and not probe:
            self.unknowns.append("the machine's load")
        steady = times[(times > 0).all(axis=1)]
        if len(steady) < _PACE_SERIES:
            self._add(*probe)
            drift = PACE_DRIFT if samples.device == "cpu" else 0
            self.design, uneven = _noisier(self.design, drift, SHARED_CORE * self._wait_share), UNEVEN_PROBE
            pace = probe[0].slope * probe[0].values if probe else np.zeros(len(samples.rows))
        else:
            # The larger half: tiny modules are mostly the profiler's own cost.
            largest = np.argsort(-samples.means(steady)[0])[: max(len(steady) // 2, _PACE_SERIES)]
            pace = _median_module(Fit(steady[largest], self.design).unexplained(), samples.is_after)
            pace -= self._change_in_all_modules(pace, probe) * samples.is_after
            self._add(Covariate(pace, 1, PACE_LEEWAY))
            uneven = UNEVEN_LOSS if np.diff(samples.means(pace)) > 0 else UNEVEN_GAIN
        before, after = map(float, samples.means(pace))
        self.design = _noisier(self.design, uneven * abs(after - before), UNEVEN_WAITS * self._wait_change)
        factor = exp(after - before)
        self.machine_factor *= factor
        if abs(factor - 1) >= _WORTH_A_NOTE:
            cause = "the machine" if probe else "the median module"
            self.notes.append(f"Earlier times are scaled by {factor:.2f} for the pace of {cause}.")

    def _change_in_all_modules(self, pace: Array, probe: list[Covariate]) -> float:
        """The part of the later window's log pace that is not the machine's doing."""
        sizes = [replace(each, slope=0) for each in self.design.covariates]
        design = replace(self.design, covariates=[*sizes, *probe])
        if self._samples.device == "cpu":
            before, after = map(float, self._samples.means(probe[0].values)) if probe else (0, 0)
            design = _noisier(
                design, PACE_DRIFT, UNEVEN_PROBE * abs(after - before), SHARED_CORE * self._wait_share
            )
        fit = Fit(np.exp(pace)[None], design)
        shift = float(fit.shift[0])
        if abs(shift) < _LEAST_SHARED:
            return 0.0
        # Code that needs more of the cache slows the memory probe too, so that can only cast doubt.
        p = fit.p_values(explained=max(np.sign(shift) * self._change_in_memory(), 0))[0]
        if p <= SHARED_IS_REAL:
            self.all_have_changed = self._samples.device == "cpu"
            return shift
        if abs(shift) >= _LEAST_UNSETTLED:
            (self.unsettled if shift > 0 else self.notes).append(  # a speed-up hides no slowdown
                f"All modules are {abs(exp(shift) - 1):.0%} {'slower' if shift > 0 else 'faster'} alike, but "
                "the steps were too few or too unsteady to tell whether the code or the machine is the cause."
            )
        self.may_all_be_slower = bool(shift > 0 and p <= SHARED_MAY_BE_REAL)
        return 0.0

    def _change_in_memory(self) -> float:
        """What other work in the shared cache and in memory may have added to the log pace."""
        probes = np.array([(row.host and row.host.memory_probe_ms) or 0.0 for row in self._samples.rows])
        if not probes.all():
            return 0.0
        is_after = self._samples.is_after
        return MEMORY_SLOPE * log(np.median(probes[is_after]) / np.median(probes[~is_after]))


def _median_module(logs: Array, is_after: Array) -> Array:
    """Of those that went with the others: a slower block would drag the median along, and look less slow."""
    pace = np.median(logs, axis=0)
    for _ in range(2):
        after, before = (np.median((logs - pace)[:, side], axis=1) for side in (is_after, ~is_after))
        distance = abs(after - before)
        pace = np.median(logs[distance <= max(OWN_CHANGE, np.median(distance))], axis=0)
    return np.asarray(pace)


def _noisier(design: Design, *deviations: float) -> Design:
    return replace(design, noise=replace(design.noise, lasting=hypot(design.noise.lasting, *deviations)))


def _is_outside(logs: Array, is_after: Array) -> Array:
    seen, margin = logs[~is_after], log(SIZE_MARGIN)
    return np.asarray((logs < seen.min() - margin) | (logs > seen.max() + margin))


def _span(logs: Array) -> str:
    least, most = (f"{exp(each):,.0f}" for each in (logs.min(), logs.max()))
    return least if least == most else f"{least} to {most}"
