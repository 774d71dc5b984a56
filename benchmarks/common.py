"""What the benchmarks share."""

import logging
import os
import platform
import re
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tabulate import tabulate

TRACES = Path(os.environ.get("LT_MODPROF_TRACES", Path(__file__).parents[2] / "shared" / "traces"))
QUIET_TRAINER = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "devices": 1,
    "max_epochs": 1,
}


def silence_lightning():
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", "(?!lt_modprof)")


def show(title, headers, rows):
    machine = f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {version('torch')}"
    print(f"\n{title} ({machine})\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def keep_gpu_busy(ms):
    """Queues one kernel of about this length."""
    import torch

    torch.cuda._sleep(round(ms * gpu_cycles_per_ms()))


@cache
def gpu_cycles_per_ms():
    """The first call waits for the GPU."""
    import torch

    cycles, start, end = 10**8, torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(cycles)  # lets the GPU's clock rise
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return cycles / start.elapsed_time(end)
