"""The graphs that Inductor has compiled in this process, and what went wrong while we followed it.

This outlives our hooks, as compiled code outlives `fit`. It keeps no graph and no module alive.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from lt_modprof.capture.compiled.graph_members import Members
from lt_modprof.capture.compiled.graph_notes import GraphNotes
from lt_modprof.errors import describe
from lt_modprof.profiles.schema import OpaqueReason
from lt_modprof.trace.graphs import Site


@dataclass(eq=False)
class CompiledGraph:
    """What we know of one graph. `call_sites.prepare` fills in the fields from `sites` on."""

    backward: bool = False
    members: Members | None = None  # of a forward graph
    notes: GraphNotes | None = None
    opaque: OpaqueReason | None = None
    functions: list[FunctionType] = field(default_factory=list)
    source: str = ""
    sites: list[Site] = field(default_factory=list)
    one_stream: bool = True
    twins: dict[FunctionType, CodeType] = field(default_factory=dict)


_graphs: dict[int, CompiledGraph] = {}  # by the id of Inductor's CompiledFxGraph
_failure: str | None = None


def add(compiled: object, graph: CompiledGraph) -> None:
    _graphs[id(compiled)] = graph
    weakref.finalize(compiled, _graphs.pop, id(compiled), None)


def find(compiled: object) -> CompiledGraph | None:
    return _graphs.get(id(compiled))


def alive() -> list[CompiledGraph]:
    return list(_graphs.values())


@contextmanager
def failure_noted() -> Iterator[None]:
    global _failure
    try:
        yield
    except Exception as error:
        _failure = describe(error)


def failure() -> str | None:
    return _failure


def forget_failure() -> None:
    global _failure
    _failure = None
