"""Ranges around compiled graphs and their call sites, for the length of one window."""

from types import CodeType, FunctionType
from typing import Any

from lt_modprof.capture import torch_internals
from lt_modprof.capture.compiled import call_sites, inductor, known_graphs
from lt_modprof.capture.compiled.graph_members import ModelIndex
from lt_modprof.capture.compiled.known_graphs import CompiledGraph
from lt_modprof.capture.module_names import ModuleNames
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.trace.graphs import CompiledCode, Graph
from lt_modprof.trace.names import graph_range


class GraphRanges:
    """Each generated function runs its marked twin, and gets its own code back at the end."""

    def __init__(self, names: ModuleNames) -> None:
        self._names = names
        self._new = torch_internals.range_class()
        self._unknown = CompiledGraph(opaque="earlier")
        self._range_names: dict[CompiledGraph, str] = {}  # of those that ran
        self._originals: dict[FunctionType, CodeType] = {}

    def install(self, patches: Patches) -> None:
        for graph in known_graphs.alive():  # now, or it would count towards the first step
            call_sites.prepare(graph)
        patches.add(Patch.GRAPH_CALLS, "__code__", self._restore_code)
        inductor.around_graph_calls(patches, self._range_for)

    def _restore_code(self) -> None:
        while self._originals:
            function, code = self._originals.popitem()
            function.__code__ = code

    def describe(self) -> CompiledCode | None:
        failure = known_graphs.failure()
        if not self._range_names and not failure:
            return None
        index = ModelIndex(self._names)
        return CompiledCode(tuple(_describe(graph, index) for graph in self._range_names), failure)

    def _range_for(self, known: CompiledGraph | None) -> Any:
        graph = known or self._unknown
        if graph not in self._range_names:
            self._range_names[graph] = graph_range(len(self._range_names))
            call_sites.prepare(graph)
            for function, twin in graph.twins.items():
                self._originals.setdefault(function, function.__code__)
                function.__code__ = twin
        return self._new(self._range_names[graph])


def _describe(graph: CompiledGraph, model: ModelIndex) -> Graph:
    if graph.opaque == "earlier" and known_graphs.failure():
        return Graph(opaque="failed")
    if graph.opaque:
        return Graph(opaque=graph.opaque)
    if graph.notes is None:
        return Graph(backward=graph.backward)
    return Graph(
        structure=graph.notes.structure,
        backward=graph.backward,
        members=tuple(graph.members.calls) if graph.members else (),
        roots=graph.members.roots(model) if graph.members else (),
        sites=tuple(graph.sites),
        one_stream=graph.one_stream,
    )
