"""One of several equal blocks is much slower than the rest, and not because it is given more to do."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from lt_modprof.analysis.findings.gain import Cause, gains
from lt_modprof.analysis.findings.larger_inputs import LargerInputs
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, ModuleRow, ProfileData, WhatIf

CODE = "outlier-instance"
MAX_REPLAYED = 4
MIN_BLOCKS = 3
MIN_RATIO = 1.5
MIN_SHARE = 0.03
_NOISE = 0.1  # of the excess
_ADVICE = "Compare their operators and input shapes with record_shapes=True and `lt-modprof report --module`."


class _Outlier(NamedTuple):
    module: str
    blocks: int
    ms: float
    usual_ms: float
    usual_on_host: float  # as a share of this block's time there
    needless_ms: float  # the part of its excess that no larger input can explain


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    outliers = [each for each in _outliers(profile) if each.needless_ms]
    for outlier in sorted(outliers, key=lambda each: -each.needless_ms)[:MAX_REPLAYED]:
        inside: set[str | None] = {outlier.module}
        for row in profile.modules:
            if row.parent in inside:
                inside.add(row.name)
        events = (event for event in evidence.attribution.launched if event.owner.module in inside)
        host = [(a, b - round((b - a) * outlier.usual_on_host)) for a, b in evidence.host.in_modules(inside)]
        fix = Fix(host=host, events=dict.fromkeys(events, 1 - outlier.needless_ms / outlier.ms))
        yield WhatIf(code=CODE, module=outlier.module, spent_ms=outlier.ms), fix


def find(profile: ProfileData) -> Iterator[Finding]:
    least = {what_if.module: gain for what_if, gain in gains(profile, CODE, up_to=False)}
    most = {what_if.module: gain for what_if, gain in gains(profile, CODE, up_to=True)}
    # With the block mended the host may set the pace, and a clock that follows the GPU cannot tell its speed.
    exact = {module: gain for module, gain in least.items() if most[module] <= gain * (1 + _NOISE)}
    replayed = most | exact
    for module, blocks, ms, usual_ms, _, needless_ms in _outliers(profile):
        if needless_ms:
            gain = replayed.get(module, needless_ms)
            advice = _ADVICE
        else:
            gain = 0.0
            advice = "It may just get larger inputs, which record_shapes=True would show."
        yield Finding(
            code=CODE,
            module=module,
            count=blocks,
            cost_ms=gain,
            up_to=bool(needless_ms) and profile.device == "cuda" and module not in exact,
            message=f"{module} takes {figure(ms)} ms a step, and the {blocks - 1} blocks equal to it take "
            f"{figure(usual_ms)} ms. {advice}",
        )


def _outliers(profile: ProfileData) -> Iterator[_Outlier]:
    if profile.has_host_times_only:  # then a block's time is that of its launches, and of others' kernels
        return
    siblings: dict[tuple[str | None, str], list[ModuleRow]] = defaultdict(list)
    for row in profile.modules:
        # Without parameters, "equal" says nothing about size: two ReLUs may see very different inputs.
        if row.parameters:
            siblings[row.parent, row.group].append(row)
    sets = [rows for rows in siblings.values() if len(rows) >= MIN_BLOCKS]
    by_step = _subtree_times(profile) if sets else {}

    def is_slow(ms: float, usual_ms: float) -> bool:
        return ms > MIN_RATIO * usual_ms and ms - usual_ms > MIN_SHARE * profile.phases.total_ms

    for rows in sets:
        # Judging a block by its best step keeps one hiccup from making it an outlier.
        slowest = max(rows, key=lambda row: min(by_step[row.name]) / _calls(row))
        others = [row for row in rows if row is not slowest]
        usual = median(median(by_step[row.name]) / _calls(row) for row in others) * _calls(slowest)
        best, typical = min(by_step[slowest.name]), median(by_step[slowest.name])
        if not is_slow(best, usual):
            continue
        if profile.was_disturbed:  # the other blocks' worst steps show what a wait for a core can add
            worst = median(max(by_step[row.name]) / _calls(row) for row in others) * _calls(slowest)
            if not is_slow(best, worst):
                continue
        inputs = LargerInputs(profile, slowest, others)
        explained = inputs.most_added_ms(usual)
        if explained < _NOISE * (best - usual):
            explained = 0.0
        if is_slow(best, usual + explained):
            on_host = median(row.cpu.total_ms for row in rows) / (slowest.cpu.total_ms or 1.0)
            needless = typical - usual - explained
            yield _Outlier(slowest.name, len(rows), typical, usual, min(on_host, 1.0), needless)
        elif not inputs.are_expected:
            yield _Outlier(slowest.name, len(rows), typical, usual, 1.0, 0.0)


def _calls(row: ModuleRow) -> float:
    return row.calls or 1.0  # a block may be a mere container


def _subtree_times(profile: ProfileData) -> dict[str | None, list[float]]:
    times: dict[str | None, list[float]] = defaultdict(lambda: [0.0] * profile.steps)
    for row in reversed(profile.modules):
        own = zip(times[row.name], row.forward_by_step_ms, row.backward_by_step_ms, strict=True)
        times[row.name] = [sum(parts) for parts in own]
        times[row.parent] = [a + b for a, b in zip(times[row.parent], times[row.name], strict=True)]
    return times


RULE = Rule(code=CODE, find=find, causes=causes, cause_fields=("module", "phase"))
