"""The wall time that one window adds to `fit`, for us and for the alternatives. timed_fit.py has the method.

Contenders take turns, and each ratio is of two fits of one round. The plain difference of two whole fits is
far noisier, but it also holds what slows later steps: the worker on a shared core, or Lightning's profiler.

With `--device cuda` under tools/gpusim/run, the host's work is real, and CUPTI's own cost is missing.
For several ranks, start it with torchrun. Rank 0 records, and the figures are its own.
"""

import argparse
import compileall
import contextlib
import gc
import gzip
import os
import tempfile
from pathlib import Path
from statistics import median

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from lightning.pytorch.profilers import PyTorchProfiler
from paired import device_name, in_turn, with_interval
from timed_fit import Encoder, timed_fit
from window_phases import PHASES, timed_phases

import lt_modprof
from lt_modprof import ModuleProfiler

SCHEDULE = {"wait": 4, "warmup": 1, "active": 3}
PROFILED = range(SCHEDULE["wait"], sum(SCHEDULE.values()))
BATCHES = 16
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def pause_s(batch_idx, work_s):
    """Stands for the rest of an epoch, in which the worker analyses the window."""
    return 0.06 * RANKS if batch_idx >= PROFILED.stop else 0.0


class BareProfiler(lightning.Callback):
    def __init__(self, folder, with_modules=False):
        self.handler, self.with_modules, self.hooks = (
            torch.profiler.tensorboard_trace_handler(folder),
            with_modules,
            [],
        )

    def on_train_start(self, trainer, model):
        ranges = []

        def leave(*_):
            ranges.pop().__exit__(None, None, None)

        for name, module in model.named_modules() if self.with_modules else ():

            def enter(*_, name=name):
                ranges.append(torch.profiler.record_function(name).__enter__())

            self.hooks += [module.register_forward_pre_hook(enter), module.register_forward_hook(leave)]
        activities = {torch.profiler.ProfilerActivity.CPU}
        activities.add(getattr(torch.profiler.ProfilerActivity, model.device.type.upper()))
        self.profiler = torch.profiler.profile(
            activities=activities,
            schedule=torch.profiler.schedule(**SCHEDULE, repeat=1),
            on_trace_ready=self.ready,
        )
        self.profiler.start()

    def ready(self, profiler):
        self.handler(profiler)
        if self.with_modules:
            profiler.key_averages()
        for hook in self.hooks:
            hook.remove()

    def on_train_batch_end(self, *_):
        self.profiler.step()

    def on_train_end(self, *_):
        self.profiler.__exit__(None, None, None)
        del self.profiler


CONTROL, OURS, BARE = "No profiler", "ModuleProfiler", "Bare torch.profiler"
QUICK = {
    CONTROL: lambda folder: {},
    OURS: lambda folder: {"callbacks": [ModuleProfiler(folder, **SCHEDULE)]},
    BARE: lambda folder: {"callbacks": [BareProfiler(folder)] if RANK == 0 else []},
}
SLOW = {
    "torch.profiler with module ranges and key_averages()": lambda folder: {
        "callbacks": [BareProfiler(folder, True)]
    },
    "Lightning's PyTorchProfiler": lambda folder: {
        "profiler": PyTorchProfiler(folder, "trace", schedule=torch.profiler.schedule(**SCHEDULE, repeat=1))
    },
}


def fit(name, options, check=False):
    """The fit, and with `--breakdown` the seconds of each phase."""
    with (
        tempfile.TemporaryDirectory() as folder,
        timed_phases() if options.breakdown else contextlib.nullcontext({}) as phases,
    ):
        settings = QUIET_TRAINER | {"devices": RANKS} | (QUICK | SLOW)[name](folder)
        trainer = lightning.Trainer(accelerator=options.device, **settings)
        model = Encoder(PROFILED.__contains__, pause_s, compiled=options.compile)
        gc.collect()
        timed = timed_fit(trainer, model, BATCHES)
        if name != CONTROL and RANK == 0:
            check_trace(name, folder, options.device, read=check)
    return timed, phases


def check_trace(name, folder, device, read):
    """A window that failed would be cheap, and so would one without kernels."""
    (path,) = Path(folder).rglob("*.pt.trace.json.gz" if name == OURS else "*.pt.trace.json")
    if read:
        content = gzip.decompress(path.read_bytes()) if name == OURS else path.read_bytes()
        if (b'"cat": "kernel"' if device == "cuda" else b"aten::add") not in content:
            raise SystemExit(f"{name} recorded no work on {device}")


def show_costs(title, rounds):
    fits = [{name: timed for name, (timed, _) in each.items()} for each in rounds]
    controls = [each[CONTROL] for each in fits if CONTROL in each]
    control_s, whole_s = (median(getattr(each, key) for each in controls) for key in ("excess_s", "seconds"))
    rows = []
    for name in (OURS, BARE, *SLOW):
        if own := [each for each in fits if name in each]:
            added = [(each[name].excess_s - control_s, each[OURS].excess_s - control_s) for each in own]
            rows.append(
                [
                    name,
                    len(own),
                    with_interval([1e3 * this for this, _ in added], 0, " ms"),
                    "" if name == OURS else with_interval([ours / this for this, ours in added], 2, "x"),
                    with_interval([1e3 * (each[name].seconds - whole_s) for each in own], 0, " ms"),
                ]
            )
    show(title, ["", "Rounds", "Added to fit", "Ours / this", "Plain difference"], rows)
    worker_ms = 1e3 * median(each[OURS].children_s for each in fits)
    print(f"\nMedians, each with its 95% interval. The worker takes {worker_ms:.0f} ms of CPU time.")


def show_breakdown(title, rounds):
    def parts(timed, phases):
        named = {name: phases.get(name, 0.0) for name in PHASES}
        named |= {"Stretch of the window's steps": timed.stretch_s, "Other threads": timed.threads_s}
        return named | {"The rest": timed.excess_s - sum(named.values()), "All": timed.excess_s}

    def added(name, part):
        control_s = median(each[part] for each in by_name[CONTROL])
        return f"{1e3 * (median(each[part] for each in by_name[name]) - control_s):.1f}"

    by_name = {name: [parts(*each[name]) for each in rounds if name in each] for name in QUICK}
    rows = [[part, added(OURS, part), added(BARE, part)] for part in by_name[OURS][0]]
    show(title, [f"Median ms of {len(rounds)} rounds", "Ours", "Bare"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true", help="each layer, with torch.compile")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--slow-rounds", type=int, default=0, help="of the contenders that take seconds")
    parser.add_argument("--breakdown", action="store_true", help="our phases beside bare torch.profiler's")
    options = parser.parse_args()
    silence_lightning()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    # As pip does on installing. A checkout may have no bytecode, and each worker would then compile it all.
    compileall.compile_dir(Path(lt_modprof.__file__).parent, quiet=2)
    for name in (*QUICK, *SLOW) if options.slow_rounds else QUICK:
        fit(name, options, check=True)  # what a process pays once: imports, and setting up Kineto
    rounds = []
    for number in range(options.rounds):
        names = in_turn([OURS, BARE], number)
        if number % 3 == 0:  # it varies little
            names.append(CONTROL)
        if number < options.slow_rounds:
            names += SLOW
        rounds.append({name: fit(name, options) for name in names})
    if RANK == 0:
        title = f"One window on {device_name(options.device)}, {RANKS} rank(s), compiled: {options.compile}"
        show_costs(title, rounds)
        if options.breakdown:
            show_breakdown(title, rounds)


if __name__ == "__main__":
    main()
