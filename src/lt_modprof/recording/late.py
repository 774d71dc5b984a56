"""The modules that recording needs only once there is a window, so that they do not delay a job's start."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lt_modprof import api
    from lt_modprof.analysis import findings
    from lt_modprof.reporters import text
    from lt_modprof.reporters.text import terminal

__all__ = ["api", "findings", "import_all", "terminal", "text"]

_HOMES = {
    "api": "api",
    "findings": "analysis.findings",
    "terminal": "reporters.text.terminal",
    "text": "reporters.text",
}


def import_all() -> None:
    """For the training thread. A fork during another thread's import could deadlock the child."""
    for name in _HOMES:
        __getattr__(name)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"lt_modprof.{_HOMES[name]}")
