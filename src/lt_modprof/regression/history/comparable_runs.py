"""Sorts runs into series, within each of which times can be compared."""

from collections.abc import Sequence
from math import exp, inf, log

import numpy as np

from lt_modprof.profiles.schema import ROOT, ModuleRow, ProfileData
from lt_modprof.regression.conditions import SIZE_MARGIN
from lt_modprof.regression.history.run_sample import RunSample

_SIZE, _LENGTH = 0, 1


def comparable_series(runs: Sequence[RunSample]) -> list[list[RunSample]]:
    """Each keeps the order of `runs`. The series with the newest run comes first."""
    groups: list[list[RunSample]] = []
    for run in runs:
        for group in groups:
            last = group[-1]
            if last.measuring == run.measuring and _is_one_model(_model(last), _model(run)):
                group.append(run)
                break
        else:
            groups.append([run])
    for axis in (_SIZE, _LENGTH):
        groups = [part for group in groups for part in _by_size(group, axis)]
    places = {id(run): place for place, run in enumerate(runs)}
    return sorted(groups, key=lambda group: -places[id(group[-1])])


def series_names(series: Sequence[Sequence[RunSample]]) -> list[str]:
    """The model and the device, and whatever else tells two series apart."""
    facts = [_facts(runs) for runs in series]
    names = []
    for own in facts:
        rivals = [other for other in facts if other[0] == own[0]]
        telling = [fact for place, fact in enumerate(own) if any(each[place] != fact for each in rivals)]
        names.append(", ".join(filter(None, [own[0], *telling])))
    return names


def _model(run: RunSample) -> ProfileData:
    return run.windows[-1].outline


def _is_one_model(one: ProfileData, other: ProfileData) -> bool:
    """Most modules are on both sides, and most weights have their size."""
    if one is other:
        return True
    unsplit = unsplit_modules(one) | unsplit_modules(other)
    sides = [_outside_of(unsplit, each.modules) for each in (one, other)]
    old, new = ({(row.name, row.type): row.parameters for row in rows} for rows in sides)
    shared = old.keys() & new.keys()
    if len(shared) < max(len(old), len(new)) / 2:
        return False
    parents = {row.parent for row in sides[0]}
    sized = [key for key in shared if old[key] and new[key] and key[0] not in parents]
    return sum(old[key] != new[key] for key in sized) <= len(sized) / 2


def unsplit_modules(profile: ProfileData) -> set[str]:
    """Compiled modules whose children have no rows. They are still the same model."""
    return {row.name for row in profile.modules if row.compiled} - {row.parent for row in profile.modules}


def _outside_of(names: set[str], modules: Sequence[ModuleRow]) -> list[ModuleRow]:
    holders: set[str | None] = set(names)
    for row in modules:  # parents first
        if row.parent in holders:
            holders.add(row.name)
    return [row for row in modules if row.parent not in holders]


def _span(run: RunSample, axis: int) -> tuple[float, float] | None:
    logs = np.concatenate([window.sizes[axis] for window in run.windows])
    known = logs[~np.isnan(logs)]
    return (float(known.min()), float(known.max())) if len(known) else None


def _by_size(runs: list[RunSample], axis: int) -> list[list[RunSample]]:
    """No time is predicted across a gap in the sizes. Runs of unknown size join the next that has one."""
    spans = {place: span for place, run in enumerate(runs) if (span := _span(run, axis))}
    part_of: dict[int, int] = {}
    count, reach = 0, -inf
    for place in sorted(spans, key=spans.__getitem__):
        least, most = spans[place]
        if least > reach + log(SIZE_MARGIN):
            count += 1
        reach = max(reach, most)
        part_of[place] = count - 1
    if count < 2:
        return [runs]
    parts: list[list[RunSample]] = [[] for _ in range(count)]
    part = part_of[max(part_of)]
    for place in reversed(range(len(runs))):
        part = part_of.get(place, part)
        parts[part].insert(0, runs[place])
    return parts


def _facts(runs: Sequence[RunSample]) -> list[str]:
    measuring, modules = runs[-1].measuring, _model(runs[-1]).modules
    root = next((row for row in modules if row.name == ROOT), None)
    device = measuring.gpu or ("a GPU" if measuring.device == "cuda" else "the CPU")
    return [
        f"{root.type if root else 'Trace'} on {device}",
        f"{len(modules):,} modules",
        f"{root.parameters:,} parameters" if root and root.parameters else "",
        _size_fact(runs, _SIZE, "batches of {} elements"),
        _size_fact(runs, _LENGTH, "samples of {} elements"),
        "with force_eager" if measuring.eager else "",
        "cold first steps" if measuring.cold else "",
        f"recorded with {' and '.join(measuring.extras)}" if measuring.extras else "",
    ]


def _size_fact(runs: Sequence[RunSample], axis: int, sentence: str) -> str:
    spans = [span for run in runs if (span := _span(run, axis))]
    if not spans:
        return ""
    least = f"{exp(min(span[0] for span in spans)):,.0f}"
    most = f"{exp(max(span[1] for span in spans)):,.0f}"
    return sentence.format(least if least == most else f"{least} to {most}")
