"""Ranges around library code that waits for the GPU, so that the user is not told to fix those waits."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.trace.names import LIBRARY_PREFIX

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOGGING = "trainer.connectors.logger_connector"
# Module, class, method, and what to call it. One that is not loaded, or has moved, is passed over.
_METHODS = (
    ("loops.training_epoch_loop", "_TrainingEpochLoop", "_broadcast_sigterm_tensor", "SIGTERM check"),
    (f"{_LOGGING}.logger_connector", "_LoggerConnector", "log_metrics", "logging"),
    (f"{_LOGGING}.result", "_ResultCollection", "metrics", "logging"),
)


def mark_library_code(
    patches: Patches, begin: Callable[[str], object], end: Callable[[object], None]
) -> None:
    def in_range(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            opened = begin(name)
            try:
                return method(*args, **kwargs)
            finally:
                end(opened)

        return call

    for package in _PACKAGES:
        for module, class_name, method, purpose in _METHODS:
            owner = getattr(sys.modules.get(f"{package}.{module}"), class_name, None)
            wrapper_of = partial(in_range, f"{LIBRARY_PREFIX}Lightning's {purpose}")
            patches.wrap(Patch.LIGHTNING_WAITS, owner, method, wrapper_of)
