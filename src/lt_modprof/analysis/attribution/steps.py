"""Which steps a trace holds, and what each weighs in a mean."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from lt_modprof.analysis.attribution.inferred_steps import infer_steps
from lt_modprof.analysis.intervals import Interval, Timed, start_of
from lt_modprof.errors import InputError
from lt_modprof.profiles.schema import ROOT, StepSource
from lt_modprof.trace.names import STEP_PREFIX, Kind
from lt_modprof.trace.reader import Span, Trace

NS_PER_MS = 1e6
_STUB_SHARE = 0.1


def to_ms(ns: float) -> float:
    return round(ns / NS_PER_MS, 6)


@dataclass
class Steps:
    bounds: list[Interval]
    weights: list[float]
    main_thread: int
    first_number: int | None = None
    exact: bool = False  # what starts outside the bounds belongs to a step that is not whole
    gpu_bounds: list[Interval] = field(default_factory=list)  # empty without a GPU's records
    skipped: frozenset[int] = frozenset()  # the places of recorded steps that lost too much, and are left out
    partial: int = 0  # how many such steps had to count, if their loss leaves the mean step in doubt
    is_cut_off: bool = False  # the records stop within one of them, so nothing bounds the loss
    source: StepSource | None = None  # if they are inferred

    def __post_init__(self) -> None:
        self._later_starts = [start for start, _ in self.bounds[1:]]

    def __len__(self) -> int:
        return len(self.bounds)

    def index(self, time: int) -> int:
        """The step that holds a time, or the nearest one."""
        return bisect_right(self._later_starts, time)

    def counted(self, spans: list[Timed]) -> list[Timed]:
        """Of spans in order of start, those that belong to a step."""
        if not self.exact:
            return spans
        return [
            span
            for bounds in self.bounds
            for span in spans[slice(*(bisect_left(spans, time, key=start_of) for time in bounds))]
        ]

    def mean(self, by_step: Sequence[float]) -> float:
        return sum(value * weight for value, weight in zip(by_step, self.weights, strict=True))

    def mean_ms(self, by_step: Sequence[float]) -> float:
        return to_ms(self.mean(by_step))

    def spread(self, intervals: Iterable[Interval]) -> list[int]:
        """The intervals' length in each step, by where they start."""
        by_step = [0] * len(self)
        for start, end in intervals:
            by_step[self.index(start)] += end - start
        return by_step


def find_steps(trace: Trace) -> Steps:
    if not trace.steps:
        main_thread = _likeliest_main_thread(trace)
        bounds, source = infer_steps(trace, main_thread)
        return Steps(
            bounds,
            [1 / len(bounds)] * len(bounds),
            main_thread,
            exact=source == "training_batches",
            source=source,
        )
    main_thread = Counter(step.thread for step in trace.steps).most_common(1)[0][0]
    marks = [step for step in trace.steps if step.thread == main_thread]
    if not trace.threads[main_thread]:
        main_thread = _likeliest_main_thread(trace)
    number = marks[0].name.removeprefix(STEP_PREFIX)
    first_number = int(number) if number.isdecimal() and len(number) < 19 else None
    bounds = [(mark.start, mark.end) for mark in marks]
    if trace.metadata:
        weights = list(trace.metadata.step_weights)
        if not 0 < len(weights) <= len(marks):
            raise InputError(f"it should hold {len(weights)} steps but has {len(marks)}")
        return Steps(bounds[: len(weights)], weights, main_thread, first_number, exact=True)
    whole_steps = _lightning_batches(trace, bounds[-1][1]) or _without_stubs(trace, bounds)
    weights = [1 / len(whole_steps)] * len(whole_steps)
    return Steps(whole_steps, weights, main_thread, first_number, exact=whole_steps != bounds)


def _lightning_batches(trace: Trace, end: int) -> list[Interval]:
    """Lightning's profiler ends its steps between forward and backward, so cut at the fetches instead."""
    roots = [span.start for span in trace.by_kind[Kind.MODULE] if span.name == ROOT]
    backwards = sorted(map(start_of, trace.by_kind[Kind.BACKWARD]))
    fetches = sorted(span.start for span in trace.by_kind[Kind.FETCH] if span.name.endswith("_next"))
    stops = sorted([*fetches, *map(start_of, trace.by_kind[Kind.VALIDATION]), end])
    batches = []
    for root in roots:
        before = bisect_right(fetches, root)
        stop = stops[min(bisect_right(stops, root), len(stops) - 1)]
        if before and bisect_left(backwards, root) < bisect_left(backwards, stop):
            batches.append((fetches[before - 1], stop))
    return list(dict.fromkeys(batches))


def _without_stubs(trace: Trace, bounds: list[Interval]) -> list[Interval]:
    """A profiler that is stopped after `step()` leaves a last step that holds only what followed the loop."""
    starts = [start for start, _ in bounds[1:]]
    counts = [Counter[Kind]() for _ in bounds]
    telling = (Kind.MODULE, Kind.NODE, Kind.OPERATOR)
    for kind in telling:
        times = sorted([span.start for span in trace.by_kind[kind]])
        edges = [0, *(bisect_left(times, start) for start in starts), len(times)]
        for count, (first, last) in zip(counts, pairwise(edges), strict=True):
            count[kind] = last - first
    while len(counts) > 1 and any(
        counts[-1][kind] < _STUB_SHARE * min(count[kind] for count in counts[:-1]) for kind in telling
    ):
        counts.pop()
    return bounds[: len(counts)]


def _likeliest_main_thread(trace: Trace) -> int:
    """The first to run operators, leaving aside threads that begin with backward."""

    def order(spans: list[Span]) -> tuple[bool, bool, int]:
        first = min(spans, key=lambda span: (span.start, span.kind))
        return not any(span.kind is Kind.OPERATOR for span in spans), first.kind is Kind.NODE, first.start

    return min(filter(None, trace.threads), key=order)[0].thread
