"""A series of runs as tables, with a row for each module or quantity and a column for each sample."""

from collections.abc import Iterator, Sequence

import numpy as np

from lt_modprof.regression.ancova import Array, Noise
from lt_modprof.regression.changes import CLOCKED, Key, StepQuantity
from lt_modprof.regression.compared_modules import ComparedModules
from lt_modprof.regression.comparison import MIN_MS
from lt_modprof.regression.history.run_levels import SampleTable, hiccups_in
from lt_modprof.regression.history.run_sample import HOST_TIMES, RECORDED, RunSample

MIN_SHARE_OF_STEP = 0.003  # less than for one pair, since many runs can tell more apart
_VALUES_AT_ONCE = 1_000_000  # a large model has many rows, of which few are worth keeping
_PHASES = ("forward", "backward")


class StepTables:
    def __init__(self, runs: Sequence[RunSample], noise: Noise) -> None:
        self._windows = windows = [window for run in runs for window in run.windows]
        self._runs = np.repeat(np.arange(len(runs)), [len(run.windows) for run in runs])
        self._starts = np.cumsum([0, *(len(window.weights) for window in windows)])
        outlines = list({id(window.outline): window.outline for window in windows}.values())
        self._tree = ComparedModules([*outlines, windows[-1].outline])
        places = {name: place for place, name in enumerate(self._tree.names)}
        self._places = {
            id(each): np.array([places[row.name] for row in each.modules], int) for each in outlines
        }
        # Work that one run holds too much or too little of can be compared in none of them.
        self.without_periodic_work = any(window.misses_repeat for window in windows) and not any(
            window.has_periodic_work.all() for window in windows
        )
        step_ms = np.concatenate([window.step_ms for window in windows], axis=1)
        total = RECORDED.index("cuda" if runs[0].measuring.device == "cuda" else "wall")
        self.least_ms = max(MIN_SHARE_OF_STEP * float(np.median(step_ms[total])), MIN_MS)  # that matters

        self.clocked = self._clocked()
        # Profiled steps are slower than the clock's, so the two kinds are never mixed.
        known = [name for row, name in enumerate(RECORDED) if not np.isnan(step_ms[row]).all()]
        unclocked = [name for name in known if Key(None, name) not in self.clocked.keys]

        def of_step(names: Sequence[StepQuantity]) -> tuple[list[Key], Array]:
            return [Key(None, name) for name in names], step_ms[[RECORDED.index(name) for name in names]]

        self.of_host = self._recorded(*of_step([name for name in unclocked if name in HOST_TIMES]))
        keys, ms = of_step([name for name in unclocked if name not in HOST_TIMES])
        module_keys, module_ms, hiccup_ms = self._large_modules(noise)
        ms[[key.quantity == "cuda" for key in keys]] -= hiccup_ms
        self.of_device = self._recorded(module_keys + keys, np.concatenate([module_ms, ms]))

    def _clocked(self) -> SampleTable:
        """With a column for each window, and the quantities that most of them have."""
        ms = np.array([window.clock_ms for window in self._windows]).T
        kept = np.flatnonzero(np.isnan(ms).mean(axis=1) <= 0.5)
        return SampleTable(
            keys=[Key(None, CLOCKED[row]) for row in kept],
            ms=ms[kept],
            runs=self._runs,
            weights=np.ones(len(self._windows)),
            sizes=np.array([[window.clock_size for window in self._windows]]),
            is_special=np.zeros(len(self._windows), bool),
            sets_pace=np.zeros(len(kept), bool),
        )

    def _recorded(self, keys: list[Key], ms: Array) -> SampleTable:
        """With a column for each recorded step."""
        windows = self._windows
        weights = np.concatenate([window.weights for window in windows])
        periodic = np.concatenate([window.has_periodic_work for window in windows])
        groups = {row.group for row in windows[-1].outline.modules}
        sets_pace = [
            key.module in groups and key.quantity in _PHASES and not key.with_children for key in keys
        ]
        return SampleTable(
            keys=keys,
            ms=ms,
            runs=np.repeat(self._runs, np.diff(self._starts)),
            weights=weights * ~(periodic & self.without_periodic_work),
            sizes=np.concatenate([window.sizes for window in windows], axis=1),
            is_special=np.concatenate([window.is_special for window in windows]),
            sets_pace=np.array(sets_pace, bool),
        )

    def _large_modules(self, noise: Noise) -> tuple[list[Key], Array, Array]:
        """Also each step's hiccups. They are taken out first: in a sum they would pass for a small change."""
        peaks = np.zeros((len(self._tree.names), 2, 1))
        for _, self_ms in self._self_times():
            peaks = np.fmax(peaks, np.fmax.reduce(self_ms, axis=2, keepdims=True))
        modules, phases, _ = np.nonzero(peaks >= self.least_ms)
        own = np.concatenate([self_ms[modules, phases] for _, self_ms in self._self_times()], axis=1)
        own_keys = [
            Key(self._tree.names[module], _PHASES[phase])
            for module, phase in zip(modules, phases, strict=True)
        ]
        hiccups = hiccups_in(self._recorded(own_keys, own), noise)

        keys, sums_of_peaks = self._tree.series(peaks)
        kept = np.flatnonzero(sums_of_peaks[:, 0] >= self.least_ms)
        tables = []
        for columns, self_ms in self._self_times():
            self_ms[modules, phases] -= hiccups[:, columns]
            tables.append(self._tree.series(self_ms)[1][kept])
        ms = np.concatenate(tables, axis=1)
        run_starts = self._starts[np.flatnonzero(np.diff(self._runs, prepend=-1))]
        means = np.add.reduceat(ms, run_starts, axis=1) / np.diff(run_starts, append=ms.shape[1])
        large = np.flatnonzero((means >= self.least_ms).any(axis=1))
        return [keys[kept[row]] for row in large], ms[large], hiccups.sum(axis=0)

    def _self_times(self) -> Iterator[tuple[slice, Array]]:
        """By module, phase and step, for some windows at a time. A module that did not run took no time."""
        starts, count = self._starts, len(self._windows)
        size = max(_VALUES_AT_ONCE // (2 * max(len(self._tree.names), 1) * int(np.diff(starts).max())), 1)
        for first in range(0, count, size):
            end = min(first + size, count)
            table = np.zeros((len(self._tree.names), 2, starts[end] - starts[first]))
            for place in range(first, end):
                window, start = self._windows[place], starts[place] - starts[first]
                table[self._places[id(window.outline)], :, start : start + len(window.weights)] = (
                    window.self_ms
                )
            yield slice(starts[first], starts[end]), table
