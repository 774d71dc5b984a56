"""Which module of my model is slow in training, why, and since when?"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lt_modprof.api import Profile, diff, load
    from lt_modprof.integrations.lightning.module_profiler import ModuleProfiler
    from lt_modprof.integrations.plain.profile_block import profile
    from lt_modprof.regression.alerts import Alert

__all__ = ["Alert", "ModuleProfiler", "Profile", "diff", "load", "profile"]

# Imported on first use: torch and Lightning take seconds to load, and reports need neither.
_HOMES = {
    "Alert": "regression.alerts",
    "ModuleProfiler": "integrations.lightning.module_profiler",
    "Profile": "api",
    "diff": "api",
    "load": "api",
    "profile": "integrations.plain.profile_block",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
