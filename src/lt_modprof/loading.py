"""From a path to a profile: the one way that the callback's helper, `load` and the command line all take."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from lt_modprof.analysis.attribution import Attribution, attribute
from lt_modprof.analysis.ranks import merge
from lt_modprof.analysis.summary import summarise, without_gc
from lt_modprof.errors import InputError
from lt_modprof.model import ProfileData
from lt_modprof.outputs.profiler_tab import write_trace
from lt_modprof.trace import content, document, layout, storage
from lt_modprof.trace.content import DEFAULT_MAX_BYTES, Content
from lt_modprof.trace.document import Document, Event
from lt_modprof.trace.reader import read_trace

Progress = Callable[[str], None]


def _silent(activity: str) -> None:
    pass


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        with without_gc():
            yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


@dataclass
class OpenTrace:
    """A trace with everything needed both to summarise it and to write it out again."""

    content: Content
    document: Document[Event]
    attribution: Attribution

    @classmethod
    def read(cls, path: str, max_bytes: int = DEFAULT_MAX_BYTES) -> "OpenTrace":
        with _reading(path):
            decoded, text = document.decode(content.read(path, max_bytes))
            if decoded.events is None:
                raise InputError("it is a saved profile, and this needs a trace")
            return cls(text, decoded, attribute(read_trace(decoded, text)))

    def write_for_tensorboard(self, file: IO[bytes]) -> None:
        with without_gc():
            write_trace(file, self.content, self.document, self.attribution)


def load_file(path: str, max_bytes: int = DEFAULT_MAX_BYTES, progress: Progress = _silent) -> ProfileData:
    name = os.path.basename(path)
    with _reading(path):
        progress(f"reading {name}")
        decoded, text = document.decode(content.read(path, max_bytes))
        if decoded.events is None:
            return document.decode_profile(text, decoded.schema_version or 0)
        progress(f"analysing {len(decoded.events):,} events of {name}")
        trace = read_trace(decoded, text)
        del decoded, text  # the larger part of the memory
        return summarise(attribute(trace))


def newest_window(folder: str) -> layout.Window:
    windows = layout.find_windows(folder)
    if not windows:
        raise InputError(f"{folder}: it holds no traces or saved profiles")
    return windows[-1]


def load_window(
    window: layout.Window, max_bytes: int = DEFAULT_MAX_BYTES, progress: Progress = _silent
) -> ProfileData:
    """Merge the ranks, holding one trace at a time."""

    def ranks() -> Iterator[ProfileData]:
        workers: set[str] = set()
        seen: set[int] = set()
        window_identity = None
        for recording in window.recordings:
            if recording.worker in workers and not window.name:
                continue  # an older window of the same process
            workers.add(recording.worker)
            profile = load_file(recording.path, max_bytes, progress)
            run = profile.run
            window_identity = window_identity or (run.world_size, run.step)
            if run.rank not in seen and (run.world_size, run.step) == window_identity:
                seen.add(run.rank)
                yield profile
                if len(seen) == run.world_size:
                    return

    return merge(ranks())


def load_path(path: str, max_bytes: int = DEFAULT_MAX_BYTES, progress: Progress = _silent) -> ProfileData:
    try:
        is_folder = storage.is_folder(path)
    except (ImportError, ValueError, OSError) as error:  # such as a URL whose scheme needs another package
        raise InputError(f"{path}: {error}") from None
    if is_folder:
        return load_window(newest_window(path), max_bytes, progress)
    return load_file(path, max_bytes, progress)
