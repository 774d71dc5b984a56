"""Traces of ModuleProfiler on the simulated GPU (tests/simulated). No time in them is a real GPU's."""

import json
from functools import cache
from pathlib import Path

from lt_modprof import load

FOLDER = Path(__file__).parents[1] / "simulated"
RESUMED_RUN = FOLDER / "resumed_run"  # record_resumed_run.py says what happens in it
SIMULATED = ["ddp", "fsdp", "full_buffer", "graph", "input_bound", "item", "mixed_precision"]


def simulated_path(name):
    return FOLDER / f"{name}.json.gz"


def ledger_of(name):
    """What the simulated device itself says ran, in ms per step."""
    return json.loads((FOLDER / f"{name}.expected.json").read_text())


@cache
def simulated_profile(name):
    return load(simulated_path(name))
