"""What ModuleProfiler() adds to a long fit whose steps take 100 ms, with one epoch and with 20.

A step is the encoder of timed_fit.py, which has the method, and then a pause. It counts what a process pays
only once, and our import. The fit without us runs at the same time. Our threads' CPU time is given apart,
since they may run in the pauses, as they would while a GPU works.
"""

import argparse
import compileall
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from timed_fit import Encoder, timed_fit

import lt_modprof

STEP_S = 0.1


def profiler_is_open(batch_idx):
    """Only the callback may import that module, or its import would not be timed."""
    return sys.modules["lt_modprof.capture.profiler_run"].any_profiler_is_open()


def fit(epochs, is_profiled, minutes):
    """The fit, the seconds of our import, and the number of windows."""
    silence_lightning()
    torch.set_num_threads(1)
    model = Encoder(
        profiler_is_open if is_profiled else lambda _: False, lambda _, work_s: max(STEP_S - work_s, 0)
    )
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        callbacks = [lt_modprof.ModuleProfiler(folder)] if is_profiled else []
        import_s = time.perf_counter() - began
        options = QUIET_TRAINER | {"max_epochs": epochs}
        trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **options)
        timed = timed_fit(trainer, model, round(minutes * 60 / STEP_S / epochs))
        windows = len(list(Path(folder).glob("*-rank0")))
    if is_profiled and windows < epochs:
        raise RuntimeError("windows were lost, which would be cheap")
    return timed, import_s, windows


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
            (ours, import_s, windows), (control, _, _) = (each.result() for each in fits)
        threads_s = ours.threads_s - control.threads_s
        fit_s = ours.excess_s - control.excess_s - threads_s
        seconds = [f"{each:.2f} s" for each in (import_s, fit_s, threads_s, ours.children_s)]
        rows.append([epochs, windows, f"{(import_s + fit_s) / control.seconds:.2%}", *seconds])
    headers = ["Epochs", "Windows", "Added", "By the import", "To fit", "Threads' CPU", "Worker's CPU"]
    show(f"A fit of {options.minutes:g} minutes", headers, rows)


if __name__ == "__main__":
    main()
