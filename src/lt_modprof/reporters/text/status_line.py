"""A status line for commands that turn out to be slow."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from lt_modprof.reporters.sections.values import printable

QUIET_SECONDS = 2.0
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def status_line(stream: TextIO | None) -> Iterator[Callable[[str], None]]:
    """Yields the function that sets the activity. Shows nothing unless the stream is a terminal."""
    activity = "working"
    finished = threading.Event()
    began = time.monotonic()

    def set_activity(text: str) -> None:
        nonlocal activity
        activity = text

    def show() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        while not finished.is_set():
            line = f"{time.monotonic() - began:.0f} s: {printable(activity)}"
            print(_CLEAR_LINE + line[:78], end="", file=stream, flush=True)
            finished.wait(0.25)
        print(_CLEAR_LINE, end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    if stream is not None and stream.isatty():
        thread.start()
    try:
        yield set_activity
    finally:
        finished.set()
        if thread.is_alive():
            thread.join()
