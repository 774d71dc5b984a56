"""Reads from autograd's graph which operators use the parameters of modules that are never called.

`encoder.encode(x)` does not pass through `__call__`, so it has no range. Most models have no such module,
and then the graph is not walked.
"""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from lt_modprof.capture import dynamo
from lt_modprof.capture.module_names import ModuleNames
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.ranges import Ranges
from lt_modprof.capture.torch_internals import own_tensors
from lt_modprof.trace.names import OWN_WORK_RANGE

# What comes out of these is still the parameter, as in `x @ self.weight.T`.
_VIEW_OR_CAST = re.compile(
    r"(T|Transpose|Permute|View|UnsafeView|Reshape|ReshapeAlias|Expand|Squeeze|Unsqueeze|Slice|Select|Split"
    r"|SplitWithSizes|Unbind|Alias|Clone|ToCopy)Backward\d"
)
_MAX_USES = 100_000


class ParameterUses:
    def __init__(self, names: ModuleNames, ranges: Ranges) -> None:
        self._names = names
        self._ranges = ranges
        self._thread = threading.get_ident()
        self._modules: dict[int, str] = {}  # by the sequence number of a node

    def found(self) -> tuple[tuple[int, str], ...]:
        return tuple(self._modules.items())

    def install(self, patches: Patches) -> None:
        @dynamo.unseen_by_dynamo
        def look(outputs: Any) -> None:
            with suppress(Exception):  # whatever is wrong with them, it is for torch to say
                self._note(
                    [each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in outputs]
                )

        def looking_first(original: Callable[..., Any]) -> Callable[..., Any]:
            def _engine_run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_compiling():
                    look(outputs)
                return original(outputs, *args, **kwargs)

            dynamo.hide_from_dynamo(_engine_run_backward.__code__)
            return _engine_run_backward

        patches.wrap(Patch.BACKWARD_START, torch.autograd, "_engine_run_backward", looking_first)

    def _note(self, last_nodes: Iterable[Any]) -> None:
        """It keeps no node and no parameter."""
        if threading.get_ident() != self._thread or len(self._modules) > _MAX_USES:
            return
        owners = {
            id(tensor): path
            for path, module in self._names.never_called()
            for tensor in own_tensors(module)
            if tensor.requires_grad
        }
        if not owners:
            return
        opened = self._ranges.begin(OWN_WORK_RANGE)  # a large graph takes milliseconds
        try:
            self._walk(last_nodes, owners)
        finally:
            self._ranges.end(opened)

    def _walk(self, last_nodes: Iterable[Any], owners: dict[int, str]) -> None:
        graph = _inputs_by_node(last_nodes)
        # On a GPU, the nodes of a double backward are numbered by another thread.
        numbers = Counter(map(_sequence_number_of, graph))
        for node in graph:
            modules = {owners[each] for each in _parameters_of(node, graph) if each in owners}
            if len(modules) == 1 and numbers[_sequence_number_of(node)] == 1:
                self._modules[_sequence_number_of(node)] = modules.pop()


def _inputs_by_node(last_nodes: Iterable[Any]) -> dict[Any, list[Any]]:
    graph: dict[Any, list[Any]] = {}
    pending = [node for node in last_nodes if node is not None]
    while pending:
        node = pending.pop()
        if node not in graph:
            graph[node] = [each for each, _ in node.next_functions if each is not None]
            pending += graph[node]
    return graph


def _parameters_of(node: Any, graph: dict[Any, list[Any]]) -> Iterator[int]:
    """The ids of the leaf tensors that a node's operator was given."""
    for source in graph[node]:
        while len(graph[source]) == 1 and _VIEW_OR_CAST.fullmatch(type(source).__name__):
            source = graph[source][0]
        if not graph[source] and hasattr(source, "variable"):
            yield id(source.variable)


def _sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())
