"""All that ModuleProfiler() adds to a long fit whose steps take 100 ms, with one epoch and with 20.

A step is the encoder of timed_fit.py, which has the method, and then a pause. It counts what a process pays
only once, too. The fit without us runs at the same time.
"""

import argparse
import compileall
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from timed_fit import Encoder, timed_fit

import lt_modprof
from lt_modprof import ModuleProfiler
from lt_modprof.capture.profiler_run import any_profiler_is_open

STEP_S = 0.1


def fit(epochs, is_profiled, minutes):
    """The fit, and the number of its windows."""
    silence_lightning()
    torch.set_num_threads(1)
    model = Encoder(lambda _: any_profiler_is_open(), lambda _, work_s: max(STEP_S - work_s, 0))
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [ModuleProfiler(folder)] if is_profiled else []
        options = QUIET_TRAINER | {"max_epochs": epochs}
        trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **options)
        timed = timed_fit(trainer, model, round(minutes * 60 / STEP_S / epochs))
        windows = len(list(Path(folder).glob("*-rank0")))
    if is_profiled and windows < epochs:
        raise RuntimeError("windows were lost, which would be cheap")
    return timed, windows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 20])
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    compileall.compile_dir(Path(lt_modprof.__file__).parent, quiet=2)  # as pip does on installing
    rows = []
    for epochs in options.epochs:
        # A pair at a time: four fits crowd two cores, and the changes in step time then open further windows.
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            fits = [pool.submit(fit, epochs, is_profiled, options.minutes) for is_profiled in (True, False)]
            (ours, windows), (control, _) = (each.result() for each in fits)
        added_s, threads_s = ours.excess_s - control.excess_s, ours.threads_s - control.threads_s
        added = f"{added_s:.2f} s ({added_s / control.seconds:.2%})"
        rows.append([epochs, windows, added, f"{threads_s:.2f} s", f"{ours.children_s:.1f} s"])
    headers = ["Epochs", "Windows", "Added", "Of that, our threads' CPU time", "The worker's CPU time"]
    show(f"A fit of {options.minutes:g} minutes", headers, rows)


if __name__ == "__main__":
    main()
