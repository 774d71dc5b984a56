"""Telling a framework's objects apart without importing the framework."""


def class_names(instance: object) -> set[str]:
    """The names of its class and of all its bases. A name covers both Lightning packages."""
    return {kind.__name__ for kind in type(instance).__mro__}
