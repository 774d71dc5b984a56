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
