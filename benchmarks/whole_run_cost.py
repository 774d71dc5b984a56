"""All that ModuleProfiler() adds to a long fit whose steps take 100 ms, with one epoch and with 20.

A step is window_cost.py's encoder, and then a pause. The machine's noise in the encoder alone exceeds the
answer, so that time is taken out as measured. A profiled step counts with its excess over the usual one.
What is left is compared with the same figure of a fit without us, which runs at the same time. Our threads
and the worker may run during the pauses, as they would while a GPU works, so their CPU time is shown too.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from torch.utils.data import DataLoader
from window_cost import Encoder, children_seconds

from lt_modprof import ModuleProfiler

STEP_S = 0.1
EPOCHS = (1, 20)


class Paced(Encoder):
    def __init__(self):
        super().__init__()
        self.work_s = []
        self.own_s = 0.0  # what its steps would have taken without a profiler

    def optimizer_step(self, *args, **kwargs):
        """Lightning runs forward and backward inside it."""
        began = time.perf_counter()
        super().optimizer_step(*args, **kwargs)
        paused = time.perf_counter()
        is_profiled = torch.autograd._profiler_enabled()
        self.work_s.append(median(self.work_s[-20:]) if is_profiled else paused - began)
        time.sleep(max(STEP_S - self.work_s[-1], 0))
        self.own_s += self.work_s[-1] + time.perf_counter() - paused


def fit(epochs, is_profiled, minutes):
    """The seconds of the fit, those beyond its own steps, and the CPU time beside it. Also its windows."""
    silence_lightning()
    torch.set_num_threads(1)
    batches = round(minutes * 60 / STEP_S / epochs)
    model, data = Paced(), DataLoader(torch.randn(batches * 4, 16, 32), batch_size=4)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        callbacks = [ModuleProfiler(folder)] if is_profiled else []
        options = QUIET_TRAINER | {"max_epochs": epochs}
        trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **options)
        began, before_s = time.perf_counter(), cpu_seconds_beside()
        trainer.fit(model, data)
        seconds = time.perf_counter() - began
        windows = len(list(Path(folder).glob("*-rank0")))
    if is_profiled and windows < epochs:
        raise RuntimeError("windows were lost, which would be cheap")
    return seconds, seconds - model.own_s, cpu_seconds_beside() - before_s, windows


def cpu_seconds_beside():
    return time.process_time() - time.thread_time() + children_seconds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    cases = [(epochs, is_profiled, minutes) for epochs in EPOCHS for is_profiled in (True, False)]
    # A pair at a time: four fits crowd two cores, and the changes in step time then open further windows.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        fits = list(pool.map(fit, *zip(*cases, strict=True)))
    rows = []
    for epochs, ours, control in zip(EPOCHS, fits[::2], fits[1::2], strict=True):
        added_s, beside_s = ours[1] - control[1], ours[2] - control[2]
        rows.append([epochs, ours[3], f"{added_s:.2f} s ({added_s / control[0]:.2%})", f"{beside_s:.1f} s"])
    show(f"A fit of {minutes:g} minutes", ["Epochs", "Windows", "Added", "CPU time beside it"], rows)


if __name__ == "__main__":
    main()
