"""What a history holds: frozen data, and the JSON it is written as (docs/formats.md)."""

from typing import Literal

from msgspec import Struct

from lt_modprof.profiles.schema import Device
from lt_modprof.regression.changes import Change, Key
from lt_modprof.regression.diff import OperatorDiff

HISTORY_VERSION = 1
HistoryVerdict = Literal["changed", "inconclusive", "unchanged"]


class HistoryRun(Struct, frozen=True, kw_only=True):
    path: str  # differs from every other run's
    commit: str | None
    dirty: bool | None
    started: str | None
    series: int  # its index
    windows: int  # that were used
    setting: dict[str, str]


class Curve(Struct, frozen=True, kw_only=True):
    """A module's self time or, with `module` None, a quantity of the step."""

    module: str | None
    quantity: str
    with_children: bool = False
    ms: tuple[float | None, ...]  # for each run of its series, at the typical batch and pace

    @property
    def key(self) -> Key:
        return Key(self.module, self.quantity, self.with_children)


class RunSeries(Struct, frozen=True, kw_only=True):
    """Runs that can be compared."""

    name: str  # what it is of, and what sets it apart from the others
    device: Device
    pace: tuple[float, ...]  # by run: the factor by which the machine slowed all modules
    curves: tuple[Curve, ...]  # the step's wall time first
    doubts: tuple[str, ...] = ()  # why a change may have gone unseen
    notes: tuple[str, ...] = ()


class HistoryChange(Change, frozen=True, kw_only=True):
    """Its times are over all runs on each side, up to its next change."""

    run: str  # the first that shows it
    commit: str | None
    previous_run: str
    until: str | None = None  # for a creep, the run in which it had its whole size
    could_be: tuple[str, ...] = ()  # other runs that may have been the first
    runs_before: int
    runs_after: int
    operators: tuple[OperatorDiff, ...] = ()  # those that changed most in the same direction
    also_changed: tuple[str, ...] = ()  # in the setting


class Skipped(Struct, frozen=True):
    path: str
    reason: str


class HistoryData(Struct, frozen=True, kw_only=True):
    schema_version: int = HISTORY_VERSION
    verdict: HistoryVerdict
    runs: tuple[HistoryRun, ...]  # oldest first
    changes: tuple[HistoryChange, ...]  # oldest first. Within a run: modules by size, then the step
    series: tuple[RunSeries, ...]
    skipped: tuple[Skipped, ...] = ()
