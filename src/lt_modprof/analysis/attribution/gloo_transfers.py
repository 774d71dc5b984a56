"""Finds the time that a pipeline's rank waits in gloo's sends and receives.

Unlike a collective's, their ranges lie on the calling thread. Each lasts from the call until `wait()` has
returned, over all the work that was done in between.
"""

from bisect import bisect_left

from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Trace

_TRANSFERS = ("gloo:send", "gloo:recv")


def trim_to_waits(trace: Trace) -> None:
    """Each begins anew where its thread last entered or left a range."""
    transfers = [span for span in trace.by_kind[Kind.COMMUNICATION] if span.name.startswith(_TRANSFERS)]
    for thread in {span.thread for span in transfers}:
        edges = sorted(time for span in trace.threads[thread] for time in (span.start, span.end))
        for span in transfers:
            if span.thread == thread and span.end > span.start:
                span.start = edges[bisect_left(edges, span.end) - 1]
