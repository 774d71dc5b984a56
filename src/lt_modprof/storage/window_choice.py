"""Which window stands for a folder, and what the reader must be told of the others."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from lt_modprof.errors import InputError
from lt_modprof.profiles.schema import Stage
from lt_modprof.redaction import without_secrets
from lt_modprof.storage.layout import StoredWindow

_Result = TypeVar("_Result")
_NAMED = 3


@dataclass(frozen=True)
class WindowChoice:
    window: StoredWindow | None = None  # None where the path is a file
    failures: tuple[InputError, ...] = ()  # of what would have been taken first
    strays: tuple[str, ...] = ()  # newer files that are of none of our runs
    other_runs: str = ""  # a note

    @property
    def passed_over(self) -> list[str]:
        """As notes."""
        causes = [
            ("it cannot be read", list(map(str, self.failures))),
            ("it belongs to no run of lt_modprof", list(self.strays)),
        ]
        notes = []
        for cause, items in causes:
            notes += [f"A newer file is passed over, since {cause}: {item}" for item in items[:_NAMED]]
            if len(items) > _NAMED:
                notes[-1] += f" (and {len(items) - _NAMED:,} more)"
        return [without_secrets(note).removesuffix(".") + "." for note in notes]

    @property
    def notes(self) -> list[str]:
        return [*self.passed_over, self.other_runs] if self.other_runs else self.passed_over


def place(windows: Iterable[StoredWindow]) -> tuple[bool, bool, int]:
    """Of a run among others: ours come before other files, training before other stages, then the newest."""
    return min((not each.name, each.stage != "train", -each.stamp) for each in windows)


def read_newest(
    folder: str, windows: Sequence[StoredWindow], stage: Stage | None, read: Callable[[StoredWindow], _Result]
) -> tuple[_Result, WindowChoice]:
    """The newest window that `read` accepts, run by run. If there is none, it raises the first error."""
    pending = _in_order(folder, windows, stage)
    failures: list[InputError] = []
    while pending:
        window = pending.pop(0)
        try:
            result = read(window)
        except InputError as error:
            failures.append(error)
            # Another tool's folder holds all its windows together, so only that file is given up.
            others = tuple(each for each in window.recordings if error.path not in (each.trace, each.profile))
            if not window.name and 0 < len(others) < len(window.recordings):
                pending.insert(0, replace(window, recordings=others))
            continue
        strays = _newer_strays(window, windows)
        other_runs = _other_runs(folder, window, windows, is_newest=not failures)
        return result, WindowChoice(window, tuple(failures), strays, other_runs)
    raise failures[0]


def _in_order(folder: str, windows: Sequence[StoredWindow], stage: Stage | None) -> list[StoredWindow]:
    """All of one stage, since a window of another is no substitute."""
    if not windows:
        raise InputError(f"{folder}: it holds no traces or saved profiles")
    runs: dict[object, list[StoredWindow]] = {}
    for window in reversed(windows):
        if stage in (None, window.stage):
            runs.setdefault((window.run, bool(window.name)), []).append(window)
    if not runs:
        held = " and ".join(sorted({window.stage for window in windows}))
        raise InputError(f"{folder}: it holds no window of the stage {stage}, only of {held}")
    ordered = [window for run in sorted(runs.values(), key=place) for window in run]
    return [window for window in ordered if window.stage == ordered[0].stage]


def _newer_strays(chosen: StoredWindow, windows: Sequence[StoredWindow]) -> tuple[str, ...]:
    if not chosen.name:
        return ()
    loose = [each for window in reversed(windows) if not window.name for each in window.recordings]
    return tuple(each.path for each in loose if each.stamp > chosen.stamp)


def _other_runs(folder: str, chosen: StoredWindow, windows: Sequence[StoredWindow], is_newest: bool) -> str:
    alike = (each for each in windows if each.stage == chosen.stage and (each.name or not chosen.name))
    runs = {each.run for each in alike}
    if len(runs) < 2:
        return ""
    shares_its_folder = sum(run_folder == chosen.run_folder for run_folder, _ in runs) > 1
    name = chosen.recordings[0].folder if shares_its_folder else chosen.folder
    which = "the newest" if is_newest else "the newest that can be read"
    return without_secrets(
        f"{folder} holds {len(runs):,} runs, and this is of {which}: {name}. "
        f"Run lt-modprof history {shlex.quote(folder)} for all of them."
    )
