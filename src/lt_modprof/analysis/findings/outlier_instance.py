"""One of several equal blocks is much slower than the rest."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from lt_modprof.analysis.findings.gain import Cause, gains
from lt_modprof.analysis.gpu_evidence import GpuEvidence
from lt_modprof.analysis.what_if import Fix
from lt_modprof.schema import Finding, ModuleRow, OperatorRow, ProfileData, WhatIf, figure

CODE = "outlier-instance"
MAX_REPLAYED = 4
MIN_BLOCKS = 3
MIN_RATIO = 1.5
MIN_SHARE = 0.03
MAX_CONVOLUTION_RATIO = 1.25
_CONVOLUTION = re.compile(r"aten::\w*conv(\dd|_transpose|olution)")


class _Outlier(NamedTuple):
    module: str
    blocks: int
    ms: float
    usual_ms: float
    usual_on_host: float  # as a share of this block's time there


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    for outlier in sorted(_outliers(profile), key=lambda each: each.usual_ms - each.ms)[:MAX_REPLAYED]:
        inside: set[str | None] = {outlier.module}
        for row in profile.modules:
            if row.parent in inside:
                inside.add(row.name)
        events = (event for event in evidence.attribution.launched if event.owner.module in inside)
        host = [(a, b - round((b - a) * outlier.usual_on_host)) for a, b in evidence.host.in_modules(inside)]
        fix = Fix(host=host, events=dict.fromkeys(events, outlier.usual_ms / outlier.ms))
        yield WhatIf(code=CODE, module=outlier.module, spent_ms=outlier.ms), fix


def find(profile: ProfileData) -> Iterator[Finding]:
    replayed = {what_if.module: gain for what_if, gain in gains(profile, CODE, up_to=False)}
    for module, blocks, ms, usual_ms, _ in _outliers(profile):
        yield Finding(
            code=CODE,
            module=module,
            count=blocks,
            cost_ms=replayed.get(module, ms - usual_ms),
            up_to=profile.device == "cuda" and module not in replayed,
            message=f"{module} takes {figure(ms)} ms a step, and the {blocks - 1} blocks equal to it take "
            f"{figure(usual_ms)} ms. Compare their operators and input shapes with record_shapes=True and "
            "`lt-modprof report --module`.",
        )


def _outliers(profile: ProfileData) -> Iterator[_Outlier]:
    siblings: dict[tuple[str | None, str], list[ModuleRow]] = defaultdict(list)
    for row in profile.modules:
        # Without parameters, "equal" says nothing about size: two ReLUs may see very different inputs.
        if row.parameters:
            siblings[row.parent, row.group].append(row)
    sets = [rows for rows in siblings.values() if len(rows) >= MIN_BLOCKS]
    by_step = _subtree_times(profile) if sets else {}
    for rows in sets:
        # Judging a block by its best step keeps one hiccup from making it an outlier.
        slowest = max(rows, key=lambda row: min(by_step[row.name]) / _calls(row))
        usual = median(median(by_step[r.name]) / _calls(r) for r in rows if r is not slowest) * _calls(
            slowest
        )
        best, typical = min(by_step[slowest.name]), median(by_step[slowest.name])
        is_slow = best > MIN_RATIO * usual and best - usual > MIN_SHARE * profile.phases.total_ms
        if is_slow and not _may_see_larger_images(profile, slowest, rows):
            on_host = median(row.cpu.total_ms for row in rows) / (slowest.cpu.total_ms or 1.0)
            yield _Outlier(slowest.name, len(rows), typical, usual, min(on_host, 1.0))


def _may_see_larger_images(profile: ProfileData, slowest: ModuleRow, blocks: list[ModuleRow]) -> bool:
    """Equal convolutions run at several resolutions, as in a VGG. Only recorded shapes rule that out."""
    block_of: dict[str | None, ModuleRow] = {row.name: row for row in blocks}
    for row in profile.modules:
        if row.parent in block_of:
            block_of[row.name] = block_of[row.parent]
    convolutions: dict[str, list[OperatorRow]] = defaultdict(list)
    for operator in profile.operators:
        block = block_of.get(operator.module)
        if block and operator.phase == "forward" and operator.calls and _CONVOLUTION.match(operator.name):
            convolutions[block.name].append(operator)
    own = convolutions.pop(slowest.name, None)
    if not own or not convolutions:
        return False
    shapes = {each.shapes for each in own}
    if None not in shapes and all({each.shapes for each in rows} == shapes for rows in convolutions.values()):
        return False
    return _ms_per_call(own) > MAX_CONVOLUTION_RATIO * median(map(_ms_per_call, convolutions.values()))


def _ms_per_call(operators: list[OperatorRow]) -> float:
    return sum(each.ms for each in operators) / sum(each.calls for each in operators)


def _calls(row: ModuleRow) -> float:
    return row.calls or 1.0  # a block may be a mere container


def _subtree_times(profile: ProfileData) -> dict[str | None, list[float]]:
    times: dict[str | None, list[float]] = defaultdict(lambda: [0.0] * profile.steps)
    for row in reversed(profile.modules):
        own = zip(times[row.name], row.forward_by_step_ms, row.backward_by_step_ms, strict=True)
        times[row.name] = [sum(parts) for parts in own]
        times[row.parent] = [a + b for a, b in zip(times[row.parent], times[row.name], strict=True)]
    return times
