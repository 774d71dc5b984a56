"""Adds what was measured beside the profiler: the sizes of batches and inputs, and waits for a core."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, sub

from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.analysis.intervals import innermost, start_of
from lt_modprof.profiles.schema import Breakdown, ModuleRow, ProfileData, counts_as
from lt_modprof.trace.metadata import StepFacts
from lt_modprof.trace.reader import Span

_PHASES = ("forward", "backward", "optimizer", "communication", "data", "other")
_Waits = Counter[tuple[str | None, str]]  # ns, by module and phase


def with_step_facts(attribution: Attribution, profile: ProfileData) -> ProfileData:
    trace = attribution.trace
    if per_call := dict(trace.metadata.input_elements if trace.metadata else ()):
        modules = (
            replace(row, input_elements=round(per_call.get(row.name, 0.0) * row.calls, 6) or None)
            for row in profile.modules
        )
        profile = replace(profile, modules=tuple(modules))
    recorded = enumerate(trace.metadata.step_facts if trace.metadata else ())
    kept = [pair for pair in recorded if pair[0] not in attribution.steps.skipped][: profile.steps]
    if len(kept) < profile.steps:
        return profile
    places, facts = zip(*kept, strict=True)
    first = trace.run.step
    rows = [
        replace(row, number=None if first is None else first + place, batch=each.batch, host=each.host)
        for row, each, place in zip(profile.step_rows, facts, places, strict=True)
    ]
    if profile.device != "cpu" or not any(each.queued for each in facts):
        return replace(profile, step_rows=tuple(rows))
    waits = list(_waits_by_step(facts, attribution))
    return replace(
        profile,
        step_rows=tuple(replace(row, queued=_by_phase(each)) for row, each in zip(rows, waits, strict=True)),
        modules=tuple(_without_waits(row, waits) for row in profile.modules),
    )


def _waits_by_step(facts: tuple[StepFacts, ...], attribution: Attribution) -> Iterator[_Waits]:
    """A thread that waits records nothing, so a wait lies in the longest silences of its stretch."""
    trace = attribution.trace
    spans = trace.threads[attribution.steps.main_thread]
    step_edges = sorted(chain(*attribution.steps.bounds))
    zero = trace.base_ns + trace.origin_us * 1000
    for each, (step_start, step_end) in zip(facts, attribution.steps.bounds, strict=True):
        waits: _Waits = Counter()
        for start, end, left in each.queued:
            edges = _edges_around(spans, step_edges, start - zero, end - zero)
            for middle, ns in _place(edges, start - zero, end - zero, left):
                if not step_start <= middle < step_end:  # between two steps
                    continue
                span, _ = innermost(spans, middle)
                module, phase = (
                    (span.owner.module, span.owner.phase) if span and span.owner else (None, "other")
                )
                waits[module, counts_as(phase)] += ns
        yield waits


def _edges_around(spans: list[Span], step_edges: list[int], start: int, end: int) -> list[int]:
    """When spans and steps begin and end in a stretch, and the nearest such times on both sides of it."""
    first, last = bisect_right(spans, start, key=start_of), bisect_left(spans, end, key=start_of)
    near = spans[first : last + 1]
    earlier = spans[first - 1] if first else None
    while earlier is not None:
        near.append(earlier)
        earlier = earlier.parent
    of_steps = step_edges[max(bisect_right(step_edges, start) - 1, 0) : bisect_left(step_edges, end) + 1]
    return sorted({*of_steps, *map(start_of, near), *map(attrgetter("end"), near)})


def _place(edges: list[int], start: int, end: int, left: int) -> Iterator[tuple[int, int]]:
    """The middles of the silences that take a stretch's wait, and what each takes."""
    first, last = bisect_right(edges, start), bisect_left(edges, end)
    # A wait may reach into the next stretch, so a silence counts with what lies just outside this one.
    before = max([start - (end - start), *edges[max(first - 1, 0) : first]])
    after = min([end + (end - start), *edges[last : last + 1]])
    times = [before, *edges[first:last], after]
    lengths = list(map(sub, times[1:], times))
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if left <= 0:
            return
        since, until = max(times[index], start), min(times[index + 1], end)
        if until > since:
            yield (since + until) // 2, min(until - since, left)
            left -= until - since


def _by_phase(waits: _Waits) -> Breakdown:
    phases = {
        f"{phase}_ms": to_ms(sum(ns for key, ns in waits.items() if key[1] == phase)) for phase in _PHASES
    }
    return Breakdown(total_ms=to_ms(waits.total()), **phases)


def _without_waits(row: ModuleRow, waits: list[_Waits]) -> ModuleRow:
    def less(by_step: tuple[float, ...], phase: str) -> tuple[float, ...]:
        pairs = zip(by_step, waits, strict=True)
        return tuple(max(round(ms - to_ms(each[row.name, phase]), 6), 0.0) for ms, each in pairs)

    return replace(
        row,
        forward_by_step_ms=less(row.forward_by_step_ms, "forward"),
        backward_by_step_ms=less(row.backward_by_step_ms, "backward"),
    )
