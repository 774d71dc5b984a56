"""What a step outside the window costs, for a small and a huge model.

A real step varies by far more than this, so the hooks that a step runs are called directly, inside a fit.
Two Trainers, one with ModuleProfiler and one with an empty callback, are both in mid-fit and take turns.
The figures are CPU time. With `--device cuda` under tools/gpusim/run, the driver's own time is missing.
"""

import argparse
import contextlib
import io
import os
import tempfile
import time
from statistics import median
from unittest import mock

import lightning
import torch
from common import QUIET_TRAINER, show, silence_lightning
from lightning.pytorch.trainer.call import _call_callback_hooks
from paired import device_name, in_turn, with_interval
from torch import nn

from lt_modprof import ModuleProfiler

REPEATS = 500
# Of what Lightning tells its profiler in a step, those that we act on in a window.
OTHER_ACTIONS = [
    f"[Strategy]SingleDeviceStrategy.{hook}" for hook in ("batch_to_device", "training_step", "backward")
]


class Wide(lightning.LightningModule):
    def __init__(self, modules, in_mid_fit):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(modules))
        self.in_mid_fit = in_mid_fit

    def training_step(self, batch):
        return self.layers[0](batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.layers[0].parameters())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.current_epoch == 1 and batch_idx == 9:  # the first epoch has the window
            self.in_mid_fit(self.trainer, batch)


def fit(modules, callback, device, in_mid_fit):
    options = QUIET_TRAINER | {"max_epochs": 2}
    trainer = lightning.Trainer(accelerator=device, callbacks=[callback], **options)
    trainer.fit(Wide(modules, in_mid_fit), torch.ones(12, 1, 2))


def microseconds(trainer, batch):
    loop = trainer.fit_loop.epoch_loop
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


def events_per_step(trainer, batch):
    with mock.patch.object(
        torch.cuda.Event, "record", autospec=True, side_effect=torch.cuda.Event.record
    ) as calls:
        microseconds(trainer, batch)
    return calls.call_count / REPEATS


def measure(modules, options):
    row = [f"{modules:,}"]

    def take_turns(trainers, batch):
        clock = trainers[0].callbacks[0]._call.session.budget.clock
        timed_before = clock.count
        times = [
            {each: microseconds(each, batch) for each in in_turn(trainers, n)} for n in range(options.rounds)
        ]
        if clock.count - timed_before < 0.9 * options.rounds * REPEATS:  # a recorder that has failed is cheap
            raise SystemExit("the callback timed no steps")
        ours, empty = ([each[trainer] for each in times] for trainer in trainers)
        row.append(with_interval([a - b for a, b in zip(ours, empty, strict=True)], 1, " us"))
        row.extend([f"{min(ours) - min(empty):.1f} us", f"{median(empty):.1f} us"])
        row.append(f"{events_per_step(trainers[0], batch):.2f}")

    def fit_without_us(ours, batch):
        fit(modules, lightning.Callback(), options.device, lambda empty, _: take_turns([ours, empty], batch))

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        # A change in the machine's pace would otherwise open a window.
        callback = ModuleProfiler(folder, every_n_epochs=2, profile_slowdowns=False)
        fit(modules, callback, options.device, fit_without_us)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    silence_lightning()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    show(
        f"A step outside the window on {device_name(options.device)}, {options.rounds} rounds",
        ["Modules", "Ours: median (95% interval)", "At the fastest", "With an empty callback", "CUDA events"],
        [measure(modules, options) for modules in (10, 10_000)],
    )


if __name__ == "__main__":
    main()
