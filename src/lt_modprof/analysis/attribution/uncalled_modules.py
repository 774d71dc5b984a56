"""The operators that belong to a module which is never called, since they use its parameters."""

from collections import defaultdict

from lt_modprof.trace.names import Kind, is_compiled_shell
from lt_modprof.trace.reader import Span, Trace


def modules_by_parameters(trace: Trace, main_thread: int) -> dict[Span, str]:
    """For outermost operators. One that uses the parameters of several modules is none's."""
    if trace.metadata is None or not trace.metadata.parameter_uses:
        return {}
    uncalled = {info.name for info in trace.metadata.modules} - trace.module_types.keys()
    uses = {number: module for number, module in trace.metadata.parameter_uses if module in uncalled}
    makers: dict[int, Span] = {}
    for span in trace.threads[main_thread]:
        number = span.args.sequence
        if span.kind is Kind.OPERATOR and number in uses and not span.args.forward_thread:
            makers[number] = span  # of several with one number, the last to start made the node
    modules: dict[Span, set[str]] = defaultdict(set)
    for number, span in makers.items():
        while span.parent is not None and span.parent.kind is Kind.OPERATOR:
            span = span.parent
        if not _is_compiled(span):
            modules[span].add(uses[number])
    return {span: found.pop() for span, found in modules.items() if len(found) == 1}


def _is_compiled(span: Span | None) -> bool:
    while span is not None and not is_compiled_shell(span.name):
        span = span.parent
    return span is not None
