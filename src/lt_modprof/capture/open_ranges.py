"""Ends the user's ranges that are still open when a window stops, as one around a whole iteration is.

A range that outlived its profiler would write into freed memory once the next one is open.
"""

from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any

import torch
from torch.profiler import record_function

from lt_modprof.capture import dynamo
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches


class OpenRanges:
    def __init__(self) -> None:
        self._records: list[object] = []  # of all that were entered. To end one twice does nothing

    def install(self, patches: Patches) -> None:
        records, recorded_thread = self._records, get_ident()

        def noting(original: Callable[..., Any]) -> Callable[..., Any]:
            def __enter__(self: Any) -> Any:
                entered = original(self)
                if not dynamo.is_compiling() and get_ident() == recorded_thread:
                    records.append(self.record)
                return entered

            dynamo.hide_from_dynamo(__enter__.__code__)
            return wraps(original)(__enter__)

        patches.wrap(Patch.USER_RANGES, record_function, "__enter__", noting)

    def end_all(self) -> None:
        """The innermost first."""
        while self._records:
            torch.ops.profiler._record_function_exit._RecordFunction(self._records.pop())
