"""How far lost GPU records may have put each module's and each phase's time off."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import fsum
from typing import NamedTuple

from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.owners import Call
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.profiles.schema import Breakdown, Phase, ProfileData, Times, counts_as

_COLUMNS: dict[Phase, int] = {"forward": 0, "backward": 1, "recompute": 2}


class _Doubt(NamedTuple):
    ns: float  # a step
    phase: Phase
    calls: Sequence[Call | None]  # it may be any one's
    within: Call | None = None  # the time is known to be in this call, and only its place there is not


def with_doubts(attribution: Attribution, profile: ProfileData) -> ProfileData:
    if not attribution.on_gpu:
        return profile
    weights = attribution.steps.weights
    candidates = attribution.launched if attribution.lost.estimates else []
    estimates = [event for event in candidates if event.doubt_ns is not None]
    estimated: dict[str | None, float] = defaultdict(float)
    lost = list(_of_unknown_work(attribution))
    for event in estimates:
        weight, owner = weights[event.step], event.owner
        estimated[owner.module] += (event.end - event.start) * weight
        lost.append(_Doubt((event.doubt_ns or 0) * weight, owner.phase, [owner.call]))
    by_module = _by_module([*lost, *_of_unmatched_replays(attribution)])
    modules = tuple(
        replace(row, estimated_ms=to_ms(estimated[row.name]) or None, doubt=by_module.get(row.name))
        if row.name in estimated or row.name in by_module
        else row
        for row in profile.modules
    )
    totals = replace(
        profile.totals,
        estimated_cuda_ms=to_ms(fsum(estimated.values())),
        doubt=None if attribution.steps.is_cut_off else _by_phase(lost),
    )
    return replace(profile, modules=modules, totals=totals)


def _of_unknown_work(attribution: Attribution) -> Iterator[_Doubt]:
    for launch, ns in attribution.lost.unknown_ns.items():
        if launch.owner is not None:
            calls = [launch.owner.call, *attribution.graphs.calls_served_by(launch)]
            yield _Doubt(ns * attribution.steps.weights[launch.step], launch.owner.phase, calls)


def _of_unmatched_replays(attribution: Attribution) -> Iterator[_Doubt]:
    """Their time stays with the compiled region, so the modules inside lack it."""
    for launch, ns in attribution.graphs.unmatched_ns.items():
        calls = attribution.graphs.calls_served_by(launch)
        weight = attribution.steps.weights[launch.step]
        yield _Doubt(ns * weight, launch.owner.phase, calls, within=launch.owner.call)


def _by_module(doubts: list[_Doubt]) -> dict[str, Times]:
    columns: dict[str, list[float]] = defaultdict(lambda: [0.0] * 6)
    for doubt in doubts:
        if not doubt.ns or doubt.phase not in _COLUMNS:
            continue
        column = _COLUMNS[doubt.phase]
        calls = {call for call in doubt.calls if call is not None and call is not doubt.within}
        for module in {module for call in calls for module in _modules_around(call, doubt.within)}:
            columns[module][column] += doubt.ns
        for module in {call.module for call in calls}:
            columns[module][3 + column] += doubt.ns
    return {module: Times(*map(to_ms, times)) for module, times in columns.items()}


def _modules_around(call: Call | None, stop: Call | None) -> Iterator[str]:
    while call is not None and call is not stop:
        yield call.module
        call = call.above


def _by_phase(doubts: list[_Doubt]) -> Breakdown:
    by_phase: Counter[str] = Counter()
    for doubt in doubts:
        by_phase[counts_as(doubt.phase)] += round(doubt.ns)
    phases = ("forward", "backward", "optimizer", "communication", "data", "other")
    times = {f"{phase}_ms": to_ms(by_phase[phase]) for phase in phases}
    return Breakdown(total_ms=to_ms(by_phase.total()), **times)
