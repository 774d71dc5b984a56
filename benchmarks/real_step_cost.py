"""What a step outside the window costs in a real fit, where the model's work has emptied the caches.

One fit has the callback in every other step. The figure is the CPU time of a whole step less its forward and
backward pass, so Lightning's own cost for a callback is in it. step_cost.py has the same hooks, but warm.
"""

import argparse
import contextlib
import io
import os
import tempfile
import time
from statistics import median

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from paired import device_name, with_interval
from timed_fit import transformer

from lt_modprof import ModuleProfiler

FIRST_EPOCH = 12  # batches. It has the window


class Alternating(lightning.LightningModule):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.layers = transformer()
        self.loop_us = []  # with us, and then without
        self.began = self.work_s = 0.0

    def setup(self, stage):
        self.set_aside = [], self.trainer.profiler

    def training_step(self, batch):
        with self.working():
            return self.layers(batch).square().mean()

    def backward(self, loss):
        with self.working():
            loss.backward()
            self.zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD(self.layers[0].norm1.parameters())

    @contextlib.contextmanager
    def working(self):
        began = time.thread_time()
        yield
        self.work_s += time.thread_time() - began

    def on_train_batch_end(self, outputs, batch, batch_idx):
        trainer = self.trainer
        if self.current_epoch:
            self.loop_us.append((time.thread_time() - self.began - self.work_s) * 1e6)
            in_use = trainer.callbacks, trainer.profiler
            (trainer.callbacks, trainer.profiler), self.set_aside = self.set_aside, in_use
        self.began, self.work_s = time.thread_time(), 0.0

    def train_dataloader(self):
        return torch.randn(self.steps if self.current_epoch else FIRST_EPOCH, 4, 16, 32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--pairs", type=int, default=500)
    options = parser.parse_args()
    silence_lightning()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    model = Alternating(2 * options.pairs)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        callback = ModuleProfiler(folder, every_n_epochs=2, profile_slowdowns=False)
        settings = QUIET_TRAINER | {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
        lightning.Trainer(accelerator=options.device, callbacks=[callback], **settings).fit(model)
    ours, without = model.loop_us[::2], model.loop_us[1::2]
    added = [a - b for a, b in zip(ours, without, strict=True)]
    show(
        f"A real step outside the window on {device_name(options.device)}, {options.pairs} pairs",
        ["Ours: median (95% interval)", "Lightning's loop without us"],
        [[with_interval(added, 0, " us"), f"{median(without):.0f} us"]],
    )


if __name__ == "__main__":
    main()
