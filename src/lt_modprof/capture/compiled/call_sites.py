"""Prepares a compiled graph for a window: finds the calls in its generated code, and gives them owners."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec
import torch

from lt_modprof.capture.compiled import known_graphs
from lt_modprof.capture.compiled.graph_notes import Shares
from lt_modprof.capture.compiled.known_graphs import CompiledGraph
from lt_modprof.capture.compiled.marked_code import definition_of, marked_twin
from lt_modprof.trace.graphs import ENTRY, Site
from lt_modprof.trace.names import site_range

_RANGE_EXPRESSION = "torch._C._profiler._RecordFunctionFast({name!r})"  # generated code imports torch
_DEVICE_GUARD = re.compile(r"torch\.\w+\._DeviceGuard")
_PARTITION_CALL = re.compile(r"self\.partitions\[(\d+)\]")
NO_WORK = re.compile(
    r"empty_strided_\w+|reinterpret_tensor|alloc_from_pool|assert_\w+|get_raw_stream|copy_\w*misaligned\w*"
    r"|\w*args\.clear|torch\.\w+\.set_device|math\.\w+|min|max|abs|int|float|len|\w+\.(size|stride)"
)


def prepare(graph: CompiledGraph) -> None:
    """Find the call sites and make the twins, once."""
    if graph.opaque or graph.twins or graph.notes is None or graph.notes.calls is None:
        return
    graph.opaque = "failed"
    with known_graphs.failure_noted():
        lines, sites, twins = graph.source.split("\n"), graph.sites, {}
        for function in graph.functions:
            definition, first = definition_of(function, lines), len(sites)
            graph.one_stream &= _uses_one_stream(definition.body)
            twins[function] = marked_twin(function, definition, _site_marker(definition.name, sites))
            sites[first:] = _with_shares(sites[first:], graph.notes.calls.get(definition.name, {}))
        if ENTRY not in (function.__name__ for function in twins):
            raise ValueError("the generated code has no Python entry point")
        _ = torch._C._profiler._RecordFunctionFast
        graph.twins, graph.opaque = twins, None


def callee_of(statement: ast.AST) -> str | None:
    """The outermost call that may run a kernel."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Call):
            name = node.func.id if isinstance(node.func, ast.Name) else ast.unparse(node.func)
            if not NO_WORK.fullmatch(name):
                return name.removesuffix(".run")
    return None


def _site_marker(function: str, sites: list[Site]) -> Callable[[ast.stmt], str | None]:
    def range_of(statement: ast.stmt) -> str | None:
        callee = None if isinstance(statement, ast.Delete | ast.Raise) else callee_of(statement)
        if callee is None:
            return None
        partition = _PARTITION_CALL.fullmatch(callee)
        sites.append(Site(function, callee, runs=partition and f"partition_{partition[1]}"))
        return _RANGE_EXPRESSION.format(name=site_range(len(sites) - 1))

    return range_of


def _with_shares(sites: list[Site], noted: dict[str, list[Shares]]) -> Iterable[Site]:
    """The n-th call of a kernel in the code is the n-th that we noted, if there are as many of each."""
    counts = Counter(site.name for site in sites)
    remaining = {name: iter(each) for name, each in noted.items() if len(each) == counts[name]}
    for site in sites:
        shares = next(remaining[site.name]) if site.name in remaining and not site.runs else ()
        yield msgspec.structs.replace(site, name=_as_in_traces(site.name), shares=shares)


def _as_in_traces(callee: str) -> str:
    match = re.fullmatch(r"(?:torch\.ops\.(\w+)|extern_kernels|aten)\.(\w+)(\.\w+)?", callee)
    if match:
        return f"{match[1] or 'aten'}::{match[2]}"
    return callee if callee.isidentifier() else f"Tensor.{callee.rpartition('.')[2]}"


def _uses_one_stream(block: list[ast.stmt]) -> bool:
    return all(
        _DEVICE_GUARD.match(ast.unparse(each.items[0])) and _uses_one_stream(each.body)
        for each in block
        if isinstance(each, ast.With)
    )
