"""Two profiles side by side, and the JSON that this is written as (docs/formats.md)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from lt_modprof.errors import InputError
from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.schema import Device, ModuleRow, Phase, ProfileData, Times
from lt_modprof.regression.changes import Change
from lt_modprof.regression.memory_diff import MemoryChange, compare_memory
from lt_modprof.regression.setting import differences, setting_of

if TYPE_CHECKING:
    from lt_modprof.regression.comparison import Comparison

COMPARISON_VERSION = 2
_OPERATORS_SHOWN = 3
_MODULE_PHASES: tuple[Phase, ...] = ("forward", "backward", "recompute")

DiffVerdict = Literal["slower", "inconclusive", "not slower"]
# "moved": time went between the module and its children, so only their sum can be compared.
ModuleVerdict = Literal["slower", "faster", "unclear", "moved", "same"]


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
    verdict: ModuleVerdict  # on its own time
    operators: tuple[OperatorDiff, ...]  # those that changed most in the same direction

    @property
    def change_ms(self) -> float:
        return (self.after.self_ms if self.after else 0) - (self.before.self_ms if self.before else 0)


class DiffData(Struct, frozen=True, kw_only=True):
    schema_version: int = COMPARISON_VERSION
    device: Device
    verdict: DiffVerdict
    regressions: tuple[Change, ...]  # significant slowdowns: modules, then the step's quantities
    improvements: tuple[Change, ...]
    unclear: tuple[Change, ...]  # large increases that may be noise
    doubts: tuple[str, ...]  # why a slowdown may have gone unseen
    step: tuple[Change, ...]
    modules: tuple[ModuleDiff, ...]  # folded, largest change first
    instances: tuple[ModuleDiff, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    caveats: tuple[str, ...]
    memory: tuple[MemoryChange, ...] = ()  # has no part in the verdict


def compare(before: ProfileData, after: ProfileData) -> DiffData:
    return compare_and_adjust(before, after)[0]


def compare_and_adjust(before: ProfileData, after: ProfileData) -> tuple[DiffData, ProfileData, ProfileData]:
    """Also both profiles, with the modules' times that the comparison is made of."""
    from lt_modprof.regression.comparison import Comparison  # reports do without numpy

    if before.device != after.device:
        raise InputError(f"cannot compare {before.device.upper()} time with {after.device.upper()} time")
    comparison = Comparison([before], after)
    conditions = comparison.conditions
    before, after = _adjusted(before, comparison, side=0), _adjusted(after, comparison, side=1)
    verdicts: dict[str | None, ModuleVerdict] = dict.fromkeys(comparison.moved, "moved")
    for verdict in ("unclear", "faster", "slower"):
        verdicts |= {each.module: verdict for each in comparison.changes[verdict] if not each.with_children}
    regressions = comparison.named("slower")
    unclear = comparison.named("unclear")
    doubts = [*conditions.doubts, *conditions.unsettled]
    if unclear and not doubts and not regressions:
        doubts.append(
            f"With {before.steps} and {after.steps} steps, the increase is within the noise. "
            "Record more steps with `active`."
        )
    improvements = comparison.named("faster")
    notes = list(conditions.notes)
    if doubts and not regressions and not conditions.doubts and _is_clear_gain(comparison):
        doubts = []
        notes += conditions.unsettled
    unknown = [f"A side does not record {' or '.join(conditions.unknowns)}."] if conditions.unknowns else []
    instances = _module_diffs(before, after, before.modules, after.modules, verdicts, by_group=False)
    diff = DiffData(
        device=after.device,
        verdict=_verdict(regressions, doubts),
        regressions=tuple(regressions),
        improvements=tuple(improvements),
        unclear=tuple(unclear),
        doubts=tuple(doubts),
        step=tuple(comparison.step),
        modules=_module_diffs(
            before, after, fold(before.modules), fold(after.modules), verdicts, by_group=True
        ),
        instances=instances,
        added=tuple(row.name for row in instances if row.before is None),
        removed=tuple(row.name for row in instances if row.after is None),
        caveats=(*caveats(before, after), *notes, *unknown),
        memory=compare_memory(before, after),
    )
    return diff, before, after


def _is_clear_gain(comparison: "Comparison") -> bool:
    """Whether a speed-up outweighs all that may be slower, so that nothing hangs on the doubt."""
    unclear = comparison.named("unclear")
    in_modules = sum(change.increase_ms for change in unclear if change.module is not None)
    in_step = sum(change.increase_ms for change in unclear if change.module is None)
    # The earlier times are scaled up by this much, which may be the code's doing.
    by_pace = comparison.step_ms * max(1 - 1 / comparison.conditions.pace_factor, 0)
    gain = max((-change.increase_ms for change in comparison.named("faster")), default=0.0)
    # The gain is in these already, so it cannot make up for their growth.
    totals = [change for change in comparison.step if change.quantity in ("wall", "cuda")]
    is_step_shorter = all(-change.increase_ms > by_pace for change in totals)
    return is_step_shorter and gain > max(in_modules, in_step) + by_pace


