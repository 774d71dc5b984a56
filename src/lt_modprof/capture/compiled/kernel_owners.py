"""While Inductor writes a graph's Python wrapper, notes which modules each kernel call serves."""

import ast
import operator
import weakref
from collections import defaultdict
from math import prod
from typing import Any

import torch

from lt_modprof.capture.compiled.call_sites import NO_WORK, callee_of
from lt_modprof.capture.compiled.graph_members import Members
from lt_modprof.capture.compiled.graph_notes import Calls, Shares
from lt_modprof.capture.compiled.traced_calls import call_key, target_name
from lt_modprof.trace.graphs import Share

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_GRADIENT_SUM = "Gradient addition node"  # in the stack trace that torch gives such a node
_Meta = dict[str, Any]

_calls: weakref.WeakKeyDictionary[Any, Calls | None] = weakref.WeakKeyDictionary()  # by Inductor's graph
# For a node that replaced matrix products, their `meta`.
_products: weakref.WeakKeyDictionary[Any, list[_Meta]] = weakref.WeakKeyDictionary()
# The node whose code each scheduler is writing. A node refers to its scheduler, hence the weak value.
_current_nodes: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def note_replacement(match: Any) -> None:
    """`x + a @ b` becomes one node that is labelled as the addition. Its time is the product's."""
    for old in match.nodes:
        operands = old.all_input_nodes[-2:]
        if target_name(old.target) in _PRODUCTS and operands:
            for new in set.intersection(*(set(operand.users) for operand in operands)) - set(match.nodes):
                _products.setdefault(new, []).extend(_products.get(old) or [old.meta])


def note_node(scheduler: Any, node: Any) -> None:
    _current_nodes[scheduler] = weakref.ref(node)


def note_line(wrapper: Any, line: Any, members: Members) -> None:
    from torch._inductor.virtualized import V

    graph = V.graph
    callee = None if graph.cpp_wrapper else _callee_of_line(line)
    if callee is None:
        return
    calls = _calls.setdefault(graph, {})
    if calls is None:
        return
    _calls[graph] = None  # if we fail now, the notes have a gap, and must not be kept
    parts = [part for node in _nodes_being_written(graph.scheduler, callee) for part in node.get_nodes()]
    shares = _shares(_operations(graph, parts), graph, members)
    calls.setdefault(wrapper.launcher_fn_name, {}).setdefault(callee, []).append(shares)
    _calls[graph] = calls


def take_calls(graph: Any) -> Calls | None:
    """All that was noted for the graph, or None if some of it failed."""
    return _calls.pop(graph, {})


def _nodes_being_written(scheduler: Any, callee: str) -> list[Any]:
    if scheduler is None or scheduler not in _current_nodes:
        return []
    # C++ loops are collected, and written as one kernel when something else comes.
    groups = (getattr(backend, "kernel_group", None) for backend in scheduler.backends.values())
    collected = [node for group in groups if group is not None for node in group.scheduled_nodes]
    if callee.startswith("cpp_") and collected:
        return collected
    return [_current_nodes[scheduler]()]


def _callee_of_line(line: Any) -> str | None:
    kind = type(line).__name__
    if kind == "KernelCallLine":
        return str(line.kernel_name)
    if kind.startswith("ExternKernel") or kind.endswith("FallbackLine"):
        return str(line.node.get_kernel_name())
    if not isinstance(line, str) or "(" not in line or NO_WORK.match(line) or line.startswith("#"):
        return None
    try:
        return callee_of(ast.parse(line.strip()))
    except SyntaxError:  # the head of a block
        return None


def _operations(graph: Any, parts: list[Any]) -> dict[Any, int]:
    """The graph nodes that a kernel computes, each with the length of the loop that it is in."""
    lengths: dict[Any, int] = {}
    has_template = any(part.is_template() for part in parts)
    for part in parts:
        if part.is_extern():
            return {part.node.fx_node: 1} if part.node.fx_node is not None else {}
        if part.is_template():  # a matrix product or attention, beside which the rest is small
            origins, length = [part.node.get_origin_node() or max(part.node.get_origins())], 1
        elif has_template:
            origins, length = _own_origins(graph, part.node), 0
        else:
            sizes = prod(size for sizes in part.get_ranges() for size in sizes)
            origins, length = _own_origins(graph, part.node), _estimate(graph.sizevars, sizes)
        for origin in origins:
            lengths[origin] = max(lengths.get(origin, 0), length)
    return lengths


def _estimate(sizes: Any, expression: Any) -> int:
    """For the batch that is being compiled. It adds no guard."""
    if hasattr(sizes, "optimization_hint"):
        return int(sizes.optimization_hint(expression))
    return int(sizes.size_hint(expression, fallback=torch._inductor.config.unbacked_symint_fallback))


def _own_origins(graph: Any, buffer: Any) -> list[Any]:
    """Inductor also lists views, which cost nothing, and the nodes behind some buffers that are only read."""
    origins = [node for node in buffer.get_origins() if node.op == "call_function"]
    working = [node for node in origins if not _is_view(node.target)] or origins
    read = [graph.name_to_buffer.get(name) for name in buffer.get_read_names()]
    earlier = [each for each in read if type(each).__name__ == "ComputedBuffer" and each is not buffer]
    own = [node for node in working if not any(node in each.get_origins() for each in earlier)]
    if own or not working:
        return own
    # A reduction in two stages: both belong to the same nodes.
    return _own_origins(graph, next(each for each in earlier if working[-1] in each.get_origins()))


def _is_view(target: Any) -> bool:
    unsafe_view = torch.ops.aten._unsafe_view.default
    return getattr(target, "is_view", False) or target is operator.getitem or target is unsafe_view


def _shares(operations: dict[Any, int], graph: Any, members: Members) -> Shares:
    weights: dict[tuple[int | None, bool], float] = defaultdict(float)
    for node, length in operations.items():
        for meta in _products.get(node, [node.meta]):
            owner = _owner(meta, graph.is_backward, members)
            if owner is not None:
                weights[owner] += length
    return tuple(Share(member, recomputed, weight) for (member, recomputed), weight in weights.items())


def _owner(meta: _Meta, in_backward: bool, members: Members) -> tuple[int | None, bool] | None:
    """A node's member, and whether it is recomputed. None if it is nobody's."""
    if _GRADIENT_SUM in (meta.get("stack_trace") or ""):
        return None
    # Older versions also give a `fwd_nn_module_stack` to forward nodes that lie outside every module.
    is_gradient = meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
    stack = meta.get("nn_module_stack")
    if is_gradient:
        stack = meta.get("fwd_nn_module_stack", stack)
    if not stack and "seq_nr" not in meta:  # an optimisation pass made it
        return None
    recomputed = in_backward and not is_gradient and "RECOMPUTE" in str(meta.get("recompute"))
    keys = (call_key(key, entry[0]) for key, entry in (stack or {}).items())
    known = [members.index[key] for key in keys if key in members.index]
    return known[-1] if known else None, recomputed
