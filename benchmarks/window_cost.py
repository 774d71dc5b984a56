"""The wall time that one window (1/1/3) adds to `fit`, for us and for the alternatives.

Subtracting two whole fits drowns the answer in the machine's noise. So each fit is its own control: its
length, less its number of batches times a steady batch, less the same figure for fits with no profiler.
That misses whatever slows all later batches, as Lightning's profiler does, so the plain difference is
shown too. Contenders take turns, and each ratio is of two fits of one round.

With `--device cuda` under tools/gpusim/run, the host's work is real, and CUPTI's own cost is missing.
"""

import argparse
import compileall
import contextlib
import gc
import gzip
import io
import os
import resource
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from lightning.pytorch.profilers import PyTorchProfiler
from paired import device_name, in_turn, with_interval
from torch import nn
from torch.utils.data import DataLoader
from window_phases import PHASES, timed_phases

import lt_modprof
from lt_modprof import ModuleProfiler

SCHEDULE = {"wait": 1, "warmup": 1, "active": 3}
BATCHES = 50
WINDOW_END = sum(SCHEDULE.values())
SLOW_ROUNDS = 6  # for the two contenders that take seconds, and whose ratios need fewer


class Encoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
        self.ends = []

    def training_step(self, batch):
        return self.encoder(batch).square().mean()

    def on_train_batch_end(self, *_):
        self.ends.append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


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


CONTROL, OURS, BARE = "No profiler", "ModuleProfiler", "Bare torch.profiler, no analysis"
QUICK = {
    CONTROL: lambda folder: {},
    OURS: lambda folder: {"callbacks": [ModuleProfiler(folder, **SCHEDULE)]},
    BARE: lambda folder: {"callbacks": [BareProfiler(folder)]},
}
SLOW = {
    "torch.profiler with module ranges and key_averages()": lambda folder: {
        "callbacks": [BareProfiler(folder, True)]
    },
    "Lightning's PyTorchProfiler": lambda folder: {
        "profiler": PyTorchProfiler(folder, "trace", schedule=torch.profiler.schedule(**SCHEDULE, repeat=1))
    },
}


@dataclass
class Fit:
    times: list[float]  # its start, the end of each batch, and its end
    logged_s: float  # the overhead that it reported itself
    children_s: float  # CPU time
    garbage_s: (
        float  # of a full collection after it, which frees the events that torch's profiler still holds
    )
    phases: list[tuple[str, float, float]]

    @property
    def seconds(self):
        return self.times[-1] - self.times[0]

    @property
    def steady_s(self):
        """Of the second half, so that batches which our worker slows down do not pass for steady."""
        return median(b - a for a, b in pairwise(self.times[BATCHES // 2 : -1]))

    @property
    def excess_s(self):
        return self.seconds - BATCHES * self.steady_s

    def breakdown(self):
        """Its parts add up to `excess_s`."""
        parts = {name: sum(s for phase, _, s in self.phases if phase == name) for name in PHASES}
        for name, first, last in (
            ("Else, until the window", 0, SCHEDULE["wait"]),
            ("Stretch of the window's steps", SCHEDULE["wait"], WINDOW_END),
            ("Stretch of later steps (threads, worker)", WINDOW_END, BATCHES),
            ("Else, after the last batch", BATCHES, BATCHES + 1),
        ):
            began, ended = self.times[first], self.times[last]
            timed = sum(seconds for _, end, seconds in self.phases if began < end <= ended)
            parts[name] = ended - began - (min(last, BATCHES) - first) * self.steady_s - timed
        return parts | {
            "All": self.excess_s,
            "Not counted: the worker's CPU time": self.children_s,
            "Not counted: garbage left for later": self.garbage_s,
        }


def fit(name, options, check=False):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        timed_phases() if options.breakdown else contextlib.nullcontext([]) as phases,
    ):
        trainer = lightning.Trainer(
            accelerator=options.device, **QUIET_TRAINER, **(QUICK | SLOW)[name](folder)
        )
        model, data = Encoder(), DataLoader(torch.randn(BATCHES * 4, 16, 32), batch_size=4)
        gc.collect()
        children_s, began = children_seconds(), time.perf_counter()
        trainer.fit(model, data)
        times = [began, *model.ends, time.perf_counter()]
        if options.breakdown:
            gc.collect()
        garbage_s = time.perf_counter() - times[-1]
        if name != CONTROL:
            check_trace(name, folder, options.device, read=check)
    logged_s = float(trainer.callback_metrics.get("modprof/overhead_ms", 0)) / 1e3
    return Fit(times, logged_s, children_seconds() - children_s, garbage_s, phases)


def children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def check_trace(name, folder, device, read):
    """A window that failed would be cheap, and so would one without kernels."""
    (path,) = Path(folder).rglob("*.pt.trace.json.gz" if name == OURS else "*.pt.trace.json")
    if read:
        content = gzip.decompress(path.read_bytes()) if name == OURS else path.read_bytes()
        if (b'"cat": "kernel"' if device == "cuda" else b"aten::addmm") not in content:
            raise SystemExit(f"{name} recorded no work on {device}")


def show_costs(title, rounds):
    control_s = median(each[CONTROL].excess_s for each in rounds)
    rows = []
    for name in (OURS, BARE, *SLOW):
        if own := [each for each in rounds if name in each]:
            added = [(each[name].excess_s - control_s, each[OURS].excess_s - control_s) for each in own]
            rows.append(
                [
                    name,
                    len(own),
                    with_interval([1e3 * this for this, _ in added], 0, " ms"),
                    "" if name == OURS else with_interval([ours / this for this, ours in added], 3, "x"),
                    with_interval(
                        [1e3 * (each[name].seconds - each[CONTROL].seconds) for each in own], 0, " ms"
                    ),
                ]
            )
    logged = with_interval([1e3 * each[OURS].logged_s for each in rounds], 0, " ms")
    rows.append(["modprof/overhead_ms, as logged", len(rounds), logged, "", ""])
    show(title, ["", "Rounds", "Added to fit", "Ours / this", "Plain difference"], rows)
    steady_ms = 1e3 * median(each[CONTROL].steady_s for each in rounds)
    print(f"\nMedians, each with its 95% interval. A steady batch takes {steady_ms:.1f} ms.")


def show_breakdown(title, rounds):
    parts = {name: [each[name].breakdown() for each in rounds] for name in QUICK}

    def added(name, part):
        control_s = median(each[part] for each in parts[CONTROL])
        return f"{1e3 * (median(each[part] for each in parts[name]) - control_s):.1f}"

    rows = [[part, added(OURS, part), added(BARE, part)] for part in parts[OURS][0]]
    show(title, [f"Median ms of {len(rounds)} rounds", "Ours", "Bare"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--breakdown", action="store_true", help="our phases beside bare torch.profiler's")
    options = parser.parse_args()
    silence_lightning()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    # As pip does on installing. A checkout may have no bytecode, and each worker would then compile it all.
    compileall.compile_dir(Path(lt_modprof.__file__).parent, quiet=2)
    slow = [] if options.breakdown else list(SLOW)
    for name in (*QUICK, *slow):  # what a process pays once: imports, and setting up Kineto
        fit(name, options, check=True)
    rounds = []
    for number in range(options.rounds):
        has_slow = number * SLOW_ROUNDS % options.rounds < SLOW_ROUNDS
        rounds.append({name: fit(name, options) for name in in_turn(QUICK, number) + slow * has_slow})
    title = f"One window on {device_name(options.device)}"
    (show_breakdown if options.breakdown else show_costs)(title, rounds)


if __name__ == "__main__":
    main()
