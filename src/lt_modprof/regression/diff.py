"""Two profiles side by side."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.analysis.folding import fold
from lt_modprof.errors import InputError
from lt_modprof.regression.changes import Change, Changes
from lt_modprof.regression.noise import MIN_INCREASE
from lt_modprof.schema import Device, ModuleRow, Phase, ProfileData, Times

_OPERATORS_SHOWN = 3


class OperatorDiff(Struct, frozen=True):
    name: str
    phase: Phase
    before_ms: float
    after_ms: float


class ModuleDiff(Struct, frozen=True, kw_only=True):
    """Mean times on the compared device. One side is None for an added or removed module."""

    name: str
    type: str
    parent: str | None
    before: Times | None
    after: Times | None
    significant: bool  # its own time changed by more than noise, either way
    operators: tuple[OperatorDiff, ...]  # those that changed most in the same direction

    @property
    def change_ms(self) -> float:
        return (self.after.self_ms if self.after else 0) - (self.before.self_ms if self.before else 0)


class DiffData(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    device: Device
    regressions: tuple[Change, ...]  # significant slowdowns: modules, then the step's quantities
    step: tuple[Change, ...]
    modules: tuple[ModuleDiff, ...]  # folded, largest change first
    instances: tuple[ModuleDiff, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    caveats: tuple[str, ...]


def compare(before: ProfileData, after: ProfileData) -> DiffData:
    if before.device != after.device:
        raise InputError(f"cannot compare {before.device.upper()} time with {after.device.upper()} time")
    slower, faster = Changes([before], [after]), Changes([after], [before])
    changed = {change.module for change in (*slower.modules, *faster.modules) if not change.with_children}
    improved = {change.quantity for change in faster.step if change.significant}
    instances = _module_diffs(before, after, before.modules, after.modules, changed, by_group=False)
    return DiffData(
        device=after.device,
        regressions=(*slower.culprits(), *(change for change in slower.step if change.significant)),
        step=tuple(replace(c, significant=c.significant or c.quantity in improved) for c in slower.step),
        modules=_module_diffs(
            before, after, fold(before.modules), fold(after.modules), changed, by_group=True
        ),
        instances=instances,
        added=tuple(row.name for row in instances if row.before is None),
        removed=tuple(row.name for row in instances if row.after is None),
        caveats=caveats(before, after) + _drift_caveat(slower.drift),
    )


def caveats(before: ProfileData, after: ProfileData) -> tuple[str, ...]:
    """Differences in the setting that may explain a change, or hide one."""
    facts: dict[str, tuple[object, object]] = {
        "GPU": (before.run.gpu, after.run.gpu),
        "torch version": (before.run.torch_version, after.run.torch_version),
        "batch shape": (before.run.batch_shape, after.run.batch_shape),
        "number of ranks": (before.run.world_size, after.run.world_size),
        "force_eager setting": (before.run.eager, after.run.eager),
    }
    if after.device == "cpu":
        old, new = (", ".join(each.run.extras) or "none" for each in (before, after))
        facts["set of recording options that slow the host"] = (old, new)
    notes = [
        f"The {what} differs: {pair[0]} before, {pair[1]} after."
        for what, pair in facts.items()
        if None not in pair and pair[0] != pair[1]
    ]
    old_names, new_names = ({row.name for row in each.modules} for each in (before, after))
    if len(old_names & new_names) < max(len(old_names), len(new_names)) / 2:
        notes.append("Most modules are on one side only, and those cannot be compared.")
    if before.run.cold or after.run.cold:
        notes.append("A cold first step was measured.")
    if before.steps == after.steps == 1:
        notes.append("With one step on each side, the noise is assumed and not measured.")
    return tuple(notes)


def _drift_caveat(drift: float) -> tuple[str, ...]:
    if drift < 1 + MIN_INCREASE:
        return ()
    return (
        f"All modules are {drift - 1:.0%} slower alike. The machine was unsteady, so that is put down to it.",
    )


def _module_diffs(
    before: ProfileData,
    after: ProfileData,
    old_rows: Sequence[ModuleRow],
    new_rows: Sequence[ModuleRow],
    changed: set[str | None],
    by_group: bool,
) -> tuple[ModuleDiff, ...]:
    operators: dict[str | None, dict[tuple[str, Phase], list[float]]] = defaultdict(dict)
    for side, profile in enumerate((before, after) if before.operators and after.operators else ()):
        names: dict[str | None, str] = {
            row.name: row.group if by_group else row.name for row in profile.modules
        }
        for op in profile.operators:
            operators[names.get(op.module)].setdefault((op.name, op.phase), [0.0, 0.0])[side] += op.ms
    old, new = ({row.name: row for row in rows} for rows in (old_rows, new_rows))
    diffs = []
    for name, row in (old | new).items():
        diff = ModuleDiff(
            name=name,
            type=row.type,
            parent=row.parent,
            before=old[name].times if name in old else None,
            after=new[name].times if name in new else None,
            significant=name in changed,
            operators=(),
        )
        moved = [OperatorDiff(*key, *times) for key, times in operators[name].items()]
        moved = [op for op in moved if (op.after_ms - op.before_ms) * diff.change_ms > 0]
        moved.sort(key=lambda op: -abs(op.after_ms - op.before_ms))
        diffs.append(replace(diff, operators=tuple(moved[:_OPERATORS_SHOWN])))
    return tuple(sorted(diffs, key=lambda diff: -abs(diff.change_ms)))
