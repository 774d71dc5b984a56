"""Has Inductor compile a graph once more if its cache holds it without our notes.

Keys stay the same, and no entry is changed or removed. The cache can hold several entries for a key, and
takes the first whose guards pass. So for our own look-ups we fail the guards of those without notes, and
Inductor adds one with notes, which serves runs without us as well. AOTAutograd's cache refers to these
entries, so it misses with them.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from lt_modprof.capture.compiled import known_graphs
from lt_modprof.capture.compiled.graph_notes import GraphNotes, attach_notes, read_notes
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.errors import warn

_COMPILING_AGAIN = (
    "torch.compile's cache does not say which module each kernel serves, so this run compiles its cached "
    "code once more. Later runs with this cache will not."
)


class _Lookup(threading.local):
    structure: str | None = None  # set only during a look-up: torch also copies the graphs that it saves
    passed_over = False


class NotedEntriesOnly:
    def __init__(self, current_structure: Callable[[], str | None]) -> None:
        """`current_structure` is that of the members of the graph which this thread is compiling."""
        self._current_structure = current_structure
        self._lookup = _Lookup()
        self._has_told = False

    def install(self, patches: Patches) -> None:
        from torch._inductor.codecache import FxGraphCache
        from torch._inductor.output_code import CompiledFxGraph

        save, look_up = FxGraphCache._save_graph, FxGraphCache._lookup_graph
        restore = getattr(CompiledFxGraph, "__setstate__", _set_attributes)

        def save_graph(key: str, compiled: Any, *args: Any, **kwargs: Any) -> Any:
            with known_graphs.failure_noted():
                self._mark_as_tried(compiled)
            return save(key, compiled, *args, **kwargs)

        def set_state(entry: Any, state: Any) -> None:
            restore(entry, state)
            with known_graphs.failure_noted():
                self._pass_over_if_unnoted(entry)

        def lookup_graph(*args: Any, **kwargs: Any) -> Any:
            with known_graphs.failure_noted():
                self._begin_lookup()
            try:
                found = look_up(*args, **kwargs)
            finally:
                self._lookup.structure = None
            with known_graphs.failure_noted():
                self._tell_of_miss(found[0])
            return found

        patches.set(Patch.COMPILE_CACHE, FxGraphCache, "_save_graph", staticmethod(save_graph))
        patches.set(Patch.COMPILE_CACHE, CompiledFxGraph, "__setstate__", set_state)
        patches.set(Patch.COMPILE_CACHE, FxGraphCache, "_lookup_graph", staticmethod(lookup_graph))

    def _mark_as_tried(self, compiled: Any) -> None:
        """Or a graph that we cannot follow would be compiled again in every run."""
        structure = self._current_structure()
        if structure is not None and read_notes(compiled, structure) is None:
            attach_notes(compiled, GraphNotes(structure, calls=None))

    def _begin_lookup(self) -> None:
        self._lookup.passed_over = False
        if _a_miss_is_harmless():
            self._lookup.structure = self._current_structure()

    def _pass_over_if_unnoted(self, entry: Any) -> None:
        structure = self._lookup.structure
        if structure is not None and read_notes(entry, structure) is None:
            entry.guards_expr = "False"
            self._lookup.passed_over = True

    def _tell_of_miss(self, entry: object) -> None:
        if entry is None and self._lookup.passed_over and not self._has_told:
            self._has_told = True
            warn(_COMPILING_AGAIN)


def _set_attributes(entry: object, state: dict[str, Any]) -> None:
    vars(entry).update(state)


def _a_miss_is_harmless() -> bool:
    """Compiling fails in a folder that is read-only, and with these settings torch raises on a miss."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    if getattr(torch._functorch.config, "strict_autograd_cache", False):
        return False
    if getattr(torch._dynamo.config, "strict_precompile", False):
        return False
    return os.access(cache_dir(), os.W_OK)
