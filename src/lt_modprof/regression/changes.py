"""Finds what became significantly slower between windows, and names it as exactly as the data allows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from statistics import median
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.analysis.folding import fold
from lt_modprof.regression import noise
from lt_modprof.schema import ROOT, ModuleRow, ProfileData, StepRow, label

ModulePhase = Literal["forward", "backward", "all"]
StepQuantity = Literal[
    "wall", "cuda", "forward", "backward", "optimizer", "communication", "data_wait", "other"
]
STEP_QUANTITIES: tuple[StepQuantity, ...] = get_args(StepQuantity)
# How much of a slowdown something more specific must hold to be named in its place.
_EXPLAINS = 0.6
_MIN_CLOCK_STEPS = 6  # fewer say too little of their spread


class Change(Struct, frozen=True, kw_only=True):
    """Median times of a module, or with `module` None of a quantity of the whole step."""

    module: str | None
    quantity: str
    with_children: bool = False
    before_ms: float
    after_ms: float
    significant: bool = True

    @property
    def increase_ms(self) -> float:
        return self.after_ms - self.before_ms

    @property
    def increase_pct(self) -> float:
        return 100 * self.increase_ms / self.before_ms if self.before_ms else 0.0

    @property
    def subject(self) -> str:
        if self.module is None:
            return f"step {self.quantity.replace('_', ' ')} time"
        return label(self.module) + ("" if self.quantity == "all" else f" {self.quantity}")

    def __str__(self) -> str:
        direction = "up" if self.increase_ms >= 0 else "down"
        before, after = (f"{ms:.3g}" if ms < 1000 else f"{ms:.0f}" for ms in (self.before_ms, self.after_ms))
        return f"{self.subject} is {direction} {abs(self.increase_pct):.0f}% ({before} to {after} ms)"


class _Key(NamedTuple):
    module: str | None
    quantity: str
    with_children: bool = False


def step_samples(profile: ProfileData, quantity: StepQuantity) -> list[float]:
    """A quantity's value in each step; none if it was not measured."""
    clock, rows = profile.clock, profile.step_rows
    if quantity == "wall":
        return _quartiles(clock.wall_ms, clock.wall_spread_ms) if clock else [row.wall_ms for row in rows]
    if quantity == "data_wait":
        if clock and clock.data_wait_ms is not None:
            return _quartiles(clock.data_wait_ms, clock.data_wait_spread_ms)
        return [row.data_wait_ms for row in rows if row.data_wait_ms is not None]
    if quantity == "cuda":
        return [row.phases.total_ms for row in rows if profile.device == "cuda"]
    return _every_step([getattr(row.phases, f"{quantity}_ms") for row in rows], rows)


def _every_step(values: list[float], rows: Sequence[StepRow]) -> list[float]:
    """What runs in some steps only (the optimizer, an expert) is spread over all, for the median's sake."""
    if all(values) or not any(values):
        return values
    share = sum(row.weight for row, value in zip(rows, values, strict=True) if value)
    return list(islice(cycle(value * share for value in values if value), len(values)))


def _quartiles(middle: float, spread: float) -> list[float]:
    return [middle - spread / 2, middle, middle + spread / 2]


