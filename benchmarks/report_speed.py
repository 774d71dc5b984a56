"""`lt-modprof report` on a large recorded trace, beside other readers. Each is a whole process."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from common import TRACES, show

import lt_modprof

LARGEST = "v100_memory_nccl_train.pt.trace.json.gz"
TORCH_TB_PROFILER = """
import sys
from torch_tb_profiler.profiler.data import RunProfileData
RunProfileData.parse("worker", "span", sys.argv[1], sys.argv[2])
"""
# What an analysis in numpy would cost before it does anything, and so a limit to what that could gain.
ONLY_COLUMNS = """
import gc, os, sys
gc.disable()
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from collections import defaultdict
from itertools import count
import numpy, lt_modprof.cli.report_command, lt_modprof.reporters.text
from lt_modprof.trace.content import TraceSource
from lt_modprof.trace.pieces import TraceFile
def to_columns(pieces):
    numbers, columns = defaultdict(count().__next__), []
    for piece in pieces:
        events = [event for event in piece.events if event.cat != "ac2g" and event.args]
        spans = [event for event in events if event.dur is not None]
        memory = [event.args for event in events if event.args.size is not None]
        columns += map(numpy.array, (
            [numbers[event.cat, event.name, event.tid] for event in events],
            [event.ts or 0 for event in events],
            [span.dur for span in spans],
            [span.args.correlation or 0 for span in spans],
            [span.args.sequence or 0 for span in spans],
            [span.args.external_id or 0 for span in spans],
            [args.size for args in memory],
            [args.address or 0 for args in memory],
            [args.total_allocated or 0 for args in memory],
        ))
TraceFile(TraceSource(sys.argv[1])).read(to_columns)
"""
HOLISTIC = """
import sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_files={1: sys.argv[1]}, trace_dir=sys.argv[2]).get_gpu_kernel_breakdown(visualize=False)
"""


def measure(command):
    """Seconds, and peak memory in MiB."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def paired_ratio(these, those, digits=1):
    """The median of each round's ratio, and their range. One round's times saw much the same machine."""
    ratios = [this / that for this, that in zip(these, those, strict=True)]
    return f"{median(ratios):.{digits}f}x ({min(ratios):.{digits}f} to {max(ratios):.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", default=TRACES / LARGEST)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--hta-python", help="a Python that has HolisticTraceAnalysis, to measure that too")
    parser.add_argument("--floor", action="store_true", help="also read it into columns, and do no more")
    options = parser.parse_args()
    if not os.path.exists(options.trace):
        print(f"\nreport_speed: skipped, since {options.trace} is missing; pass any large trace")
        return
    compileall.compile_dir(lt_modprof.__path__[0], quiet=1)  # as installing does, and did for the others
    with tempfile.TemporaryDirectory() as scratch:
        commands = {
            "lt-modprof report": [sys.executable, "-m", "lt_modprof", "report", options.trace],
            "torch-tb-profiler's parser": [sys.executable, "-c", TORCH_TB_PROFILER, options.trace, scratch],
        }
        if options.floor:
            commands["Only reading into numpy columns"] = [sys.executable, "-c", ONLY_COLUMNS, options.trace]
        if options.hta_python:
            commands["HolisticTraceAnalysis"] = [options.hta_python, "-c", HOLISTIC, options.trace, scratch]
        rounds = [[measure(command) for command in commands.values()] for _ in range(options.rounds)]
    times, peaks = ([[run[part] for run in runs] for runs in zip(*rounds, strict=True)] for part in (0, 1))
    rows = [
        [
            name,
            f"{median(seconds):.2f} s",
            f"{median(mib):.0f} MiB",
            "" if seconds is times[0] else paired_ratio(seconds, times[0]),
        ]
        for name, seconds, mib in zip(commands, times, peaks, strict=True)
    ]
    show(
        f"Reading {os.path.basename(options.trace)}, median of {options.rounds} rounds",
        ["", "Time", "Peak memory", "This / ours (range)"],
        rows,
    )


if __name__ == "__main__":
    main()
