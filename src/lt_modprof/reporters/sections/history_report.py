"""What is said of many runs in a row."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from shlex import join
from typing import NamedTuple

from lt_modprof.profiles.origin import commit_label
from lt_modprof.regression.changes import Key
from lt_modprof.regression.history.history_data import Curve, HistoryChange, HistoryData, HistoryRun
from lt_modprof.regression.setting import COMMIT
from lt_modprof.reporters.sections.blocks import (
    BULLET,
    Caption,
    Paragraph,
    Report,
    Section,
    Table,
    paragraphs,
    report_of,
    table_of,
    without_empty_columns,
)
from lt_modprof.reporters.sections.diff_report import percent_change
from lt_modprof.reporters.sections.values import DEVICE_NAMES, clipped, listed, ms

_TURNS, _ROWS = 3, 10
# How many turns, rows of runs, and remarks of each kind a summary has, as it gets shorter.
_ROOM = ((_TURNS, _ROWS, 4), (_TURNS, 6, 3), (2, 5, 2), (1, 4, 1))
_MODULES_NAMED = 2
_TABLE_WIDTH = 100
_NAME_LENGTH = 28
_VISIBLE_PACE = 0.02


class Turn(NamedTuple):
    """The changes that begin in one run."""

    changes: tuple[HistoryChange, ...]
    series: int

    @property
    def first(self) -> HistoryChange:
        return self.changes[0]


class HistorySections:
    def __init__(self, history: HistoryData) -> None:
        self._history = history
        self._runs = {run.path: run for run in history.runs}
        self.names = _short_names([run.path for run in history.runs])
        self.turns = [
            Turn(tuple(changes), self._runs[path].series)
            for (path, _), changes in groupby(history.changes, lambda change: (change.run, change.until))
        ]

    def summaries(self, top_k: int) -> Iterator[Report]:
        """Ever shorter ones, for a renderer to take the first that fits. `top_k` is the table's rows."""
        extra = max(top_k - _ROWS, 0)
        for turns, rows, remarks in _ROOM:
            yield report_of(
                self.verdict(turns + extra),
                self.run_table(self._main_series(), min(rows + extra, top_k)),
                self.remarks(remarks + extra, remarks + extra),
                tuple(
                    Caption(f"Compare: {_diff_command(turn.first)}")
                    for turn in self._largest_turns(turns + extra)
                ),
            )

    def details(self, top_k: int) -> Report:
        count = len(self._history.series)
        return report_of(
            *(self.comparison(turn) for turn in self._largest_turns(top_k)),
            *(self.run_table(number, 3 * top_k) for number in range(count)),
            self.remarks(count, len(self._history.skipped)),
        )

    def verdict(self, most_turns: int = _TURNS) -> Section:
        history = self._history
        count = _count(len(history.runs), "run")
        limits = []
        if len(history.series) > 1:  # the largest change of all may lie between two of them
            limits.append(f"{len(history.series):,} series, each judged alone")
        if history.skipped:
            limits.append(f"{_count(len(history.skipped), 'path')} skipped")
        if limits:
            count += f" ({'; '.join(limits)})"
        if not self.turns:
            doubts = [doubt for series in history.series for doubt in series.doubts]
            if history.verdict == "inconclusive":
                return paragraphs([" ".join([f"Inconclusive: no change is seen in {count}.", *doubts[:2]])])
            return paragraphs([f"No significant change in {count}."])
        shown = self._largest_turns(most_turns)
        opening = f"{_count(len(self.turns), 'change')} in {count}"
        opening += ":" if len(shown) == len(self.turns) else ". The largest:"
        return (Paragraph(opening), *paragraphs(map(self.sentence, shown), BULLET))

    def sentence(self, turn: Turn) -> str:
        modules = [change for change in turn.changes if change.module is not None]
        step = [change for change in turn.changes if change.module is None]
        named = [_with_cause(change) for change in modules[:_MODULES_NAMED]]
        if len(modules) > _MODULES_NAMED:
            named.append(f"{len(modules) - _MODULES_NAMED} more changed")
        named += map(_with_cause, step[: 1 if modules else 3])
        setting = [each for each in turn.first.also_changed if not each.startswith(f"The {COMMIT} ")]
        return " ".join([f"{self.title(turn)}: {'; '.join(named)}.", *self._doubt_of_place(turn), *setting])

    def title(self, turn: Turn) -> str:
        first = turn.first
        if first.until:
            return f"Creeping from {self._run(first.run)} to {self._run(first.until)}"
        return f"Since {self._run(first.run, self._runs[first.previous_run])}"

    def comparison(self, turn: Turn) -> Section:
        """Of all runs on each side."""
        first = turn.first
        rows = []
        for change in turn.changes:
            rows.append([_subject(change.key), *_figures(change.before_ms, change.after_ms)])
            for op in change.operators:
                rows.append([f"in {op.name} ({op.phase})", *_figures(op.before_ms, op.after_ms)])
        sides = f"{_count(first.runs_before, 'run')} before and {first.runs_after} after"
        return (
            Caption(f"{self.title(turn)}: {self._unit(turn.series)}, over {sides}"),
            table_of(["what changed", "before", "after", "change"], rows),
            *paragraphs([*self._doubt_of_place(turn), *first.also_changed]),
            Caption(f"The two runs alone: {_diff_command(first)}"),
        )

    def runs_of(self, series: int) -> list[HistoryRun]:
        return [run for run in self._history.runs if run.series == series]

    def heading(self, series: int) -> str:
        return f"{self._history.series[series].name}: {self._unit(series)}"

    def run_table(self, number: int, most_rows: int) -> Section:
        series, runs = self._history.series[number], self.runs_of(number)
        marks = {turn.first.run: "!" for turn in self.turns}
        has_pace = any(abs(pace - 1) >= _VISIBLE_PACE for pace in series.pace)
        columns = ["run", "started (UTC)", "commit", "pace", *map(_column, series.curves), ""]
        rows, shown = [], -1
        for place in self._rows_to_show(runs, most_rows):
            run = runs[place]
            if place > shown + 1:
                rows.append([f"({place - shown - 1:,} more)", *[""] * (len(columns) - 1)])
            shown = place
            facts = [clipped(self.names[run.path], _NAME_LENGTH), start_of(run), commit_of(run)]
            times = [ms(curve.ms[place]) for curve in series.curves]
            rows.append(
                [*facts, f"{series.pace[place]:.2f}" if has_pace else "", *times, marks.get(run.path, "")]
            )
        table = without_empty_columns(table_of(columns, rows, text_columns=3, note_columns=1))
        return Caption(self.heading(number)), _within_width(table)

    def remarks(self, most_series: int, most_skipped: int) -> Section:
        history, found = self._history, []
        if len(history.series) > 1:
            found.append(
                f"The runs form {len(history.series)} series, which cannot be compared with each other:"
            )
        lines = [
            f"{series.name}: {listed([self.names[run.path] for run in self.runs_of(number)], 3)}"
            for number, series in enumerate(history.series[:most_series] if found else ())
        ]
        doubts = [doubt for series in history.series for doubt in series.doubts]
        unsaid = doubts[2:] if history.verdict == "inconclusive" else doubts
        notes = dict.fromkeys(note for series in history.series for note in series.notes)
        skipped = [f"Skipped {each.path}: {each.reason}." for each in history.skipped[:most_skipped]]
        if len(history.skipped) > most_skipped or len(history.series) > most_series:
            skipped.append("--format json lists all series, and all that was skipped.")
        others = paragraphs([*unsaid[:most_series], *list(notes)[:most_series], *skipped])
        return paragraphs(found) + paragraphs(lines, BULLET) + others

    def _main_series(self) -> int:
        """The first that has something to show."""
        changed = [turn.series for turn in self.turns]
        several = [number for number, series in enumerate(self._history.series) if len(series.pace) > 1]
        return min(changed or several or [0])

    def _largest_turns(self, count: int) -> list[Turn]:
        """In their order."""
        sizes = [max(abs(change.increase_ms) for change in turn.changes) for turn in self.turns]
        places = sorted(range(len(sizes)), key=lambda place: -sizes[place])[:count]
        return [self.turns[place] for place in sorted(places)]

    def _rows_to_show(self, runs: Sequence[HistoryRun], count: int) -> list[int]:
        places = {run.path: place for place, run in enumerate(runs)}
        wanted = [len(runs) - 1, 0]
        for turn in self._largest_turns(_TURNS):
            paths = turn.first.previous_run, turn.first.run, turn.first.until
            wanted += [places[path] for path in paths if path in places]
        wanted += reversed(range(len(runs)))
        return sorted(list(dict.fromkeys(wanted))[:count])

    def _unit(self, series: int) -> str:
        return (
            f"{DEVICE_NAMES[self._history.series[series].device]} ms per step, at the typical batch and pace"
        )

    def _run(self, path: str, previous: HistoryRun | None = None) -> str:
        run = self._runs[path]
        if run.commit is None:
            return f"run {self.names[path]}"
        if previous is None or previous.commit is None or (run.dirty and previous.commit == run.commit):
            return f"run {self.names[path]} (commit {commit_of(run)})"
        if commit_of(previous) == commit_of(run):
            return f"run {self.names[path]} (still commit {commit_of(run)})"
        return f"run {self.names[path]} (commit {commit_of(run)}, after {commit_of(previous)})"

    def _doubt_of_place(self, turn: Turn) -> list[str]:
        others = [self.names[path] for path in turn.first.could_be]
        return [f"The first may also have been {listed(others, 4)}."] if others else []


