"""Module ranges around torchmetrics' `update()` and `compute()`, which do not go through `__call__`.

torchmetrics keeps these two in each instance's dictionary, where nothing of ours may go. So for the length
of a window, the classes of the model's metrics get a `__getattribute__` that wraps them on the way out.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from lt_modprof.capture import dynamo
from lt_modprof.capture.dynamo import is_compiling
from lt_modprof.capture.module_names import ModuleNames
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.ranges import Ranges

_METHODS = frozenset(("update", "compute"))


class MetricRanges:
    def __init__(self, names: ModuleNames, ranges: Ranges) -> None:
        package = sys.modules.get("torchmetrics")
        kinds = tuple(
            getattr(package, name) for name in ("Metric", "MetricCollection") if hasattr(package, name)
        )
        self._names = names.by_id
        self._ranges = ranges
        in_use = {type(module) for module in names.modules() if isinstance(module, kinds)}
        self._lookups = {kind: self._lookup(kind) for kind in in_use}
        self._patches = Patches()

    def install(self, patches: Patches) -> None:
        if not self._lookups:
            return
        patches.add(Patch.METRIC_CALLS, "__getattribute__", self._patches.undo)
        # Dynamo refuses to trace a module that has a `__getattribute__`.
        dynamo.around_compilation(patches, self._patches.undo, self._patch)
        self._patch()

    def _patch(self) -> None:
        self._patches.undo()
        for kind, lookup in self._lookups.items():
            self._patches.set(Patch.METRIC_CALLS, kind, "__getattribute__", lookup)

    def _lookup(self, kind: type) -> Callable[[Any, str], Any]:
        original: Callable[..., Any] = kind.__getattribute__
        names, in_range, dynamo_file = self._names, self._in_range, dynamo.dynamo_entry_file()

        # Dynamo may be watching, and only this frame is hidden from it: hence the loop in place.
        def __getattribute__(metric: Any, name: str) -> Any:
            value = original(metric, name)
            found = names.get(id(metric)) if name in _METHODS else None
            if found is None or found.range is None or is_compiling():
                return value
            frame: Any = sys._getframe()
            while frame is not None:
                if frame.f_code.co_filename == dynamo_file:
                    return value  # compiled code and its guards must see what they always see
                frame = frame.f_back
            return in_range(value, found.range)

        dynamo.hide_from_dynamo(__getattribute__.__code__)
        return __getattribute__

    def _in_range(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        ranges = self._ranges

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not ranges.recording:  # the caller may keep us beyond the window
                return method(*args, **kwargs)
            opened = ranges.begin(name)
            try:
                return method(*args, **kwargs)
            finally:
                ranges.end(opened)

        return call
