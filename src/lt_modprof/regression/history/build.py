"""From paths to a history."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import expm1

import numpy as np
from msgspec.structs import replace

from lt_modprof.collector import without_gc
from lt_modprof.errors import InputError
from lt_modprof.regression.changes import Change, Key
from lt_modprof.regression.comparison import MIN_UNCLEAR
from lt_modprof.regression.history.comparable_runs import comparable_series, series_names, unsplit_modules
from lt_modprof.regression.history.explanation import explain
from lt_modprof.regression.history.history_data import (
    Curve,
    HistoryChange,
    HistoryData,
    HistoryRun,
    HistoryVerdict,
    RunSeries,
    Skipped,
)
from lt_modprof.regression.history.paced_rows import PacedRows
from lt_modprof.regression.history.run_sample import RunSample, RunSampler
from lt_modprof.regression.history.stored_runs import RunReader
from lt_modprof.regression.history.turning_points import TurningPoints

_WALL = Key(None, "wall")
_RUNS_BEFORE = 5


def read_history(
    reader: RunReader, paths: Sequence[str], top_k: int, shown: Callable[[str], str]
) -> HistoryData:
    """`shown` hides what a path must not give away. Raises InputError if no run can be read."""
    with without_gc():
        runs = _samples(reader, paths, shown)
    skipped = [Skipped(shown(each.path), shown(each.reason)) for each in reader.skipped]
    if not runs:
        raise InputError(f"no run can be read: {skipped[0].path}: {skipped[0].reason}")
    return history_of(runs, top_k, skipped)


def _samples(reader: RunReader, paths: Sequence[str], shown: Callable[[str], str]) -> list[RunSample]:
    sampler, runs = RunSampler(), []
    uses: Counter[str] = Counter()  # two paths may differ only in what is hidden
    for path in paths:
        for run in reader.runs_in(path):
            name = shown(run.path)
            uses[name] += 1
            if uses[name] > 1:
                name = f"{name} ({uses[name]})"
            try:
                runs.append(sampler.sample(run._replace(path=name)))
            except InputError as error:
                reader.skip(run.path, error)
    return runs


def history_of(runs: Sequence[RunSample], top_k: int, skipped: Sequence[Skipped] = ()) -> HistoryData:
    runs = sorted(runs, key=lambda run: run.time_ns)
    groups = comparable_series(runs)
    series, changes = [], []
    for group, name in zip(groups, series_names(groups), strict=True):
        found = TurningPoints(group)
        own = [change for point in found.points for change in explain(point, group)]
        series.append(_series(name, group, found.rows, own, top_k))
        changes += own
    if len(groups[0]) == 1:
        series[0] = replace(
            series[0], doubts=(f"No other run can be compared with the newest, {runs[-1].path}.",)
        )
    places = {run.path: place for place, run in enumerate(runs)}
    numbers = {run.path: number for number, group in enumerate(groups) for run in group}
    return HistoryData(
        verdict=_verdict(changes, series),
        runs=tuple(_listed(run, numbers[run.path]) for run in runs),
        changes=tuple(sorted(changes, key=lambda change: places[change.run])),
        series=tuple(series),
        skipped=tuple(skipped),
    )


def _verdict(changes: Sequence[HistoryChange], series: Sequence[RunSeries]) -> HistoryVerdict:
    if changes:
        return "changed"
    return "inconclusive" if any(each.doubts for each in series) else "unchanged"


def _listed(run: RunSample, series: int) -> HistoryRun:
    return HistoryRun(
        path=run.path,
        commit=run.origin.commit,
        dirty=run.origin.dirty,
        started=run.origin.started,
        series=series,
        windows=len(run.windows),
        setting=run.setting,
    )


def _series(
    name: str, runs: Sequence[RunSample], rows: PacedRows, changes: Sequence[HistoryChange], top_k: int
) -> RunSeries:
    """It has curves for the step, for what changed the most, and for the costliest modules."""
    changed = [change.key for change in sorted(changes, key=lambda change: -abs(change.increase_ms))]
    groups = {row.group for row in runs[-1].windows[-1].outline.modules}
    modules = [key for key in rows.ms if key.module in groups and key == Key(key.module, "all")]
    modules.sort(key=lambda key: -np.nan_to_num(rows.ms[key]).sum())
    keys = [key for key in (_WALL, Key(None, "cuda")) if key in rows.ms]
    keys += [*list(dict.fromkeys(changed))[:top_k], *modules[:top_k]]
    hides_modules = np.array([bool(unsplit_modules(run.windows[-1].outline)) for run in runs])
    curves = []
    for key in dict.fromkeys(keys):
        times = np.where(hides_modules & (rows.ms[key] == 0), np.nan, rows.ms[key]).tolist()
        curves.append(
            Curve(**key._asdict(), ms=tuple(None if np.isnan(ms) else round(ms, 6) for ms in times))
        )
    return RunSeries(
        name=name,
        device=runs[0].measuring.device,
        pace=tuple(np.exp(rows.pace.logs).round(4).tolist()),
        curves=tuple(curves),
        doubts=tuple(_doubts(runs, rows, changes)),
        notes=tuple(_notes(runs, rows)),
    )


def _doubts(runs: Sequence[RunSample], rows: PacedRows, changes: Sequence[HistoryChange]) -> list[str]:
    if len(runs) == 1:
        return []
    doubts = []
    for shift in rows.pace.unsettled:
        doubts.append(
            f"From {runs[shift.transition.last_before + 1].path} on, all modules are "
            f"{abs(expm1(shift.size)):.0%} {'slower' if shift.size > 0 else 'faster'} alike, which on a CPU "
            "the machine can cause as well as the code."
        )
    newest = _standing_out(rows, len(runs) - 1)
    if newest and not any(change.run == runs[-1].path for change in changes):
        doubts.append(
            f"In the newest run, {newest}. A busy machine can cause that too: further runs will tell."
        )
    if busy := sum(any(window.wait_ms for window in run.windows) for run in runs):
        doubts.append(f"The machine was busy in {busy} of {len(runs)} runs, which count for less.")
    return doubts


def _standing_out(rows: PacedRows, place: int) -> Change | None:
    """The largest increase in this run that was put down to a passing spell."""
    changes = []
    for key, in_spell in rows.spells.items():
        earlier = rows.ms[key][:place][~in_spell[:place]][-_RUNS_BEFORE:]
        earlier = earlier[~np.isnan(earlier)]
        if in_spell[place] and len(earlier):
            before_ms, after_ms = float(np.median(earlier)), float(rows.ms[key][place])
            changes.append(Change(**key._asdict(), before_ms=before_ms, after_ms=after_ms, significant=False))
    large = [
        each
        for each in changes
        if each.increase_ms >= rows.least_ms(each.key) and each.increase_pct >= 100 * MIN_UNCLEAR
    ]
    return max(large, key=lambda each: (not each.with_children, each.increase_ms), default=None)


def _notes(runs: Sequence[RunSample], rows: PacedRows) -> list[str]:
    notes = []
    if unsized := sum(bool(np.isnan(run.windows[-1].sizes).any()) for run in runs):
        notes.append(f"{unsized} of {len(runs)} runs do not record the batches' sizes.")
    if rows.without_periodic_work:
        notes.append("Steps with periodic work are left out, since a run did not cover it evenly.")
    if _WALL in rows.ms and _WALL not in rows.clocked:
        notes.append("The wall time is of profiled steps, since too few others were timed.")
    return notes