def commit_of(run: HistoryRun) -> str:
    return commit_label(run.commit, run.dirty) or ""


def start_of(run: HistoryRun) -> str:
    return (run.started or "")[:16].replace("T", " ")


def curve_name(curve: Curve) -> str:
    return _subject(curve.key)


def _subject(key: Key) -> str:
    return f"{key.subject} with children" if key.with_children else key.subject


def _column(curve: Curve) -> str:
    if curve.module is None:
        return {"wall": "step", "cuda": "kernels"}.get(curve.quantity, curve.quantity.replace("_", " "))
    return clipped(curve_name(curve), _NAME_LENGTH)


def _within_width(table: Table) -> Table:
    """Drops the last columns of times, but keeps those of the step and of one more."""
    widths = [
        max(len(name) + 2, *(len(row[place]) for row in table.rows)) + 2
        for place, name in enumerate(table.columns)
    ]
    kept = list(range(len(widths)))
    while sum(widths[place] for place in kept) > _TABLE_WIDTH + 2:
        last = len(kept) - table.note_columns - 1
        if all(
            table.columns[place] in ("pace", "step", "kernels") for place in kept[table.text_columns : last]
        ):
            break
        del kept[last]
    rows = ([row[place] for place in kept] for row in table.rows)
    return table_of([table.columns[place] for place in kept], rows, table.text_columns, table.note_columns)


def _with_cause(change: HistoryChange) -> str:
    for op in change.operators[:1]:
        if change.before_ms and change.after_ms and (op.after_ms - op.before_ms) / change.increase_ms > 0.5:
            return f"{change}, mostly in {op.name}"
    return str(change)


def _figures(before_ms: float, after_ms: float) -> list[str]:
    return [ms(before_ms), ms(after_ms), percent_change(before_ms, after_ms)]


def _diff_command(change: HistoryChange) -> str:
    return join(["lt-modprof", "diff", change.previous_run, change.until or change.run])


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _short_names(paths: Sequence[str]) -> dict[str, str]:
    """Without the folders that all paths begin or end with."""
    parts = [path.rstrip("/" + os.sep).replace(os.sep, "/").split("/") for path in paths]
    for end in (0, -1):
        while len(paths) > 1 and all(len(each) > 1 and each[end] == parts[0][end] for each in parts):
            for each in parts:
                del each[end]
    return {path: "/".join(each) for path, each in zip(paths, parts, strict=True)}
