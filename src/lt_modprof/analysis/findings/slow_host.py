"""The host runs for a long time without launching anything, and the GPU runs out of work."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.analysis.attribution.autograd import node_name
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.findings import input_bound, outside_model
from lt_modprof.analysis.findings.gain import Cause, finding, gains
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.findings.same_code import SameCode, places
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.idle import IdlePiece
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.intervals import Interval, innermost, intersect, length, start_of, union
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, Phase, ProfileData, WhatIf
from lt_modprof.trace.names import DDP_RANGE, OUR_PREFIX, Kind

CODE = "slow-host"
MIN_SHARE = 0.1
MAX_PLACES = 3


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    weights = evidence.attribution.steps.weights
    code = SameCode(profile)
    lines: dict[tuple[str | None, Phase], list[IdlePiece]] = defaultdict(list)
    for piece in evidence.slow_code:
        lines[code.key(piece.owner.module), _phase(evidence, piece)].append(piece)
    idle_ms = {
        key: to_ms(sum((piece.end - piece.start) * weights[piece.step] for piece in pieces))
        for key, pieces in lines.items()
    }
    for key, phase in sorted(lines, key=lambda key: -idle_ms[key])[:MAX_PLACES]:
        if idle_ms[key, phase] >= MIN_SHARE * profile.totals.wall_ms:
            pieces = lines[key, phase]
            op = _running(evidence, max(pieces, key=lambda piece: piece.end - piece.start))
            place, pauses = _likely_loading(evidence, pieces)
            what_if = WhatIf(code=CODE, phase=phase, op=op, spent_ms=idle_ms[key, phase], detail=place)
            what_if = code.placed(what_if, (piece.owner.module for piece in pieces))
            yield what_if, Fix(host=[*pauses, *((_began(evidence, piece), piece.end) for piece in pieces)])


def _phase(evidence: GpuEvidence, piece: IdlePiece) -> Phase:
    """Operators in mid-pass count as forward, and the code between them does not. It is all one cause."""
    pauses = evidence.batch.pauses
    if (
        pauses
        and piece.owner.module is None
        and intersect([(piece.start, piece.end)], pauses.before_backward)
    ):
        return "other"
    return piece.owner.phase


def _likely_loading(evidence: GpuEvidence, pieces: list[IdlePiece]) -> tuple[str, list[Interval]]:
    """The place in which a loop would load unseen, if that holds most of the gaps, and its times."""
    pauses, attribution = evidence.batch.pauses, evidence.attribution
    # An inferred first step may hold the building of the model.
    is_once = attribution.steps.source is not None and all(piece.step == 0 for piece in pieces)
    if pauses is None or attribution.trace.run.framework or is_once:
        return "", []
    gaps = union((piece.start, piece.end) for piece in pieces)
    for place, times in (
        ("before forward", pauses.before_forward),
        ("before backward", pauses.before_backward),
    ):
        if length(intersect(gaps, times)) > length(gaps) / 2:
            return place, times
    return "", []


def _began(evidence: GpuEvidence, piece: IdlePiece) -> int:
    """The work began while the GPU was still busy: when its owner got the host, or after the last call."""
    times, calls = evidence.host.times, evidence.attribution.launches.runtime
    change, call = bisect_right(times, piece.start), bisect_right(calls, piece.start, key=start_of)
    since = [*times[change - 1 : change], *(each.end for each in calls[call - 1 : call])]
    return min(max(since, default=piece.start), piece.start)


def _running(evidence: GpuEvidence, piece: IdlePiece) -> str | None:
    """The callback, operator or user's range that covers most of a gap."""
    if piece.owner.callback:
        return piece.owner.callback[1]
    for spans in evidence.attribution.trace.threads:
        span, _ = innermost(spans, (piece.start + piece.end) // 2)
        if span is None or span.owner is not piece.owner:
            continue
        span = span.operator or span
        is_named = span.kind >= Kind.RANGE and not span.name.startswith((OUR_PREFIX, DDP_RANGE))
        if is_named and span.end - span.start > (piece.end - piece.start) / 2:
            return node_name(span)
    return None


def find(profile: ProfileData) -> Iterator[Finding]:
    for what_if, gain in gains(profile, CODE, MIN_SHARE):
        if any(each.op == what_if.op for each in outside_model.find(profile)):
            continue
        longest = f", the longest in {what_if.op}" if what_if.op else ""
        where = places(profile, what_if, what_if.phase)
        advice = (
            "If it computes there, move that to the GPU or do it less often. with_stack=True shows what runs."
        )
        if what_if.detail:
            where, advice = f"{where} {what_if.detail}", input_bound.UNSEEN_ADVICE
        yield finding(
            what_if,
            gain,
            f"The GPU idles {figure(what_if.spent_ms)} ms a step in long gaps while the host is in "
            f"{where}{longest}. {advice}",
        )


RULE = Rule(code=CODE, find=find, causes=causes, cause_fields=("module", "phase"), reads_budget=True)
