"""The process that analyses one window while training goes on.

A thread would not do: decoding holds the GIL. It starts during the warm-up and waits for one line.
"""

import gc
import os
import shutil
import sys
from contextlib import suppress

import msgspec

from lt_modprof.analysis.summary import summarise
from lt_modprof.errors import describe
from lt_modprof.reporters.tensorboard.open_trace import OpenTrace

RAW_TRACE = "raw.json"
FINISHED_TRACE = "finished.json.gz"
PROFILE = "profile.json"
ANALYSED = "modprof: analysed"
FAILED = "modprof: failed: "


def main(scratch: str) -> None:
    gc.disable()
    with suppress(AttributeError, OSError):
        os.nice(10)  # training has first claim on the cores
    if not sys.stdin.readline():  # the training process is gone
        shutil.rmtree(scratch, ignore_errors=True)
        return
    try:
        trace = OpenTrace.read(os.path.join(scratch, RAW_TRACE))
        with open(os.path.join(scratch, PROFILE), "wb") as file:
            file.write(msgspec.json.encode(summarise(trace.attribution)))
        print(ANALYSED, flush=True)  # metrics need not wait for the rest
        with open(os.path.join(scratch, FINISHED_TRACE), "wb") as file:
            trace.write_for_tensorboard(file)
    except Exception as error:
        reason = describe(error).removeprefix(os.path.join(scratch, RAW_TRACE) + ": ")
        print(FAILED + ascii(reason)[1:-1], flush=True)
        os._exit(1)
    os._exit(0)  # skips freeing millions of objects
