"""How long `lt-modprof history` takes for 1,000 runs, from saved profiles alone (docs/performance.md)."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time

import torch
from alert_replay import Jitter
from common import show
from history_errors import jittered
from msgspec.structs import replace
from transformers import GPT2Config, GPT2LMHeadModel

from lt_modprof import profile as profiling
from lt_modprof.profiles.folding import top
from lt_modprof.storage import layout
from lt_modprof.trace.document import save_profile

_VARIANTS = 50  # of each side. Making a window takes far longer than reading it


def recorded_profile():
    """Of GPT-2's twelve blocks. They are narrow, which changes no file's size."""
    model = GPT2LMHeadModel(GPT2Config(n_embd=96, vocab_size=512, bos_token_id=0, eos_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as folder, profiling(model, folder) as profiler:
        for tokens in profiler.batches([torch.randint(512, (2, 64))] * 9):
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
    return as_if_idle(profiler.last_profile)


def as_if_idle(profile):
    """Every run is made from this one window, so none of its hiccups must stay."""

    def quickest(times):
        return (min(times),) * len(times)

    modules = [
        replace(
            row,
            forward_by_step_ms=quickest(row.forward_by_step_ms),
            backward_by_step_ms=quickest(row.backward_by_step_ms),
        )
        for row in profile.modules
    ]
    quickest_step = min(profile.step_rows, key=lambda row: row.wall_ms)
    return replace(
        profile, modules=tuple(modules), step_rows=(replace(quickest_step, host=None),) * profile.steps
    )


def write_runs(folder, profile, runs, windows):
    """The costliest module is 50% slower from the middle run on. Returns that run's name."""
    generator, slow = random.Random(0), {top(profile.modules, 1)[0].name: 1.5}
    sides = [[jittered(profile, generator, Jitter(), each) for _ in range(_VARIANTS)] for each in ({}, slow)]
    for run in range(runs):
        for epoch in range(windows):
            window = generator.choice(sides[run >= runs // 2])
            window = replace(window, run=replace(window.run, epoch=epoch, step=100 * epoch), origin=None)
            name = f"host_1.{10**18 + run * windows + epoch}{layout.PROFILE_SUFFIX}"
            save_profile(window, os.path.join(layout.new_folder(f"{folder}/{run}", window.run), name))
    return f"{folder}/{runs // 2}"


def timed(command):
    before, began = os.times(), time.perf_counter()
    printed = subprocess.check_output(command)
    after = os.times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return printed, cpu_s, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--windows", type=int, nargs="+", default=[1, 3], help="in each run")
    options = parser.parse_args()
    profile, rows = recorded_profile(), []
    for windows in options.windows:
        with tempfile.TemporaryDirectory() as folder:
            first_slow = write_runs(folder, profile, options.runs, windows)
            printed, cpu_s, wall_s = timed(
                [sys.executable, "-m", "lt_modprof", "history", folder, "--format", "json"]
            )
        history = json.loads(printed)
        assert len(history["runs"]) == options.runs
        assert first_slow in {change["run"] for change in history["changes"]}
        rows.append(
            [
                str(windows),
                f"{cpu_s:.1f}",
                f"{wall_s:.1f}",
                str(len({each["run"] for each in history["changes"]})),
            ]
        )
    title = (
        f"{options.runs:,} runs of {len(profile.modules)} modules and {len(profile.operators):,} operators"
    )
    show(title, ["Windows in a run", "CPU s", "Wall s", "Runs with a change"], rows)


if __name__ == "__main__":
    main()
