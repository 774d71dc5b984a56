"""Ties each backward node to the forward operator that made it, by sequence number."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict

from lt_modprof.trace.names import NODE_PREFIX, Kind
from lt_modprof.trace.reader import Span, Trace

_CPP_NODE = re.compile(r"CppNode<(.+)>")


def node_name(node: Span) -> str:
    return node.name.removeprefix(NODE_PREFIX)


def maker_of(node: Span) -> tuple[Span | None, str | None]:
    """The forward operator that a node comes from, and its name."""
    if function := _CPP_NODE.search(node.name):  # it has no event, and those with its number are others'
        return None, function[1]
    return node.forward, node.forward.name if node.forward else None


class ForwardIndex:
    """Fed operators in the order they start, so that a node finds only what came before it."""

    def __init__(self, trace: Trace, main_thread: int) -> None:
        # `evaluate_function` loses its number when a tensor hook runs first; the node inside keeps it.
        self._numbered: dict[Span, Span] = {}
        self._operators: dict[int, dict[int, Span]] = defaultdict(dict)
        self._firsts: dict[int, list[tuple[int, Span]]] = defaultdict(list)  # by rising number
        self._main_thread = main_thread
        made: dict[int, set[int]] = defaultdict(set)
        wanted: dict[int, set[int]] = defaultdict(set)
        self._threads: dict[int, int] = {}
        for kind in (Kind.NODE, Kind.OPERATOR):
            for span in trace.numbered_of(kind):
                number = span.args.sequence
                if number is None or number < 0:
                    continue
                forward_thread = span.args.forward_thread
                if not forward_thread and kind is not Kind.NODE:
                    made[span.thread].add(number)
                    continue
                node = span if kind is Kind.NODE else span.parent
                if node is not None and node.kind is Kind.NODE:
                    self._numbered[node] = span
                    wanted[forward_thread or 0].add(number)
                    if (source := trace.flows.get((span.thread, span.start))) is not None:
                        self._threads[forward_thread or 0] = source
        self._match_threads(wanted, made)

    def add(self, operator: Span) -> None:
        """Several operators carry one number. The last to start is the one that made the node."""
        number = operator.args.sequence
        if number is None or number < 0 or operator.args.forward_thread:
            return
        self._operators[operator.thread][number] = operator
        firsts = self._firsts[operator.thread]
        if not firsts or number > firsts[-1][0]:
            firsts.append((number, operator))

    def number_of(self, node: Span) -> int | None:
        return self._numbered[node].args.sequence if node in self._numbered else None

    def find(self, node: Span) -> Span | None:
        numbered = self._numbered.get(node)
        if numbered is None or numbered.args.sequence is None:
            return None
        number = numbered.args.sequence
        thread = self._threads.get(numbered.args.forward_thread or 0, -1)
        operators, firsts = self._operators[thread], self._firsts[thread]
        is_scripted = node.name.endswith("DifferentiableGraphBackward")
        if number in operators and not is_scripted:
            return operators[number]
        higher = bisect_right(firsts, number, key=lambda first: first[0])
        if is_scripted:  # TorchScript makes its node before it runs any operator
            return firsts[higher][1] if higher < len(firsts) and firsts[higher][0] == number + 1 else None
        # One operator can make several nodes (in place on a view), and it shows only the first number.
        return operators[firsts[higher - 1][0]] if higher else None

    def _match_threads(self, wanted: dict[int, set[int]], made: dict[int, set[int]]) -> None:
        """Nodes name their forward thread by an id of autograd's own, and not every trace has flows.

        Pair what is left by how many numbers they share, the best pair first.
        """
        shared = Counter(
            {
                (autograd_id, thread): len(numbers & made[thread])
                for autograd_id, numbers in sorted(wanted.items())
                for thread in sorted(
                    made, key=lambda thread: (thread != self._main_thread, min(made[thread]))
                )
            }
        )
        for (autograd_id, thread), count in shared.most_common():
            if count and autograd_id not in self._threads and thread not in self._threads.values():
                self._threads[autograd_id] = thread
