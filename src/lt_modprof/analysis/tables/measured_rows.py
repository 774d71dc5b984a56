"""Adds what was measured beside the profiler: the sizes of batches and inputs, and the CPU's load."""

from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.profiles.schema import ProfileData


def with_step_facts(attribution: Attribution, profile: ProfileData) -> ProfileData:
    metadata = attribution.trace.metadata
    if metadata is None:
        return profile
    per_call = dict(metadata.input_elements)
    modules = tuple(
        replace(row, input_elements=round(per_call.get(row.name, 0.0) * row.calls, 6) or None)
        for row in profile.modules
    )
    profile = replace(profile, modules=modules)
    places = [place for place in range(len(metadata.step_facts)) if place not in attribution.steps.skipped]
    if len(places) < profile.steps:
        return profile
    first = attribution.trace.run.step
    rows = []
    for row, place in zip(profile.step_rows, places, strict=False):
        facts = metadata.step_facts[place]
        number = None if first is None else first + place
        rows.append(replace(row, number=number, batch=facts.batch, host=facts.host))
    return replace(profile, step_rows=tuple(rows))
