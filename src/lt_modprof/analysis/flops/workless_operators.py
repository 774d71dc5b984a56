"""Operators that are in the trace with their shapes, and did not do the work that those shapes suggest."""

from collections import defaultdict

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.flops.formulas import COUNTED, HAS_FLOPS
from lt_modprof.analysis.gpu.kernel_kinds import PRODUCTS, kind_of
from lt_modprof.analysis.intervals import enclosing
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span

_PYTHON_HANDLERS = ("PythonSubclass", "PythonDispatchMode")
# What an operator may run before it computes: saving its inputs for backward, and making its result.
_PREPARATIONS = ("aten::detach", "detach", "aten::empty", "aten::new_empty")


def operators_without_work(attribution: Attribution) -> set[Span]:
    """Of those that have a formula. The operators inside one of them may have done work of their own."""
    children: dict[Span | None, list[Span]] = defaultdict(list)
    for span in attribution.timed:
        children[span.parent].append(span)
    operators = [span for span in attribution.timed if span.name in COUNTED]
    products = {span for span in operators if span.name in HAS_FLOPS}
    found = {span for span in operators if _is_handled_in_python(children[span]) or _is_traced(span)}
    found |= {
        span for span in products if _calls_itself(span, children[span]) or _never_began(span, children[span])
    }
    for span in products:
        found |= _shape_rehearsals(span, children)
    # Some traces lack the launches of the libraries' products. Then having no launch says nothing.
    lacks_launches = any(kind_of(event.name) in PRODUCTS for event in attribution.unlaunched)
    if attribution.on_gpu and not lacks_launches:
        found |= products - _with_gpu_work(attribution)
    return found


def _is_handled_in_python(children: list[Span]) -> bool:
    """What really ran is recorded inside: a DTensor's local shards, or nothing if a checkpoint kept it."""
    return any(child.name in _PYTHON_HANDLERS for child in children)


def _calls_itself(operator: Span, children: list[Span]) -> bool:
    """As under autocast, where only the inner call has the dtype in which it ran."""
    return any(child.name == operator.name for child in children)


def _shape_rehearsals(operator: Span, children: dict[Span | None, list[Span]]) -> set[Span]:
    """For shapes that are new to it, a DTensor runs the whole product on fake tensors, and then its shard.

    Older versions of torch mark neither, but only the first has the outer call's shapes.
    """
    calls = [child for child in children.get(operator, ()) if child.name == operator.name]
    found = [call for call in calls[:-1] if bytes(call.args.dims) == bytes(operator.args.dims)]
    for span in found:
        found += children.get(span, ())
    return set(found)


def _never_began(operator: Span, children: list[Span]) -> bool:
    """A recompute stops once it has saved its last tensor, and a product on fake tensors gives only a shape.

    One that computes runs other operators or launches a kernel.
    """
    if not all(child.name.startswith(_PREPARATIONS) for child in children):
        return False
    is_recomputed = operator.args.sequence is not None and enclosing(operator, Kind.NODE) is not None
    return is_recomputed or (operator.parent is not None and operator.parent.name in _PYTHON_HANDLERS)


def _is_traced(operator: Span) -> bool:
    return operator.operator is not None and operator.operator.kind is Kind.COMPILE


def _with_gpu_work(attribution: Attribution) -> set[Span]:
    """All spans around a launch, whether or not its record was lost."""
    found: set[Span] = set()
    for span in (*(event.parent for event in attribution.launched), *attribution.launches.silent):
        while span is not None and span not in found:
            found.add(span)
            span = span.parent
    return found
