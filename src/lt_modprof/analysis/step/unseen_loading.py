"""Where a loop loads its batches, if no range says so: before its first forward, or before a backward pass.

Loops such as nanoGPT's load the next batch after they have launched forward, so that the GPU works meanwhile.
"""

import re
from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from lt_modprof.analysis.attribution.after_backward import operators_with_backward
from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.gpu.timeline import GpuTimeline
from lt_modprof.analysis.intervals import Interval, during, intersect, start_of, subtract, union
from lt_modprof.profiles.schema import HostPause
from lt_modprof.trace.names import Kind, is_compiled_shell, is_graph_launch
from lt_modprof.trace.reader import Span

_MODEL_OPERATOR = re.compile(r"aten::(linear|matmul|(add|b)?mm|conv(\dd|olution)|embedding)$")
_NOT_LOADING = (
    Kind.MODULE,
    Kind.OPTIMIZER,
    Kind.COMPILE,
    Kind.CALLBACK,
    Kind.PREPARATION,
    Kind.TRANSFER,
    Kind.RUNTIME,
)


class Pauses(NamedTuple):
    """The host's own time in them: without waits for the GPU, and without what has a row of its own."""

    before_forward: list[Interval]
    before_backward: list[Interval]


def find_pauses(attribution: Attribution) -> Pauses | None:
    """None if nothing shows where forward begins."""
    forward = union((span.start, span.end) for span in _forward_work(attribution))
    if not forward:
        return None
    nodes = list(map(start_of, attribution.of_kind(Kind.NODE)))
    before_forward, before_backward = [], []
    for step in attribution.steps.bounds:
        work = intersect([step], forward)
        if work:
            before_forward.append((step[0], work[0][0]))
            before_backward += _before_each_backward(work, nodes, step[1])
    known = _known_work(attribution, before_forward + before_backward)
    return Pauses(subtract(before_forward, known), subtract(before_backward, known))


def host_pause(attribution: Attribution, times: list[Interval], timeline: GpuTimeline | None) -> HostPause:
    steps = attribution.steps
    idle_ms = None
    if timeline:
        idle = subtract(intersect(times, timeline.idle), timeline.stalled)
        idle_ms = steps.mean_ms(steps.spread(idle))
    return HostPause(ms=steps.mean_ms(steps.spread(times)), gpu_idle_ms=idle_ms)


def _forward_work(attribution: Attribution) -> list[Span]:
    """A module outside the model may be a data set's transform, so it is no sign of forward."""
    trace, infos = attribution.trace, attribution.owners.modules
    calls = attribution.of_kind(Kind.MODULE)
    work = [span for span in calls if span.owner.phase == "forward" and infos[span.name].in_model]
    work += operators_with_backward(trace)
    has_other_signs = bool(work and calls)

    def is_sign(name: str) -> bool:
        if is_compiled_shell(name) or is_graph_launch(name):
            return True
        return (
            not has_other_signs and _MODEL_OPERATOR.match(name) is not None
        )  # frozen layers get no backward

    work += attribution.named(is_sign)
    return [
        span
        for span in work
        if span.owner is not None
        and span.thread == attribution.steps.main_thread
        and span.owner.phase in ("forward", "other")
    ]


def _known_work(attribution: Attribution, pauses: list[Interval]) -> list[Interval]:
    """It is complete only during the pauses."""
    main_thread = attribution.steps.main_thread
    main = attribution.trace.threads[main_thread]
    nearby = [span for pause in pauses for span in during(main, pause)]
    spans = [span for span in nearby if span.kind in _NOT_LOADING and span.owner is not None]
    spans += [span for span in attribution.communicating if span.thread == main_thread]
    spans += attribution.of_kind(Kind.NODE)
    return union([(span.start, span.end) for span in spans])


def _before_each_backward(forward: list[Interval], nodes: list[int], step_end: int) -> list[Interval]:
    """The longest gap in each pass. It need not be the last, since the loss may be scaled after loading."""
    gaps_by_node: dict[int, list[Interval]] = {}
    for (_, end), (following, _) in pairwise([*forward, (step_end, step_end)]):
        node = bisect_left(nodes, end)
        if node < len(nodes) and nodes[node] < step_end:
            gaps_by_node.setdefault(node, []).append((end, min(following, nodes[node])))
    return [max(gaps, key=lambda gap: gap[1] - gap[0]) for gaps in gaps_by_node.values()]
