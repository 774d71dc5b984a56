"""How failures are told: bad input is an error, our own failure during training is a warning."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file or request that cannot be served. The message is one line that names the cause."""


class NotATrace(InputError):
    """A file that is something else, as opposed to a damaged trace."""


def warn(message: str) -> None:
    text = f"lt_modprof: {message}"
    try:
        warnings.warn(text, UserWarning, stacklevel=2)
    except Warning:
        # `-W error` must not turn our warning into the end of a training run.
        import logging

        logging.getLogger("lt_modprof").warning(text)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


@contextmanager
def warn_on_failure(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"could not {action} ({describe(error)}). Training goes on.")
