"""The worker process, as the trainer sees it: it takes a raw trace's path and returns a profile."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import IO

from lt_modprof.errors import InputError
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.pipeline import worker_main
from lt_modprof.recording.pipeline.background import Background
from lt_modprof.trace.document import decode_profile

TRAINING_ENDED = "training ended before the worker process did"
# Not multiprocessing, which would import the user's script again.
_PROGRAM = (
    "import gc; gc.disable(); import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]); "
    "from lt_modprof.recording.pipeline.worker_main import main; main(*arguments)"
)
_NICENESS = 10  # training has first claim on the cores
_LONGEST_END_S = 0.3  # a killed process first gives its memory back
# Ctrl-C, a scheduler's notice and the like go to every process of a job, and are meant for the trainer.
_TRAINERS_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Worker:
    """One process for all stages of a session. If it dies, the next trace starts another.

    Only `clean_up_if_killed`, `kill` and `close` are for the training thread. The others may block.
    """

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._leftovers: list[Callable[[], list[str]]] = []
        self._in_this_process = worker_main.new_jobs() if _is_frozen() else None
        self._lock = threading.RLock()
        self._is_ready = False
        self._is_closed = False
        self._why_killed: str | None = None

    def clean_up_if_killed(self, leftovers: Callable[[], list[str]]) -> None:
        """`leftovers` gives globs of what the process removes if the trainer is killed."""
        self._leftovers.append(leftovers)

    def warm_up(self) -> None:
        """If the process does not start, the analysis says so."""
        if self.process is None and self._in_this_process is None:
            with self._lock, suppress(InputError):
                self._start()

    def turn(self) -> AbstractContextManager[object]:
        """Hold it from `analyse` to `finish_trace`."""
        return self._lock

    def analyse(self, raw_trace: str) -> ProfileData:
        if self._in_this_process:
            return decode_profile(self._in_this_process.analyse(raw_trace))
        self._start()
        return decode_profile(self._ask("analyse", raw_trace))

    def finish_trace(self, target: str | None) -> None:
        """Writes the trace that was analysed last for TensorBoard, if there is a `target`, and forgets it."""
        if self._in_this_process:
            self._in_this_process.finish_trace(target)
        else:
            self._ask("finish_trace", target)

    def kill(self, reason: str) -> None:
        process = self.process
        if process is not None and process.poll() is None:
            self._why_killed = reason
            process.kill()

    def close(self) -> None:
        self._is_closed = True
        if self.process is None:
            return
        self.kill(TRAINING_ENDED)
        background = Background()
        with suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start no thread while they exit
            background.start("end the worker process", self._reap)
        background.join(_LONGEST_END_S)

    def _start(self) -> None:
        if self.process is not None and self.process.poll() is None:
            return
        self._reap()
        self._is_ready, self._why_killed = False, None
        if not self._is_closed:
            try:
                self.process = _launch([pattern for each in self._leftovers for pattern in each()])
            except OSError as error:
                raise InputError(f"the worker process did not start: {error}") from None
        if self._is_closed:  # perhaps only meanwhile
            self._reap()

    def _ask(self, job: str, path: str | None) -> bytes:
        process = self.process
        if process is None or process.stdin is None or process.stdout is None:
            raise InputError(TRAINING_ENDED)
        last_words = b""
        with suppress(EOFError, OSError):
            while not self._is_ready and (line := process.stdout.readline()):
                self._is_ready = line.endswith(worker_main.READY)
                last_words = b"" if self._is_ready else line
            # Unbuffered: a process that is forked meanwhile would inherit a buffer, and flush it again.
            os.write(process.stdin.fileno(), json.dumps([job, path]).encode() + b"\n")
            failed, length = worker_main.HEADER.unpack(_read(process.stdout, worker_main.HEADER.size))
            answer = _read(process.stdout, length)
            if failed:
                raise InputError(answer.decode())
            return answer
        self._reap()
        ending = f"the worker process ended with status {process.returncode}"
        raise InputError(self._why_killed or f"{ending}. {last_words.decode(errors='replace')}".strip())

    def _reap(self) -> None:
        with self._lock:
            process, self.process = self.process, None
            if process is None:
                return
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()


def _read(stream: IO[bytes], length: int) -> bytes:
    content = stream.read(length)
    if len(content) < length:
        raise EOFError
    return content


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
