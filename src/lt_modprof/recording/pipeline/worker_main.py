"""The process that analyses windows while training goes on. A thread would not do: decoding holds the GIL.

Each line of its standard input names a method of `TraceJobs` and a path, and gets one answer.
"""

import gc
import glob
import json
import os
import shutil
import struct
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, TYPE_CHECKING, NoReturn

from lt_modprof.errors import describe

if TYPE_CHECKING:
    from lt_modprof.recording.pipeline.trace_jobs import TraceJobs

READY = b"modprof: ready\n"
HEADER = struct.Struct("!?Q")  # before each answer: whether it tells of a failure, and its length


def new_jobs() -> "TraceJobs":
    from lt_modprof.recording.pipeline.trace_jobs import TraceJobs

    return TraceJobs()


def main(parent: int, leftovers: Sequence[str]) -> None:
    """`leftovers` are globs of what to remove if the training process dies with no chance to do so."""
    answers = os.fdopen(os.dup(1), "wb")
    threading.Thread(target=_watch, args=(parent, leftovers), daemon=True).start()
    jobs = new_jobs()  # while the trainer can still read why an import fails
    for descriptor in (1, 2):  # a stray print must not get among the answers
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    with suppress(OSError):
        answers.write(READY)
        answers.flush()
        for line in sys.stdin.buffer:
            job, path = json.loads(line)
            _answer(jobs, job, path, answers)
            if job == "finish_trace":
                gc.collect()  # automatic collection is off
                gc.freeze()  # what is left is modules, at which later ones need not look
    jobs.finish_trace(None)  # closes the raw trace, which Windows would not remove
    _clean_up_and_exit(leftovers)


def _answer(jobs: "TraceJobs", job: str, path: str | None, answers: IO[bytes]) -> None:
    failed = False
    try:
        content = getattr(jobs, job)(path)
    except Exception as error:
        failed, content = True, describe(error).encode(errors="backslashreplace")
    answers.writelines([HEADER.pack(failed, len(content)), content])
    answers.flush()


def _watch(parent: int, leftovers: Sequence[str]) -> None:
    """The end of the input does not tell: DataLoader workers inherit the pipe, and we may be busy."""
    # On Windows the parent is a virtual environment's launcher, and nothing inherits the pipe.
    while os.name == "nt" or os.getppid() == parent:
        time.sleep(0.25)
    _clean_up_and_exit(leftovers)


def _clean_up_and_exit(leftovers: Sequence[str]) -> NoReturn:
    for pattern in leftovers:
        for path in glob.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                os.remove(path)
    os._exit(0)  # skips freeing millions of objects
