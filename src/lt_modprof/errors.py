"""How failures are told: bad input is an error, our own failure during training is a warning."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lt_modprof.redaction import without_secrets


class InputError(ValueError):
    """A file or request that cannot be served. The message is one line that names the cause."""

    path: str | None = None  # of the file that could not be read

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class NotATrace(InputError):
    """A file that is something else, as opposed to a damaged trace."""


class ProfilerBusy(InputError):
    def __init__(self) -> None:
        super().__init__("another torch profiler is running, and two at once would crash the process")


def warn(message: str) -> None:
    text = f"lt_modprof: {without_secrets(message)}"
    try:
        warnings.warn(text, UserWarning, stacklevel=2)
    except Warning:
        # `-W error` must not turn our warning into the end of a training run.
        import logging

        logging.getLogger("lt_modprof").warning(text)


def describe(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    return without_secrets(f"{type(error).__name__}: {error}")


def traceback_of(error: BaseException) -> str:
    return without_secrets(_full_traceback(error))


def _full_traceback(error: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(error))


@contextmanager
def errors_without_secrets() -> Iterator[None]:
    """For the calls whose errors reach the user's code. A file system's own may quote the URL."""
    try:
        yield
        return
    except Exception as error:
        if (text := _full_traceback(error)) == without_secrets(text):
            raise
        # The most specific class that takes just a message, so that `except FileNotFoundError` still works.
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, OSError | InputError)]
        kind = next((each for each in kinds if each.__module__ in ("builtins", __name__)), OSError)
        cleaned = kind(without_secrets(str(error)) if kind is type(error) else describe(error))
    raise cleaned from None


@contextmanager
def warn_on_failure(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"could not {action} ({describe(error)}). Training goes on.")
