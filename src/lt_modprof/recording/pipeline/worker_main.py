"""The process that analyses windows while training goes on. A thread would not do: decoding holds the GIL.

It reads traces from its standard input, and answers each with a profile and then a finished trace.
"""

import gc
import io
import os
import shutil
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, NoReturn

import msgspec

from lt_modprof.analysis.summary import summarise
from lt_modprof.errors import describe
from lt_modprof.export.open_trace import OpenTrace

READY = b"modprof: ready\n"
HEADER = struct.Struct("!?Q")  # before each message: whether it tells of a failure, and its length


def analyse(raw_trace: bytes) -> Iterator[bytes]:
    trace = OpenTrace.from_bytes(raw_trace)
    yield msgspec.json.encode(summarise(trace.attribution))  # metrics need not wait for the rest
    finished = io.BytesIO()
    trace.write_for_tensorboard(finished)
    yield finished.getvalue()


def read_message(stream: IO[bytes]) -> tuple[bool, bytes]:
    header = stream.read(HEADER.size)
    if len(header) == HEADER.size:
        failed, length = HEADER.unpack(header)
        if len(content := stream.read(length)) == length:
            return failed, content
    raise EOFError


def main(parent: int, leftovers: Sequence[str]) -> None:
    """`leftovers` are the paths to remove if the training process dies with no chance to do so."""
    gc.freeze()  # automatic collection is off, and those after each trace need not look at the modules
    answers = os.fdopen(os.dup(1), "wb")
    for descriptor in (1, 2):  # a stray print must not get among the answers
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    threading.Thread(target=_watch, args=(parent, leftovers), daemon=True).start()
    with suppress(EOFError, OSError):
        answers.write(READY)
        answers.flush()
        while True:
            _answer(read_message(sys.stdin.buffer)[1], answers)
            gc.collect()
    _clean_up_and_exit(leftovers)


def _answer(raw_trace: bytes, answers: IO[bytes]) -> None:
    def send(content: bytes, failed: bool = False) -> None:
        answers.writelines([HEADER.pack(failed, len(content)), content])
        answers.flush()

    try:
        for answer in analyse(raw_trace):
            send(answer)
    except Exception as error:
        send(describe(error).encode(errors="backslashreplace"), failed=True)


def _watch(parent: int, leftovers: Sequence[str]) -> None:
    """The end of the input does not tell: DataLoader workers inherit the pipe, and we may be busy."""
    # On Windows the parent is a virtual environment's launcher, and nothing inherits the pipe.
    while os.name == "nt" or os.getppid() == parent:
        time.sleep(0.25)
    _clean_up_and_exit(leftovers)


def _clean_up_and_exit(leftovers: Sequence[str]) -> NoReturn:
    for path in leftovers:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            os.remove(path)
    os._exit(0)  # skips freeing millions of objects
