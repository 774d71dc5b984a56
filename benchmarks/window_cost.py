"""The wall time that one window (1/1/3) adds to `fit`, for us and for the alternatives.

Subtracting two whole fits would drown the answer in the machine's noise. So each fit is its own control:
its length, less its number of batches times its median batch after the window, less the same figure for a
fit with no profiler. That misses what Lightning's profiler costs after its window, in its favour.
"""

import argparse
import contextlib
import gc
import io
import tempfile
import time
from statistics import median

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from torch.utils.data import DataLoader

from lt_modprof import ModuleProfiler

SCHEDULE = {"wait": 1, "warmup": 1, "active": 3}
BATCHES = 50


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
        self.profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(**SCHEDULE, repeat=1), on_trace_ready=self.ready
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


CONTENDERS = {
    "no profiler": lambda folder: {},
    "Bare torch.profiler, no analysis": lambda folder: {"callbacks": [BareProfiler(folder)]},
    "ModuleProfiler": lambda folder: {"callbacks": [ModuleProfiler(folder, **SCHEDULE)]},
    "torch.profiler with module ranges and key_averages()": lambda folder: {
        "callbacks": [BareProfiler(folder, True)]
    },
    "Lightning's PyTorchProfiler": lambda folder: {
        "profiler": PyTorchProfiler(folder, "trace", schedule=torch.profiler.schedule(**SCHEDULE, repeat=1))
    },
}


def excess_seconds(trainer_options):
    """What a fit took beyond its steady batches, and the overhead that it reported itself."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(accelerator="cpu", **QUIET_TRAINER, **trainer_options(folder))
        model, data = Encoder(), DataLoader(torch.randn(BATCHES * 4, 16, 32), batch_size=4)
        gc.collect()
        began = time.perf_counter()
        trainer.fit(model, data)
        elapsed = time.perf_counter() - began
    steady = median(b - a for a, b in zip(model.ends[8:], model.ends[9:], strict=False))
    return elapsed - BATCHES * steady, float(trainer.callback_metrics.get("modprof/overhead_ms", 0)) / 1e3


def main():

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    silence_lightning()
    torch.set_num_threads(1)
    results = {name: [] for name in CONTENDERS}
    for _ in range(rounds + 1):
        for name, options in CONTENDERS.items():
            with contextlib.redirect_stdout(io.StringIO()):
                results[name].append(excess_seconds(options))
    medians = {name: median(excess for excess, _ in runs[1:]) for name, runs in results.items()}
    control = medians.pop("no profiler")
    added = {name: seconds - control for name, seconds in medians.items()}
    rows = [
        [name, f"{seconds:.2f} s", f"{added['ModuleProfiler'] / seconds:.2f}x"]
        for name, seconds in added.items()
    ]
    rows.append(
        [
            "modprof/overhead_ms, as logged",
            f"{median(own for _, own in results['ModuleProfiler'][1:]):.2f} s",
            "",
        ]
    )
    show(f"One window, median of {rounds}", ["", "Added to fit", "Ours / this"], rows)


if __name__ == "__main__":
    main()
