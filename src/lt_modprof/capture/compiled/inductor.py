"""Our hooks in Inductor. If one is missing or raises, a compiled region is one row.

They only look on: we change neither the code nor the configuration, so kernels and cache keys stay the same.
"""

import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lt_modprof.capture.compiled import kernel_owners, known_graphs, traced_calls
from lt_modprof.capture.compiled.compile_cache import NotedEntriesOnly
from lt_modprof.capture.compiled.graph_members import Members
from lt_modprof.capture.compiled.graph_notes import GraphNotes, attach_notes, read_notes
from lt_modprof.capture.compiled.known_graphs import CompiledGraph
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches


class _Current(threading.local):
    members: Members | None = None  # of the graph that this thread is compiling, or of its forward graph


_current = _Current()
# Backward is compiled later, and shares only Inductor's `graph_id` with its forward graph.
_members_by_graph_id: dict[int | None, Members] = {}


def watch_compilation(patches: Patches) -> None:
    """Inductor is slow to import, so all but one of the hooks wait until it is first asked to compile."""
    known_graphs.forget_failure()
    with known_graphs.failure_noted():
        backend: Any = torch._TorchCompileInductorWrapper
        original, pending = backend.__call__, [_hook_code_generation]
        if original.__module__ == __name__:  # for another recorder, whose notes serve both
            return

        def compile_frame(self: Any, graph_module: Any, *args: Any, **kwargs: Any) -> Any:
            members = None
            with known_graphs.failure_noted():
                if pending:
                    pending.pop()(patches)
                members = traced_calls.members_of(graph_module)
            with _compiling(members):
                return original(self, graph_module, *args, **kwargs)

        patches.set(Patch.CODE_GENERATION, backend, "__call__", compile_frame)


@contextmanager
def _compiling(members: Members | None) -> Iterator[None]:
    outer, _current.members = _current.members, members
    try:
        yield
    finally:
        _current.members = outer


def _hook_code_generation(patches: Patches) -> None:
    from torch._inductor import compile_fx
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.output_code import CompiledFxGraph
    from torch._inductor.pattern_matcher import Match
    from torch._inductor.scheduler import Scheduler

    def precede(owner: type, name: str, ours: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            with known_graphs.failure_noted():
                ours(*args, **kwargs)
            return original(*args, **kwargs)

        patches.set(Patch.CODE_GENERATION, owner, name, hooked)

    compile_inner = compile_fx._compile_fx_inner

    def compile_graph(*args: Any, **options: Any) -> Any:
        graph_id = options.get("graph_id")
        members = _members_by_graph_id.get(graph_id, _current.members)
        with _compiling(members):
            compiled = compile_inner(*args, **options)
        if members is not None and graph_id is not None and not options.get("is_backward"):
            with known_graphs.failure_noted():
                weakref.finalize(compiled, _members_by_graph_id.pop, graph_id, None)
                _members_by_graph_id[graph_id] = members
        return compiled

    precede(CompiledFxGraph, "post_compile", _register)  # runs on a cache hit too
    patches.set(Patch.CODE_GENERATION, compile_fx, "_compile_fx_inner", compile_graph)
    precede(Match, "erase_nodes", kernel_owners.note_replacement)
    precede(Scheduler, "enter_context", kernel_owners.note_node)
    precede(PythonWrapperCodegen, "writeline", _note_line)
    precede(CompiledFxGraph, "__init__", _attach_notes)
    # Last, since compiling again is of no use without all of the above.
    NotedEntriesOnly(_current_structure).install(patches)


def _current_structure() -> str | None:
    return None if _current.members is None else _current.members.structure


def _note_line(wrapper: Any, line: Any) -> None:
    if _current.members is not None:
        kernel_owners.note_line(wrapper, line, _current.members)


def _attach_notes(compiled: Any, current_callable: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
    if _current.members is not None:
        attach_notes(compiled, GraphNotes(_current.members.structure, kernel_owners.take_calls(graph)))


def _register(compiled: Any, *args: Any, **kwargs: Any) -> None:
    graph = CompiledGraph(opaque="failed")
    known_graphs.add(compiled, graph)
    graph.backward = bool(compiled.fx_kwargs.get("is_backward"))
    members = _current.members
    if members is None:
        if graph.backward:  # its forward graph has none either, and gives the reason
            graph.opaque = None
        return
    if not graph.backward:
        graph.members = members
    notes = read_notes(compiled, members.structure)
    if notes is None and not known_graphs.failure():
        graph.opaque = "cached"
    if notes is None or notes.calls is None:
        return
    entry = getattr(compiled.current_callable, "__func__", compiled.current_callable)
    partitions = [value for name, value in entry.__globals__.items() if re.fullmatch(r"partition_\d+", name)]
    graph.functions, graph.source = [*partitions, entry], compiled.source_code
    graph.notes, graph.opaque = notes, None


def around_graph_calls(patches: Patches, around: Callable[[CompiledGraph | None], Any]) -> None:
    """Run every compiled graph in the context that `around` gives. Dynamo is off while graphs run."""
    with known_graphs.failure_noted():
        from torch._inductor.output_code import CompiledFxGraph

        original = CompiledFxGraph.__call__

        def call(compiled: Any, *args: Any, **kwargs: Any) -> Any:
            with around(known_graphs.find(compiled)):
                return original(compiled, *args, **kwargs)

        patches.set(Patch.GRAPH_CALLS, CompiledFxGraph, "__call__", call)
