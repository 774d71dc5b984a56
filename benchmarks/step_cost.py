"""What a step outside the window costs, for a small and a huge model.

A real step varies by far more than this, so the hooks that a step runs are called directly, inside a fit.
The figures are CPU time, and the least of 25 rounds: other work only ever slows a core down.
"""

import contextlib
import io
import tempfile
import time

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from lightning.pytorch.trainer.call import _call_callback_hooks
from torch import nn

from lt_modprof import ModuleProfiler

REPEATS = 2000
# Of what Lightning tells its profiler in a step, those that we act on in a window.
OTHER_ACTIONS = [
    f"[Strategy]SingleDeviceStrategy.{hook}" for hook in ("batch_to_device", "training_step", "backward")
]


class Wide(lightning.LightningModule):
    def __init__(self, modules):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(modules))

    def training_step(self, batch):
        return self.layers[0](batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.layers[0].parameters())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.current_epoch == 1 and batch_idx == 9:  # the first epoch has the window
            self.microseconds = min(self.time_hooks(batch) for _ in range(25))

    def time_hooks(self, batch):
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        began = time.thread_time()
        for _ in range(REPEATS):
            loop._on_before_fetch()
            loop._on_after_fetch()
            _call_callback_hooks(trainer, "on_train_batch_start", batch, 0)
            for action in OTHER_ACTIONS:
                with trainer.profiler.profile(action):
                    pass
            _call_callback_hooks(trainer, "on_train_batch_end", None, batch, 0)
        return (time.thread_time() - began) / REPEATS * 1e6


def microseconds(modules, callback):
    model = Wide(modules)
    with contextlib.redirect_stdout(io.StringIO()):
        lightning.Trainer(accelerator="cpu", callbacks=[callback], **QUIET_TRAINER | {"max_epochs": 2}).fit(
            model, torch.ones(12, 1, 2)
        )
    return model.microseconds


def main():
    silence_lightning()
    rows = []
    for modules in (10, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            ours, empty = (
                microseconds(modules, each)
                for each in (ModuleProfiler(folder, every_n_epochs=2), lightning.Callback())
            )
        rows.append([f"{modules:,}", f"{ours - empty:.1f} us"])
    show("A step outside the window", ["Modules", "Cost beyond an empty callback"], rows)


if __name__ == "__main__":
    main()
