"""Which steps a trace holds, and what each weighs in a mean."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lt_modprof.analysis.intervals import Interval
from lt_modprof.errors import InputError
from lt_modprof.trace.names import STEP_PREFIX, Kind
from lt_modprof.trace.reader import Span, Trace

NS_PER_MS = 1e6


def to_ms(ns: float) -> float:
    return round(ns / NS_PER_MS, 6)


@dataclass
class Steps:
    bounds: list[Interval]
    weights: list[float]
    main_thread: int
    first_number: int | None = None
    cutoff: int | None = None  # what starts here or later belongs to a step that never finished

    def __post_init__(self) -> None:
        self._later_starts = [start for start, _ in self.bounds[1:]]

    def __len__(self) -> int:
        return len(self.bounds)

    def index(self, time: int) -> int:
        """The step that holds a time, or the nearest one."""
        return bisect_right(self._later_starts, time)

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
        spans = [span for thread in trace.threads for span in thread]
        whole = (min(span.start for span in spans), max(span.end for span in spans))
        return Steps([whole], [1.0], _likeliest_main_thread(trace))
    main_thread = Counter(step.thread for step in trace.steps).most_common(1)[0][0]
    marks = [step for step in trace.steps if step.thread == main_thread]
    if not trace.threads[main_thread]:
        main_thread = _likeliest_main_thread(trace)
    cutoff = None
    if trace.metadata:
        weights = list(trace.metadata.step_weights)
        if not 0 < len(weights) <= len(marks):
            raise InputError(f"it should hold {len(weights)} steps but has {len(marks)}")
        marks = marks[: len(weights)]
        cutoff = marks[-1].end
    else:
        # Stopping a profiler right after `step()` leaves a last step with nothing in it.
        starts = sorted(span.start for span in trace.threads[main_thread] if span.kind is Kind.OPERATOR)
        while len(marks) > 1 and bisect_left(starts, marks[-1].start) == len(starts):
            marks.pop()
        weights = [1 / len(marks)] * len(marks)
    number = marks[0].name.removeprefix(STEP_PREFIX)
    first_number = int(number) if number.isdecimal() and len(number) < 19 else None
    return Steps([(mark.start, mark.end) for mark in marks], weights, main_thread, first_number, cutoff)


def _likeliest_main_thread(trace: Trace) -> int:
    """The first to run operators, leaving aside threads that begin with backward."""

    def order(spans: list[Span]) -> tuple[bool, bool, int]:
        first = min(spans, key=lambda span: (span.start, span.kind))
        return not any(span.kind is Kind.OPERATOR for span in spans), first.kind is Kind.NODE, first.start

    return min(filter(None, trace.threads), key=order)[0].thread
