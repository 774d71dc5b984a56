"""Replays recorded windows through the product's own monitor, as runs of 20 epochs.

A run takes windows in order, from a random start. A scheduled window uses 3 of a window's 9 steps, and a
confirming one all. A slowdown multiplies one module's recorded times, from a random epoch on. Runs share
their windows, so one bad spell counts in many. The clock of unprofiled steps is left out.
"""

import copy
import random
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import astuple, replace

from lt_modprof import Alert
from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.schema import Breakdown, Times
from lt_modprof.recording.monitor import CONFIRMING_PRICE, CONFIRMING_STEPS, MAX_CREDITS, Monitor
from lt_modprof.reporters.metrics import REGRESSION_KEY

EPOCHS, ACTIVE = 20, 3
RECORDED_STEPS = CONFIRMING_STEPS
SLOWDOWN, MIN_SHARE, RULE_PCT = 1.25, 0.05, 20
LARGE_SLOWDOWN = 1.5
MOST_WINDOWS = EPOCHS + (MAX_CREDITS + EPOCHS) // CONFIRMING_PRICE
FIRST_SLOW_EPOCHS = range(3, EPOCHS - 1)


@dataclass(frozen=True)
class Jitter:
    """Standard deviations of log time, for the simulated GPU, whose kernels always take equally long."""

    step: float = 0.02  # shared by all modules
    window: float = 0.02
    module_in_step: float = 0.03
    module_in_window: float = 0.01
    doubled: float = 0.005  # the chance that a module takes twice as long in a step


def rescaled(profile, steps, factor):
    """A window of some of the steps. `factor(row, phase, step)` multiplies the modules' self times."""
    extra = [[0.0, 0.0] for _ in steps]
    modules = []
    for row in profile.modules:
        times = []
        for phase, recorded in enumerate((row.forward_by_step_ms, row.backward_by_step_ms)):
            times.append(tuple(recorded[step] * factor(row, phase, step) for step in steps))
            for sums, step, ms in zip(extra, steps, times[-1], strict=True):
                sums[phase] += ms - recorded[step]
        means = Times(*[sum(times[0]) / len(steps), sum(times[1]) / len(steps), 0.0] * 2)
        by_step = {"forward_by_step_ms": times[0], "backward_by_step_ms": times[1]}
        modules.append(replace(row, **by_step, **{profile.device: means}))
    rows = []
    for step, (forward, backward) in zip(steps, extra, strict=True):
        row = profile.step_rows[step]
        added = Breakdown(**dict.fromkeys(Breakdown.__struct_fields__, 0.0))
        added = replace(added, total_ms=forward + backward, forward_ms=forward, backward_ms=backward)
        sums = map(sum, zip(astuple(row.phases), astuple(added), strict=True))
        phases = Breakdown(**dict(zip(Breakdown.__struct_fields__, sums, strict=True)))
        rows.append(replace(row, wall_ms=row.wall_ms + added.total_ms, weight=1 / len(steps), phases=phases))
    return replace(
        profile, steps=len(steps), modules=tuple(modules), step_rows=tuple(rows), clock=None, findings=()
    )


def targets(pool):
    """The folded modules that hold 5% of the step or more, each with its share, the smallest first."""
    times, step_ms = Counter(), 0.0
    for profile in pool:
        step_ms += sum(row.phases.total_ms for row in profile.step_rows)
        for row in fold(profile.modules):
            times[row.name] += sum(row.forward_by_step_ms) + sum(row.backward_by_step_ms)
    if "target" in times:  # the model was built for this
        return [("target", times["target"] / step_ms)]
    return [(name, ms / step_ms) for name, ms in reversed(times.most_common()) if ms / step_ms >= MIN_SHARE]


class Run:
    """Takes the pool's windows in order from a random start, so that slow spells last as they did."""

    def __init__(self, pool, seed, jitter=None):
        self.random = random.Random(seed)
        self.monitor = Monitor(10, (), [Alert("*", increase_pct=RULE_PCT)], None)
        self.confirming_windows = self.disturbed_windows = 0
        self._pool, self._jitter = pool, jitter
        # Going on from a CPU's last window to its first would bring its start-up back in the middle of a run.
        self._place = self.random.randrange(len(pool) if jitter else len(pool) - MOST_WINDOWS) - 1

    def epoch(self, slow):
        """The reviews of its window, and of any confirming one. `slow` has factors by module."""
        first = self.random.randrange(RECORDED_STEPS - ACTIVE + 1)
        reviews = [self.monitor.review(self._window(range(first, first + ACTIVE), slow))]
        while self.monitor.wants_confirmation:
            self.confirming_windows += 1
            reviews.append(self.monitor.review(self._window(range(RECORDED_STEPS), slow), is_confirming=True))
        return reviews

    def fork(self):
        other = copy.copy(self)
        other.monitor, other.random = self.monitor.fork(), copy.copy(self.random)
        return other

    def _window(self, steps, slow):
        self._place += 1
        profile, jitter = self._pool[self._place % len(self._pool)], self._jitter

        def noise(deviation):
            return self.random.lognormvariate(0, deviation)

        if jitter:
            of_window = noise(jitter.window)
            shared = {step: of_window * noise(jitter.step) for step in steps}
            lasting = {row.group: noise(jitter.module_in_window) for row in profile.modules}

        def factor(row, phase, step):
            planted = slow.get(row.group, 1)
            if not jitter:
                return planted
            hiccup = 2 if self.random.random() < jitter.doubled else 1
            return planted * shared[step] * lasting[row.group] * noise(jitter.module_in_step) * hiccup

        window = rescaled(profile, steps, factor)
        self.disturbed_windows += window.was_disturbed  # one wait weighs more in few steps
        return window


def replay(pool, runs, seed, jitter=None):
    """Each run goes on unchanged, and forks into two in which one of the two smallest targets is slower."""
    counts, smallest = Counter(), targets(pool)[:2]
    groups = {row.name: row.group for profile in pool for row in profile.modules}
    for number in range(runs):
        run, (target, _), reviews = (
            Run(pool, f"{seed} {number}", jitter),
            smallest[number % len(smallest)],
            [],
        )
        first_slow = run.random.choice(FIRST_SLOW_EPOCHS)
        for epoch in range(EPOCHS):
            for factor in (SLOWDOWN, LARGE_SLOWDOWN) if epoch == first_slow else ():
                fork = run.fork()
                slowed = [review for _ in range(2) for review in fork.epoch({target: factor})]
                named = {event.module for review in slowed for _, event in review.events}
                counts[factor] += any(groups.get(name, name) == target for name in named)
            reviews += run.epoch({})
        counts["false alarm"] += any(review.events for review in reviews)
        counts["above 0"] += any(review.metrics.get(REGRESSION_KEY) for review in reviews)
        counts["windows"] += len(reviews) - 1  # the first has no baseline
        counts["not judged"] += sum(REGRESSION_KEY not in review.metrics for review in reviews[1:])
        counts["disturbed"] += run.disturbed_windows
        counts["confirming"] += run.confirming_windows
    return counts
