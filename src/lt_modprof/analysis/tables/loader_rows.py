"""Ranges inside data loading: those of DataLoader workers, and those of the training process itself."""

from collections import Counter, defaultdict

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.steps import to_ms
from lt_modprof.profiles.schema import LoaderRange
from lt_modprof.trace.names import WORKER_BATCH, Kind


def loader_ranges(attribution: Attribution) -> tuple[LoaderRange, ...]:
    metadata, weights = attribution.trace.metadata, attribution.steps.weights
    lanes = metadata.workers if metadata else ()
    batches = Counter(lane.loader for lane in lanes for name, _, _ in lane.spans if name == WORKER_BATCH)
    found: list[tuple[int | None, str, int, float]] = [
        (lane.loader, name, end - start, 1 / batches[lane.loader])
        for lane in lanes
        for name, start, end in lane.spans
        if batches[lane.loader]
    ]
    found += [
        (None, span.name, span.end - span.start, weights[span.step])
        for span in attribution.of_kind(Kind.RANGE)
        if span.owner.phase == "data"
    ]
    sums: dict[tuple[int | None, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for loader, name, ns, weight in found:
        sums[loader, name][0] += weight
        sums[loader, name][1] += ns * weight
    rows = [
        LoaderRange(loader=loader, name=name, calls=round(calls, 6), ms=to_ms(ns))
        for (loader, name), (calls, ns) in sums.items()
    ]
    return tuple(sorted(rows, key=lambda row: (-row.ms, row.name)))
