"""GPU work of modules that ran on other threads, as under `nn.DataParallel`.

torch.profiler records no operators there, only the runtime's calls. Our own notes of each module call
tell whose those are, and which backward nodes it made.
"""

from collections import defaultdict

from lt_modprof.analysis.attribution.owners import Call, Owner, Owners
from lt_modprof.analysis.attribution.steps import Steps
from lt_modprof.analysis.intervals import innermost, nest
from lt_modprof.trace.metadata import ThreadCall
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import Span, Trace


class OtherThreads:
    def __init__(self, trace: Trace, steps: Steps, owners: Owners) -> None:
        self.calls: dict[str, float] = defaultdict(float)  # per step, by module
        self._owners = owners
        self._by_thread: dict[int | None, list[Span]] = defaultdict(list)
        # By step and sequence number. Each thread counts for itself, so several may have made one number.
        self._makers: dict[tuple[int, int], dict[int, Call | None]] = defaultdict(dict)
        # Without kernels there is nothing to charge, and a row would say 0 for what was not measured.
        noted = trace.metadata.thread_calls if trace.metadata and trace.by_kind[Kind.GPU] else ()
        zero = trace.base_ns + trace.origin_us * 1000
        by_system_thread: dict[int, dict[Span, ThreadCall]] = defaultdict(dict)
        for call in noted:
            if call.module in owners.modules:
                span = Span(call.start_ns - zero, call.end_ns - zero, Kind.MODULE, call.module)
                by_system_thread[call.system_thread][span] = call
        for calls in by_system_thread.values():
            spans = list(calls)
            nest(spans)
            for span in steps.counted(spans):
                self._add(span, calls[span], steps)
                self._by_thread[_trace_thread(trace, calls[span])].append(span)
        for spans in self._by_thread.values():
            spans.sort(key=lambda span: span.start)

    def owner_of_launch(self, launch: Span) -> Owner | None:
        call, _ = innermost(self._by_thread.get(launch.thread, []), (launch.start + launch.end) // 2)
        return None if call is None else call.owner

    def owner_of_node(self, step: int, number: int | None) -> Owner | None:
        """None unless all threads that could have made it were in the same module."""
        makers = set(self._makers.get((step, number or 0), {}).values()) if number is not None else set()
        return self._owners.get(makers.pop(), "backward") if len(makers) == 1 else None

    def _add(self, span: Span, noted: ThreadCall, steps: Steps) -> None:
        """Outer calls come first, so that inner ones take their nodes from them."""
        caller = span.parent.owner.call if span.parent and span.parent.owner else None
        span.owner = self._owners.get(self._owners.enter(caller, span.name), "forward")
        step = steps.index(span.start)
        if caller is not span.owner.call:
            self.calls[span.name] += steps.weights[step]
        for number in range(noted.first_node, min(noted.end_node, noted.first_node + 1_000_000)):
            self._makers[step, number][noted.system_thread] = span.owner.call


def _trace_thread(trace: Trace, call: ThreadCall) -> int | None:
    """Kineto names a thread that it does not know by the low 32 bits of its pthread id, with a sign."""
    low = call.python_thread & 0xFFFFFFFF
    signed = low - (low >> 31 << 32)
    names = (str(each) for each in (call.system_thread, low, signed, abs(signed)))
    return next((trace.thread_numbers[name] for name in names if name in trace.thread_numbers), None)
