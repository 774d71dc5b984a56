"""Telling a framework's objects apart without importing the framework."""

import sys


def class_names(instance: object) -> set[str]:
    """The names of its class and of all its bases. A name covers both Lightning packages."""
    return {kind.__name__ for kind in type(instance).__mro__}


def framework_version(trainer: object) -> str | None:
    """Of the package that its base class `Trainer` is from."""
    bases = [kind for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"]
    package = sys.modules.get(bases[-1].__module__.partition(".")[0]) if bases else None
    version = getattr(package, "__version__", None)
    return None if version is None else str(version)
