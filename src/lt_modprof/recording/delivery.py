"""Takes one exported trace through the helper process and into the log folder, off the training thread."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from bisect import insort
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from lt_modprof.errors import describe, warn
from lt_modprof.recording import helper
from lt_modprof.schema import ProfileData, Run
from lt_modprof.trace import layout, storage
from lt_modprof.trace.document import decode_profile, save_profile

TIMEOUT_VARIABLE = "LT_MODPROF_TIMEOUT_S"
_DEFAULT_TIMEOUT_S = 120.0
# Not multiprocessing, which would import the user's script again.
_HELPER_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from lt_modprof.recording.helper import main; main(sys.argv[1])"
)


def timeout_s() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        seconds = float(text) if text else _DEFAULT_TIMEOUT_S
    except ValueError:
        seconds = -1
    if not 0 < seconds < threading.TIMEOUT_MAX:
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}")
    return seconds


class KeptTraces:
    """Removes only what this run wrote: another run may share the folder."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._paths: list[tuple[int, str]] = []  # with the step, since windows may finish out of order
        self._lock = threading.Lock()

    def add(self, path: str, step: int) -> None:
        if self.limit is None:
            return
        with self._lock:
            insort(self._paths, (step, path))
            while len(self._paths) > max(
                self.limit, 1
            ):  # with a limit of 0, only a failed window has a trace
                with suppress(FileNotFoundError):
                    storage.remove(self._paths.pop(0)[1])


class Delivery:
    def __init__(self, dirpath: str, kept_traces: KeptTraces) -> None:
        """Starts the helper, so that it is ready when the window ends."""
        self._dirpath = dirpath
        self._kept_traces = kept_traces
        self._timeout = timeout_s()
        self._scratch = tempfile.mkdtemp(prefix="lt_modprof-")
        self.raw_trace = os.path.join(self._scratch, helper.RAW_TRACE)
        self._answered = threading.Event()
        self._profile: ProfileData | None = None
        self._stem: str | None = None
        self._failure: str | None = None
        self._problems: list[str] = []
        self._thread: threading.Thread | None = None
        self.process: subprocess.Popen[bytes] | None = None
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _HELPER_PROGRAM, self._scratch, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the training process, which then ends this one
            )
        except OSError as error:
            self._failure = f"the helper process did not start: {error}"

    def send(self, run: Run) -> None:
        self._in_background(lambda: self._deliver(run))

    @property
    def answered(self) -> bool:
        return self._answered.is_set()

    @property
    def finished(self) -> bool:
        return self._thread is not None and not self._thread.is_alive()

    def profile(self) -> ProfileData | None:
        """Waits for the analysis, for a bounded time."""
        if not self._answered.wait(self._timeout):
            self._kill(
                f"the helper process took over {self._timeout:g} s; {TIMEOUT_VARIABLE} raises that limit"
            )
            self._answered.wait(self._timeout)
        self._tell_problems()
        return self._profile

    def save_again(self, profile: ProfileData) -> None:
        """Replace the saved profile with one that knows more."""
        self._in_background(lambda: self._save(profile))

    def close(self, patience_s: float | None = None) -> None:
        """Wait for the files, and leave no process, thread or temporary file."""
        try:
            if self._thread is not None:
                self._thread.join(min(patience_s or self._timeout, self._timeout))
        finally:
            self._kill("training ended before the helper process did")
            if self._thread is not None:
                self._thread.join(self._timeout)  # it now keeps the raw trace
                if self._thread.is_alive():
                    self._problems.append(f"gave up waiting for files to be written to {self._dirpath}.")
            self._clean_up()
            self._tell_problems()

    def _in_background(self, work: Callable[[], None]) -> None:
        previous = self._thread

        def after_previous() -> None:
            if previous is not None:
                previous.join()
            work()

        thread = threading.Thread(target=after_previous, name="lt_modprof", daemon=True)
        thread.start()
        self._thread = thread

    def _deliver(self, run: Run) -> None:
        try:
            with self._noting("read the window's profile"):
                self._profile = self._receive(run)
            if self._profile is None:
                self._problems.append(
                    f"could not analyse the window ({self._failure}). Its raw trace is kept."
                )
            self._answered.set()
            with self._noting(f"write to {self._dirpath}"):
                self._stem = storage.join(layout.new_folder(self._dirpath, run), layout.new_stem())
                if self._profile is not None:
                    save_profile(self._profile, self._stem + layout.PROFILE_SUFFIX)
                if source := self._best_trace():
                    is_raw = source == self.raw_trace
                    trace = self._stem + (layout.RAW_TRACE_SUFFIX if is_raw else layout.TRACE_SUFFIX)
                    storage.copy(source, trace)
                    self._kept_traces.add(trace, run.step or 0)
        finally:
            self._answered.set()
            self._kill("")
            self._clean_up()

    def _receive(self, run: Run) -> ProfileData | None:
        process = self.process
        if process is None or process.stdin is None or process.stdout is None:
            return None
        with suppress(OSError):  # it has died, which shows below
            process.stdin.write(b"\n")
        last_words = ""
        for line in process.stdout:
            last_words = line.decode(errors="replace").strip()
            if last_words == helper.ANALYSED:
                with open(os.path.join(self._scratch, helper.PROFILE), "rb") as file:
                    profile = decode_profile(file.read())
                return replace(profile, run=replace(run, gpu=profile.run.gpu, extras=profile.run.extras))
        ending = f"the helper process ended with status {process.wait()}. {last_words}".strip()
        told = last_words.startswith(helper.FAILED)
        self._failure = self._failure or (last_words.removeprefix(helper.FAILED) if told else ending)
        return None

    def _best_trace(self) -> str | None:
        if self.process is not None and self._profile is not None:
            if self._kept_traces.limit == 0:
                return None
            with suppress(subprocess.TimeoutExpired):
                if self.process.wait(self._timeout) == 0:
                    return os.path.join(self._scratch, helper.FINISHED_TRACE)
            self._problems.append("could not prepare a trace for TensorBoard. The raw trace is kept.")
        return self.raw_trace

    def _save(self, profile: ProfileData) -> None:
        if self._stem is not None:
            with suppress(Exception):  # the first version is there, or its failure has been told
                save_profile(profile, self._stem + layout.PROFILE_SUFFIX)

    def _kill(self, reason: str) -> None:
        if self.process is not None and self.process.poll() is None:
            self._failure = self._failure or reason
            self.process.kill()

    def _clean_up(self) -> None:
        if self.process is not None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(self._timeout)
            for pipe in filter(None, (self.process.stdin, self.process.stdout)):
                pipe.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    @contextmanager
    def _noting(self, action: str) -> Iterator[None]:
        """Warnings are left for the training thread, whose filters and handlers the user has set."""
        try:
            yield
        except Exception as error:
            self._problems.append(f"could not {action} ({describe(error)}).")

    def _tell_problems(self) -> None:
        while self._problems:
            warn(self._problems.pop(0))
