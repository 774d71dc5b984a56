"""What a turning point is best named by, and the operators behind it. Only here are operators read."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import asdict

from lt_modprof.errors import InputError
from lt_modprof.profiles.schema import OperatorRow, Phase, ProfileData, counts_as
from lt_modprof.regression.changes import STEP_QUANTITIES, Change
from lt_modprof.regression.compared_modules import ComparedModules
from lt_modprof.regression.diff import OperatorDiff
from lt_modprof.regression.history.history_data import HistoryChange
from lt_modprof.regression.history.run_sample import RunSample
from lt_modprof.regression.history.turning_points import RowChange, TurningPoint
from lt_modprof.regression.setting import differences

_WINDOWS_READ = 3  # on each side, the nearest
_OPERATORS_SHOWN = 3


def explain(point: TurningPoint, runs: Sequence[RunSample]) -> list[HistoryChange]:
    last_before, first_after = point.transition
    span = next(iter(point.rows.values())).shift.span  # the clearest row's
    before = _nearest_windows(runs[min(span.start, last_before) : last_before + 1][::-1])
    after = _nearest_windows(runs[first_after : max(span.stop, first_after + 1)])
    previous, first = runs[last_before], runs[last_before + 1]
    return [
        HistoryChange(
            **asdict(change),
            run=first.path,
            commit=first.origin.commit,
            previous_run=previous.path,
            until=runs[first_after].path if point.transition.is_creep else None,
            could_be=tuple(runs[place].path for place in point.could_be),
            runs_before=max(last_before + 1 - shift.span.start, 0),
            runs_after=shift.span.stop - max(last_before + 1, shift.span.start),
            operators=_operators(change, before, after),
            also_changed=tuple(differences(previous.setting, runs[first_after].setting)),
        )
        for change, shift in _named(point, before[0], after[0])
    ]


def _nearest_windows(runs: Sequence[RunSample]) -> list[ProfileData]:
    windows = [window for run in runs[:_WINDOWS_READ] for window in run.windows]
    loaded = []
    for window in windows[:_WINDOWS_READ]:
        with suppress(InputError, OSError):  # only now are its operators looked at
            loaded.append(window.load_whole())
    return loaded or [windows[0].outline]


def _named(point: TurningPoint, before: ProfileData, after: ProfileData) -> list[RowChange]:
    """As `diff` does: the most specific modules, and then the step's quantities."""
    tree = ComparedModules([before, after])
    times = [{row.name: row.times.self_ms for row in side.modules} for side in (before, after)]
    moved = tree.moved(*(np.array([side.get(name, 0.0) for name in tree.names]) for side in times))
    changes = [row.change for row in point.rows.values()]
    modules = [each for each in changes if each.module is not None and tree.can_name(each.key, moved)]
    slower = tree.culprits(each for each in modules if each.increase_ms > 0)
    faster = tree.culprits(each for each in modules if each.increase_ms < 0)
    step = [each for each in changes if each.module is None]
    step.sort(key=lambda each: STEP_QUANTITIES.index(each.quantity))
    named = sorted([*slower, *faster], key=lambda each: -abs(each.increase_ms))
    return [point.rows[each.key] for each in (*named, *step)]


def _operators(
    change: Change, before: Sequence[ProfileData], after: Sequence[ProfileData]
) -> tuple[OperatorDiff, ...]:
    """Each side's shares of the time, applied to the change's figures, so that batch and pace drop out."""
    if not all(each.operators for each in (*before, *after)):
        return ()
    times: dict[tuple[str, Phase], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for side, (profiles, level_ms) in enumerate(((before, change.before_ms), (after, change.after_ms))):
        parts = [_parts(change, profile) for profile in profiles]
        whole_ms = sum(ms for ms, _ in parts)
        for _, operators in parts:
            for operator in operators:
                times[operator.name, operator.phase][side] += operator.ms * level_ms / (whole_ms or np.inf)
    found = [OperatorDiff(*key, round(old, 6), round(new, 6)) for key, (old, new) in times.items()]
    found = [each for each in found if (each.after_ms - each.before_ms) * change.increase_ms > 0]
    found.sort(key=lambda each: -abs(each.after_ms - each.before_ms))
    return tuple(found[:_OPERATORS_SHOWN])


def _parts(change: Change, profile: ProfileData) -> tuple[float, list[OperatorRow]]:
    """The time that the change is about, and its operators."""
    if change.module is None:
        if change.quantity not in ("optimizer", "communication", "other"):
            return 0.0, []
        own = [row for row in profile.operators if row.module is None and row.phase == change.quantity]
        return getattr(profile.phases, f"{change.quantity}_ms"), own
    names: set[str | None] = set()
    total_ms = 0.0
    for row in profile.modules:
        if change.module in (row.name, row.group) or (change.with_children and row.parent in names):
            names.add(row.name)
            forward_ms = row.times.self_forward_ms
            by_phase = {"forward": forward_ms, "backward": row.times.self_ms - forward_ms}
            total_ms += by_phase.get(change.quantity, row.times.self_ms)
    inside = [row for row in profile.operators if row.module in names]
    return total_ms, [row for row in inside if change.quantity in ("all", counts_as(row.phase))]
