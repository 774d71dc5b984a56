"""Reads from dynamo which module calls it has traced into the graph that it hands to Inductor."""

import operator
import re
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import nn

from lt_modprof.capture.compiled.graph_members import Members, TracedCall

_LOCAL_VARIABLE = re.compile(r"\bL\['([^']+)'\]")
_COMPILED_APART = ("invoke_subgraph", "cond", "switch", "while_loop", "scan", "map_impl", "flex_attention")

# The calls in a frame's earlier graphs, by its tracing context. DDP makes several graphs of a frame.
_begun: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def members_of(graph_module: Any) -> Members:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx().output
    modules = _modules_by_id(frame.side_effects.keepalive)
    stacks: dict[str, TracedCall] = {}

    def call(key: str, expression: str) -> TracedCall:
        name = call_key(key, expression)
        if name not in stacks:
            variable = _LOCAL_VARIABLE.search(expression)
            value = frame.local_scope.get(variable[1]) if variable else None
            stacks[name] = TracedCall(
                name, modules.get(key.partition("@")[0]), value if _is_module(value) else None
            )
        return stacks[name]

    operations = [
        (
            target_name(node.target),
            [call(key, entry[0]) for key, entry in (node.meta.get("nn_module_stack") or {}).items()],
        )
        for node in _inlined_nodes(graph_module)
    ]
    begun = _begun.setdefault(frame.tracing_context, set())
    members = Members(operations, begun, _module_being_called())
    begun.update(members.index)
    return members


def _modules_by_id(tracked: Iterable[object]) -> dict[str, nn.Module]:
    """With their descendants: older versions forget those that they first met in a checkpointed function."""
    found: dict[str, nn.Module] = {}
    pending = list(tracked)
    while pending:
        each = pending.pop()
        if _is_module(each) and str(id(each)) not in found:
            found[str(id(each))] = each
            pending += vars(each).get("_modules", {}).values()  # one that is being made has none yet
    return found


def call_key(key: str, expression: str) -> str:
    """Dynamo numbers a module's calls for each expression, so a module with two names repeats its keys."""
    return f"{key} {expression}"


def _module_being_called() -> nn.Module | None:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is nn.Module._wrapped_call_impl.__code__:
            module = frame.f_locals["self"]
            return module if _is_module(module) else None
    return None


def _inlined_nodes(graph_module: Any) -> Iterator[Any]:
    """With those of inner graphs, such as a checkpointed function, unless Inductor compiles them apart."""
    for node in graph_module.graph.nodes:
        if node.op in ("call_function", "call_method"):
            yield node
        elif node.op == "get_attr" and not any(
            target_name(user.target) in _COMPILED_APART for user in node.users
        ):
            inner = operator.attrgetter(node.target)(graph_module)
            if isinstance(inner, torch.fx.GraphModule):
                yield from _inlined_nodes(inner)


def target_name(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "").partition(".")[0]


def _is_module(value: object) -> TypeGuard[nn.Module]:
    return issubclass(type(value), nn.Module)  # `isinstance` could run a proxy's code
