"""What the benchmarks share."""

import logging
import os
import platform
import warnings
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
