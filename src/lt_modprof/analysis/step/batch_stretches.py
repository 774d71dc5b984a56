"""When the training thread fetched a batch, and when it prepared one: all from the fetch to the step."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from urllib.parse import unquote

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.intervals import Interval, subtract, union
from lt_modprof.analysis.step.unseen_loading import find_pauses
from lt_modprof.trace.names import PREPARE_PREFIX, Kind
from lt_modprof.trace.reader import Span


class BatchStretches:
    def __init__(self, attribution: Attribution) -> None:
        def on_main_thread(kind: Kind) -> list[Span]:
            return [
                span for span in attribution.of_kind(kind) if span.thread == attribution.steps.main_thread
            ]

        hooks = on_main_thread(Kind.PREPARATION)
        self.fetching = _times(on_main_thread(Kind.FETCH))
        self.pauses = None if self.fetching else find_pauses(attribution)
        self.preparing = subtract(_times(hooks + on_main_thread(Kind.TRANSFER)), self.fetching)
        self.longest_hook = _longest(hooks)
        # What the host ran meanwhile. A collective stays communication: it may wait for another rank.
        self.fetching_spans = _within(attribution.timed, self.fetching)
        self.preparing_spans = _within(attribution.timed, self.preparing)
        # The GPU's work that it launched, but for the batch's own copy.
        launches = set(self.preparing_spans)
        self.preparing_events = [
            event
            for event in (attribution.launched if launches else ())
            if event.parent in launches and event.owner.phase not in ("data", "communication")
        ]


def _times(spans: Iterable[Span]) -> list[Interval]:
    return union((span.start, span.end) for span in spans)


def _longest(hooks: list[Span]) -> str | None:
    by_name = Counter[str]()
    for span in hooks:
        by_name[span.name] += span.end - span.start
    if not by_name:
        return None
    name = by_name.most_common(1)[0][0]
    if name.startswith(PREPARE_PREFIX):
        return unquote(name.removeprefix(PREPARE_PREFIX))
    return name.rpartition(".")[2]  # an action of Lightning's profiler


def _within(spans: list[Span], stretches: list[Interval]) -> list[Span]:
    if not stretches:
        return []
    edges = [time for stretch in stretches for time in stretch]
    return [
        span for span in spans if bisect_right(edges, span.start) % 2 and span.owner.phase != "communication"
    ]
