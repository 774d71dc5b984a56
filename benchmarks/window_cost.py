"""The wall time that one window adds to `fit`, for us and for the alternatives. timed_fit.py has the method.

Contenders take turns. The plain difference of whole fits is noisier, but it also holds what slows later
steps: the worker on a shared core, or Lightning's profiler. The epoch goes on until the worker is done.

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
from statistics import fmean

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from lightning.pytorch.profilers import PyTorchProfiler
from paired import device_name, in_turn
from scipy.stats import bootstrap
from timed_fit import Encoder, timed_fit
from window_phases import PHASES, timed_phases

import lt_modprof
from lt_modprof import ModuleProfiler

SCHEDULE = {"wait": 4, "warmup": 1, "active": 3}
PROFILED = range(SCHEDULE["wait"], sum(SCHEDULE.values()))
BATCHES = 16
LEAST_ROUNDS, WIDEST_INTERVAL = 30, 0.1  # it goes on until both ends lie so near the ratio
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


def added_ms(rounds, name, of=lambda timed, phases: timed.excess_s):
    """In each round that has this contender."""
    control = fmean(of(*each[CONTROL]) for each in rounds if CONTROL in each)
    return [1e3 * (of(*each[name]) - control) for each in rounds if name in each]


def ratio_to(name, rounds):
    """Of our mean to its mean, with the 95% interval. Medians would jump between a shared core's speeds."""
    theirs = added_ms(rounds, name)
    ours = added_ms(rounds, OURS)[: len(theirs)]
    resampled = bootstrap(
        (ours, theirs), lambda a, b, axis: a.mean(axis) / b.mean(axis), paired=True, method="percentile"
    )
    return fmean(ours) / fmean(theirs), *resampled.confidence_interval


def is_steady(rounds):
    ratio, low, high = ratio_to(BARE, rounds)
    verdict = [max(ratio - low, high - ratio) <= WIDEST_INTERVAL * ratio]
    if RANKS > 1:
        torch.distributed.broadcast_object_list(verdict)
    return verdict[0]


def show_costs(title, rounds):
    rows = []
    for name in filter(rounds[0].__contains__, (OURS, BARE, *SLOW)):
        added, plain = added_ms(rounds, name), added_ms(rounds, name, lambda timed, _: timed.seconds)
        ratio = "" if name == OURS else "{:.2f}x ({:.2f} to {:.2f})".format(*ratio_to(name, rounds))
        rows.append([name, len(added), f"{fmean(added):.0f} ms", ratio, f"{fmean(plain):.0f} ms"])
    show(title, ["", "Rounds", "Mean added to fit", "Ours / this (95% interval)", "Plain difference"], rows)
    worker_ms = fmean(added_ms(rounds, OURS, lambda timed, _: timed.children_s))
    print(f"\nThe worker takes {worker_ms:.0f} ms of CPU time.")


def show_breakdown(title, rounds):
    parts = {name: lambda _, phases, name=name: phases[name] for name in PHASES} | {
        "Stretch of the window's steps": lambda timed, _: timed.stretch_s,
        "Other threads": lambda timed, _: timed.threads_s,
        "The rest": lambda timed, phases: timed.seconds - timed.own_s - timed.stretch_s - phases.total(),
        "All": lambda timed, _: timed.excess_s,
    }
    rows = [
        [part, *(f"{fmean(added_ms(rounds, name, of)):.0f}" for name in (OURS, BARE))]
        for part, of in parts.items()
    ]
    show(title, ["Mean ms", "Ours", "Bare"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true", help="each layer, with torch.compile")
    parser.add_argument("--rounds", type=int, default=150, help="at most")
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
        if len(rounds) >= LEAST_ROUNDS and len(rounds) % 10 == 0 and is_steady(rounds):
            break
    if RANK == 0:
        title = f"One window on {device_name(options.device)}, {RANKS} rank(s), compiled: {options.compile}"
        show_costs(title, rounds)
        if options.breakdown:
            show_breakdown(title, rounds)


if __name__ == "__main__":
    main()