class Changes:
    """Compares the steps of some windows with those of others, all on one device."""

    def __init__(self, before: Sequence[ProfileData], after: Sequence[ProfileData]) -> None:
        self._instances, self._folded = after[-1].modules, fold(after[-1].modules)
        old, new = _module_series(before), _module_series(after)
        shared = [key for key in new if key in old]
        step_ms = median(row.phases.total_ms for profile in before for row in profile.step_rows)
        instances = {row.name for row in self._instances}
        own = [key for key in shared if key.module in instances and key[1:] == ("all", False)]
        # The larger half: tiny modules are mostly the profiler's own cost.
        own = sorted(own, key=lambda key: -median(old[key]))[: max(len(own) // 2, 5)]
        own = [key for key in own if median(old[key]) > 0]

        device = after[0].device
        old_pace = noise.pace([old[key] for key in own], sum(profile.steps for profile in before), device)
        new_pace = noise.pace([new[key] for key in own], sum(profile.steps for profile in after), device)
        # A module too small to matter even in its slowest step need not be looked at.
        large = [key for key in shared if max(new[key]) >= noise.MIN_SHARE_OF_STEP * step_ms]
        series = {key: (_steady(old[key], old_pace), _steady(new[key], new_pace)) for key in (*own, *large)}
        ratios = [median(series[key][1]) / median(series[key][0]) for key in own]
        drift = noise.allowed_drift(ratios, max(old_pace.spread, new_pace.spread), device)
        significant = noise.significant_increases(series, device, step_ms, drift)

        # The step's quantities are taken as they were, so all of the machine's drift is in them. Python
        # between the operators suffers about twice as much from it as the modules do.
        self.drift = noise.allowed_drift(
            [median(new[key]) / median(old[key]) for key in own],
            max(old_pace.spread, new_pace.spread),
            device,
        )
        step_series = _step_series(before, after)
        significant |= noise.significant_increases(step_series, device, step_ms, self.drift**2)
        changes = {
            key: Change(
                **key._asdict(),
                before_ms=median(old_samples),
                after_ms=median(new_samples),
                significant=key in significant,
            )
            for key, (old_samples, new_samples) in (series | step_series).items()
            if key in significant or key.module is None
        }
        self.step = [change for change in changes.values() if change.module is None]
        self.modules = [change for change in changes.values() if change.module is not None]

    def culprits(self, changes: Iterable[Change] | None = None) -> list[Change]:
        """Leave out every slowdown that another explains better. The largest comes first."""
        by_module: dict[str, list[Change]] = defaultdict(list)
        for change in self.modules if changes is None else changes:
            by_module[change.module or ROOT].append(change)
        named = {name: _most_telling(found) for name, found in by_module.items()}
        explained = self._explained_by_children(self._instances, named)
        explained |= self._explained_by_children(self._folded, named)
        members: dict[str, list[str]] = defaultdict(list)
        for row in self._instances:
            if row.name != row.group and row.name in named:
                members[row.group].append(row.name)
        for group, names in members.items():
            if group in named:
                largest = max(named[name].increase_ms for name in names)
                explained.update([group] if largest >= _EXPLAINS * named[group].increase_ms else names)
        kept = [change for name, change in named.items() if name not in explained]
        return sorted(kept, key=lambda change: -change.increase_ms)

    @staticmethod
    def _explained_by_children(tree: Sequence[ModuleRow], named: dict[str, Change]) -> set[str]:
        explained = set()
        below: dict[str | None, float] = defaultdict(float)
        for row in reversed(tree):
            increase = below[row.name]
            if change := named.get(row.name):
                if change.with_children and increase >= _EXPLAINS * change.increase_ms:
                    explained.add(row.name)
                increase = change.increase_ms + (0 if change.with_children else increase)
            below[row.parent] += increase
        return explained


def _most_telling(changes: list[Change]) -> Change:
    """Of a module's slowdowns: its own time before its children's, and one phase if only one is slower."""
    largest = max(change.increase_ms for change in changes)
    own = [change for change in changes if not change.with_children]
    if not any(change.increase_ms >= _EXPLAINS * largest for change in own):
        own = [change for change in changes if change.with_children]
    widest = max(own, key=lambda change: (change.quantity == "all", change.increase_ms))
    phases = [change for change in own if change.quantity != "all"]
    return (
        phases[0] if len(phases) == 1 and phases[0].increase_ms >= _EXPLAINS * widest.increase_ms else widest
    )


def _steady(samples: list[float], pace: noise.Pace) -> list[float]:
    return [value / factor for value, factor in zip(samples, pace.factors, strict=True)]


def _step_series(
    before: Sequence[ProfileData], after: Sequence[ProfileData]
) -> dict[_Key, tuple[list[float], list[float]]]:
    profiles = [*before, *after]
    # Profiled steps are slower, so never mix the two kinds.
    if not all(profile.clock and profile.clock.steps >= _MIN_CLOCK_STEPS for profile in profiles):
        before, after = ([replace(profile, clock=None) for profile in side] for side in (before, after))
    series = {}
    for quantity in STEP_QUANTITIES:
        old, new = ([ms for each in side for ms in step_samples(each, quantity)] for side in (before, after))
        if old and new:
            series[_Key(None, quantity)] = (old, new)
    return series


def _module_series(profiles: Sequence[ProfileData]) -> dict[_Key, list[float]]:
    """Every step of every window, for each module that is in all of them."""
    series: dict[_Key, list[float]] = defaultdict(list)
    for profile in profiles:
        window = _tree_series(fold(profile.modules)) | _tree_series(profile.modules)
        for key, samples in window.items():
            series[key] += _every_step(samples, profile.step_rows)
    steps = sum(profile.steps for profile in profiles)
    return {key: samples for key, samples in series.items() if len(samples) == steps}


def _tree_series(rows: Sequence[ModuleRow]) -> dict[_Key, list[float]]:
    series: dict[_Key, list[float]] = {}
    below: dict[tuple[str | None, str], list[float]] = {}
    for row in reversed(rows):
        forward, backward = list(row.forward_by_step_ms), list(row.backward_by_step_ms)
        for phase, samples in (
            ("forward", forward),
            ("backward", backward),
            ("all", _add(forward, backward)),
        ):
            series[_Key(row.name, phase)] = total = samples
            if (row.name, phase) in below:
                series[_Key(row.name, phase, True)] = total = _add(samples, below[row.name, phase])
            siblings = below.get((row.parent, phase))
            below[row.parent, phase] = _add(siblings, total) if siblings else total
    return series


def _add(left: list[float], right: list[float]) -> list[float]:
    return [a + b for a, b in zip(left, right, strict=True)]
