"""Writes each window's trace and profile into the log folder, in order, off the training thread."""

import glob
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from tempfile import gettempdir, mkdtemp
from time import monotonic
from typing import IO

from lt_modprof.profiles.schema import ProfileData, Run
from lt_modprof.recording.distributed.run_identity import RunIdentity
from lt_modprof.recording.pipeline.background import Background
from lt_modprof.storage import filesystem, layout
from lt_modprof.trace.document import encode_profile

_MAX_WAITING_TRACES = 4  # they wait in the temporary folder, which may be memory
_CHUNK = 1 << 20
_PROFILE_DELAY_S = 1.0


def discard(temporary_path: str) -> None:
    """A file that is open stays readable, and no kill can leave it behind."""
    shutil.rmtree(os.path.dirname(temporary_path), ignore_errors=True)


class _CancelledError(Exception):
    pass


class WindowFiles:
    def __init__(
        self,
        dirpath: Callable[[], str],
        keep_last: int | None,
        background: Background,
        identity: Callable[[], RunIdentity] = RunIdentity,
    ) -> None:
        """`dirpath` and `identity` may wait for rank 0, so only background tasks call them."""
        self.dirpath = dirpath
        self.keep_last = keep_last
        self._background = background
        self._identity = cache(identity)
        self._token = os.urandom(8).hex()
        self._scratch_prefix = os.path.join(gettempdir(), f"lt_modprof-{self._token}-")
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._writer: Future[None] | None = None
        self._stems: dict[Run, str] = {}
        self._kept: deque[str] | None = None  # only this run's traces: another may share the folder
        self._waiting: set[IO[bytes]] = set()
        self._held: tuple[Run, ProfileData] | None = None  # only the writer touches it
        self._held_until = 0.0
        self._cancelled = False

    def run_id(self) -> str:
        return self._identity().id

    def leftovers(self) -> list[str]:
        """Globs of the local paths that exist only while a window is on its way."""
        patterns = [glob.escape(self._scratch_prefix) + "*"]
        if partial_file := filesystem.local_path(self._partial()):
            patterns.append(glob.escape(partial_file))
        return patterns

    @contextmanager
    def temporary_path(self) -> Iterator[str]:
        """For a trace, in a private folder of its own. If the block fails, that is removed."""
        parent, prefix = os.path.split(self._scratch_prefix)
        path = os.path.join(mkdtemp(prefix=prefix, dir=parent), "trace.json")
        try:
            yield path
        except BaseException:
            discard(path)
            raise

    def add_trace(self, run: Run, trace: IO[bytes], is_raw: bool) -> None:
        """Closes `trace` when it is done."""
        if len(self._waiting) >= _MAX_WAITING_TRACES:
            trace.close()
            self._background.note(f"dropped a trace: {self.dirpath()} is slower than windows are recorded.")
            return
        self._waiting.add(trace)
        self._jobs.put(partial(self._write_trace, run, trace, is_raw))

    def add_profile(self, profile: ProfileData, run: Run) -> None:
        """The newest is held for a moment: a run that ends now gives it again, with the whole budget."""
        self._jobs.put(partial(self._hold, run, profile))

    def start(self) -> None:
        self._writer = self._writer or self._background.start("write files", self._write_in_order)

    def finish(self) -> "Future[None] | None":
        """Done once all that was added has been written."""
        self._jobs.put(None)
        return self._writer

    def cancel(self) -> None:
        """Write no more. The writer may be stuck in the middle of a file, so remove that from here."""
        self._cancelled = True
        self._background.note("gave up waiting for the last window's files to be written.")
        self._background.start("remove an unfinished file", self._remove_partial)

    def _write_in_order(self) -> None:
        for job in iter(self._next_job, None):
            self._run(job)
        self._run(self._write_held)
        self._remove_scratch()

    def _next_job(self) -> Callable[[], None] | None:
        """What has been added comes first, so that it can replace a profile that is held."""
        if self._held is None:
            return self._jobs.get()
        try:
            return self._jobs.get(timeout=max(self._held_until - monotonic(), 0))
        except Empty:
            return self._write_held

    def _run(self, job: Callable[[], None]) -> None:
        with self._background.noting_failure(f"write to {self.dirpath()}"), suppress(_CancelledError):
            job()

    def _remove_scratch(self) -> None:
        for folder in glob.glob(glob.escape(self._scratch_prefix) + "*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _write_trace(self, run: Run, trace: IO[bytes], is_raw: bool) -> None:
        suffix = layout.RAW_TRACE_SUFFIX if is_raw else layout.TRACE_SUFFIX
        try:
            with self._writing(run, suffix) as file:
                while not self._cancelled and (chunk := trace.read(_CHUNK)):
                    file.write(chunk)
        finally:
            trace.close()
            self._waiting.discard(trace)
        if self.keep_last is not None:
            # With 0, only a failed window has a trace.
            self._remove_old_traces(run, self._stems[run] + suffix, max(self.keep_last, 1))

    def _remove_old_traces(self, run: Run, newest: str, keep: int) -> None:
        if self._kept is None:
            self._kept = deque(path for path in self._earlier_traces(run) if path != newest)
        self._kept.append(newest)
        while len(self._kept) > keep:
            with suppress(FileNotFoundError):
                filesystem.remove(self._kept.popleft())

    def _earlier_traces(self, run: Run) -> list[str]:
        """From the folders, since a checkpoint knows nothing of those that were written after it."""
        identity, dirpath, found = self._identity(), self.dirpath(), []
        for folder in (*identity.earlier_folders(dirpath), dirpath):
            with suppress(OSError):  # a folder may be gone, or allow writing but no listing
                found += layout.traces_of(folder, identity.id, run.stage, run.rank)
        return found

    def _hold(self, run: Run, profile: ProfileData) -> None:
        if self._held is not None and self._held[0] != run:
            self._run(self._write_held)
        self._held, self._held_until = (run, profile), monotonic() + _PROFILE_DELAY_S

    def _write_held(self) -> None:
        if self._held is None:
            return
        (run, profile), self._held = self._held, None
        with self._writing(run, layout.PROFILE_SUFFIX) as file:
            file.write(encode_profile(profile, compressed=True))

    @contextmanager
    def _writing(self, run: Run, suffix: str) -> Iterator[IO[bytes]]:
        if self._cancelled:
            raise _CancelledError
        if run not in self._stems:
            self._stems = dict(list(self._stems.items())[-64:])
            folder = layout.new_folder(self.dirpath(), run)
            self._stems[run] = filesystem.join(folder, layout.new_stem(self.run_id()))
        with filesystem.write_whole(self._stems[run] + suffix, self._partial()) as file:
            yield file
            if self._cancelled:
                raise _CancelledError

    def _partial(self) -> str:
        return filesystem.join(self.dirpath(), f".{self._token}.partial")

    def _remove_partial(self) -> None:
        self._remove_scratch()
        with suppress(OSError):
            filesystem.remove(self._partial())
