"""Starts the worker process and passes it traces. Only `serve` and `kill` are for the training thread."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import IO

from lt_modprof.errors import InputError
from lt_modprof.recording.pipeline import worker_main
from lt_modprof.recording.pipeline.window_files import WindowFiles

if sys.platform == "linux":
    import fcntl

# Not multiprocessing, which would import the user's script again.
_PROGRAM = (
    "import gc; gc.disable(); import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]); "
    "from lt_modprof.recording.pipeline.worker_main import main; main(*arguments)"
)
_ENDED = "training ended before the worker process did"
_NICENESS = 10  # training has first claim on the cores
_PIPE_BYTES = 1 << 20  # the most that Linux grants by default
_CHUNK = 8 << 20  # large, since this thread has to win the GIL back after each
# Ctrl-C, a scheduler's notice and the like go to every process of a job, and are meant for the trainer.
_TRAINERS_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Worker:
    """One process for all stages of a run. If it dies, the next trace starts another.

    A stage is known by its files, whose leftovers the process removes if the trainer is killed.
    """

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._stages: set[WindowFiles] = set()
        self._lock = threading.RLock()
        self._is_ready = False
        self._why_killed: str | None = None

    def serve(self, stage: WindowFiles) -> None:
        self._stages.add(stage)

    def start(self) -> None:
        with self._lock:
            if not self._stages or _is_frozen() or (self.process is not None and self.process.poll() is None):
                return
            self._reap()
            self._is_ready, self._why_killed = False, None
            self.process = _launch([path for stage in list(self._stages) for path in stage.leftovers()])
            if not self._stages:  # the last has left meanwhile
                self._reap()

    def try_to_start(self) -> None:
        with suppress(OSError):
            self.start()

    def analyse(self, stage: WindowFiles, raw_trace: IO[bytes]) -> Generator[bytes, None, None]:
        """Yields the profile as JSON, and then the finished trace."""
        if _is_frozen():
            yield from worker_main.analyse(raw_trace.read())
            return
        with self._lock:
            if stage not in self._stages:
                raise InputError(_ENDED)
            try:
                self.start()
            except OSError as error:
                raise InputError(f"the worker process did not start: {error}") from None
            process = self.process
            if process is None or process.stdin is None or process.stdout is None:
                raise InputError(_ENDED)
            last_words = b""
            with suppress(EOFError, OSError):
                while not self._is_ready and (line := process.stdout.readline()):
                    self._is_ready = line.endswith(worker_main.READY)
                    last_words = b"" if self._is_ready else line
                _send(raw_trace, process.stdin.fileno())
                for _ in range(2):
                    failed, answer = worker_main.read_message(process.stdout)
                    if failed:
                        raise InputError(answer.decode())
                    try:
                        yield answer
                    except GeneratorExit:  # an answer left in the pipe would be taken for the next trace's
                        self._reap()
                        raise
                return
            self._reap()
            ending = f"the worker process ended with status {process.returncode}"
            raise InputError(self._why_killed or f"{ending}. {last_words.decode(errors='replace')}".strip())

    def kill(self, reason: str) -> None:
        if (process := self.process) is not None and process.poll() is None:
            self._why_killed = reason
            process.kill()

    def leave(self, stage: WindowFiles, has_traces_left: bool) -> None:
        """The process ends with the last stage, or sooner so that this one gets its raw traces back."""
        self._stages.discard(stage)
        if has_traces_left or not self._stages:
            self.kill(_ENDED)
        if not self._stages:
            with self._lock:
                self._reap()

    def _reap(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()


def _send(file: IO[bytes], pipe: int) -> None:
    """Unbuffered: a process that is forked meanwhile would inherit a buffer, and flush it again."""
    size, sent = os.fstat(file.fileno()).st_size, 0
    os.write(pipe, worker_main.HEADER.pack(False, size))
    if sys.platform == "linux":
        with suppress(OSError):  # some file systems refuse
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            while count := os.sendfile(pipe, file.fileno(), sent, size - sent):  # with no copy and no GIL
                sent += count
    file.seek(sent)
    chunk = memoryview(file.read(_CHUNK))
    while chunk:
        chunk = chunk[os.write(pipe, chunk) :] or memoryview(file.read(_CHUNK))


def _is_frozen() -> bool:
    """Then `sys.executable` is the user's application, which must not be launched again."""
    main = sys.modules.get("__main__")
    return not sys.executable or getattr(sys, "frozen", False) or hasattr(main, "__compiled__")


def _launch(leftovers: Sequence[str]) -> "subprocess.Popen[bytes]":
    arguments = json.dumps([list(map(str, sys.path)), os.getpid(), leftovers])
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.BELOW_NORMAL_PRIORITY_CLASS
    else:  # the child inherits this thread's mask, so it is safe from its first instruction on
        signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in _TRAINERS_SIGNALS])
    # In our own session: under Linux's autogroups, niceness counts only within one.
    process = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        creationflags=flags,
    )
    with suppress(AttributeError, OSError):
        os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + _NICENESS)
    return process