def _verdict(regressions: Sequence[Change], doubts: Sequence[str]) -> DiffVerdict:
    if regressions:
        return "slower"
    return "inconclusive" if doubts else "not slower"


def _adjusted(profile: ProfileData, comparison: "Comparison", side: int) -> ProfileData:
    """With the comparison's self times. Operators, and times with children, are scaled to follow them."""
    factors: dict[tuple[str | None, Phase], float] = {}
    # The sums of self time below each module, by phase.
    old_below: dict[str | None, list[float]] = defaultdict(lambda: [0.0] * 3)
    new_below: dict[str | None, list[float]] = defaultdict(lambda: [0.0] * 3)
    rows = []
    for row in reversed(profile.modules):
        whole, old = astuple(row.times)[:3], astuple(row.times)[3:]
        forward_ms, backward_ms = comparison.self_ms[row.name][:, side].tolist()
        backward_factor = _ratio(backward_ms, row.times.self_backward_ms + row.times.self_recompute_ms)
        factors[row.name, "forward"] = _ratio(forward_ms, row.times.self_forward_ms)
        factors[row.name, "backward"] = factors[row.name, "recompute"] = backward_factor
        new, new_whole = [], []
        for index, phase in enumerate(_MODULE_PHASES):
            new.append(old[index] * factors[row.name, phase])
            old_sum = old_below[row.name][index] + old[index]
            new_sum = new_below[row.name][index] + new[index]
            old_below[row.parent][index] += old_sum
            new_below[row.parent][index] += new_sum
            new_whole.append(whole[index] * _ratio(new_sum, old_sum))
        times = Times(*(round(ms, 6) for ms in (*new_whole, *new)))
        rows.append(replace(row, cpu=times) if row.cuda is None else replace(row, cuda=times))
    field = f"{profile.device}_ms"
    operators = [
        replace(op, **{field: round(op.ms * factors.get((op.module, op.phase), 1), 6)})
        for op in profile.operators
    ]
    return replace(profile, modules=tuple(reversed(rows)), operators=tuple(operators))


def _ratio(new_ms: float, old_ms: float) -> float:
    return new_ms / old_ms if old_ms and abs(new_ms - old_ms) > 2e-6 else 1.0  # times are rounded to the ns


def caveats(before: ProfileData, after: ProfileData) -> tuple[str, ...]:
    """Differences in the setting that may explain a change, or hide one."""
    old, new = setting_of(before), setting_of(after)
    has_sizes = all(each.step_rows[0].batch for each in (before, after))  # which are allowed for
    if not has_sizes and before.run.batch_shape and after.run.batch_shape:
        old["batch shape"], new["batch shape"] = before.run.batch_shape, after.run.batch_shape
    notes = differences(old, new)
    old_names, new_names = ({row.name for row in each.modules} for each in (before, after))
    if len(old_names & new_names) < max(len(old_names), len(new_names)) / 2:
        notes.append("Most modules are on one side only, and those cannot be compared.")
    if before.run.cold or after.run.cold:
        notes.append("A cold first step was measured.")
    if before.steps == after.steps == 1:
        notes.append("With one step on each side, the noise is assumed and not measured.")
    return tuple(notes)


def _module_diffs(
    before: ProfileData,
    after: ProfileData,
    old_rows: Sequence[ModuleRow],
    new_rows: Sequence[ModuleRow],
    verdicts: dict[str | None, ModuleVerdict],
    by_group: bool,
) -> tuple[ModuleDiff, ...]:
    operators: dict[str | None, dict[tuple[str, Phase], list[float]]] = defaultdict(dict)
    if before.operators and after.operators:
        for side, profile in enumerate((before, after)):
            names: dict[str | None, str] = {
                row.name: row.group if by_group else row.name for row in profile.modules
            }
            for op in profile.operators:
                operators[names.get(op.module)].setdefault((op.name, op.phase), [0.0, 0.0])[side] += op.ms
    old, new = ({row.name: row for row in rows} for rows in (old_rows, new_rows))
    both = old.keys() & new.keys()
    diffs = []
    for name, row in (old | new).items():
        diff = ModuleDiff(
            name=name,
            type=row.type,
            parent=row.parent,
            before=old[name].times if name in old else None,
            after=new[name].times if name in new else None,
            significant=verdicts.get(name) in ("slower", "faster"),
            verdict=verdicts.get(name, "same"),
            operators=(),
        )
        moved = [OperatorDiff(*key, *times) for key, times in operators[name].items()]
        moved = [op for op in moved if (op.after_ms - op.before_ms) * diff.change_ms > 0]
        moved.sort(key=lambda op: -abs(op.after_ms - op.before_ms))
        diffs.append(replace(diff, operators=tuple(moved[:_OPERATORS_SHOWN])))
    return tuple(
        sorted(diffs, key=lambda diff: (diff.verdict == "moved" and diff.name in both, -abs(diff.change_ms)))
    )
