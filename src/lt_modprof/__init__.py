"""Which module of my model is slow in training, why, and since when?"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lt_modprof.callback import ModuleProfiler
    from lt_modprof.loop import profile
    from lt_modprof.regression.alerts import Alert
    from lt_modprof.results import Profile, diff, load

__all__ = ["Alert", "ModuleProfiler", "Profile", "diff", "load", "profile"]

# Imported on first use: torch and Lightning take seconds to load, and reports need neither.
_HOMES = {
    "Alert": "regression.alerts",
    "ModuleProfiler": "callback",
    "Profile": "results",
    "diff": "results",
    "load": "results",
    "profile": "loop",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
