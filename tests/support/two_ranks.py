"""Trains on two gloo ranks, and has each write down what it saw: two_ranks.py SCENARIO FOLDER."""

import json
import os
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from training import Block, Model, Planted, loader, new_trainer

from lt_modprof import Alert, ModuleProfiler


class Uneven(Model):
    """Rank 1 is slow in one module, from a given batch on."""

    def __init__(self, slow_from=0):
        super().__init__(nn.Sequential(Block(), Block(), Planted()))
        self.slow_from = slow_from

    def on_train_batch_start(self, batch, batch_idx):
        self.net[2].seconds["forward"] = 0.2 if self.global_rank == 1 and batch_idx >= self.slow_from else 0


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (*self.net, self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Witness(lightning.Callback):
    def __init__(self, folder, broken_rank=None):
        self.folder, self.broken_rank = folder, broken_rank

    def on_train_start(self, trainer, model):
        if trainer.global_rank == self.broken_rank:
            torch.profiler.profile.export_chrome_trace = lambda *_: 1 / 0

    def on_fit_end(self, trainer, model):
        profiler = next(each for each in trainer.callbacks if isinstance(each, ModuleProfiler))
        profiler.last_profile.save(self.folder / f"profile{trainer.global_rank}")
        seen = {
            "metrics": {k: float(v) for k, v in trainer.callback_metrics.items()},
            "epochs": trainer.current_epoch,
        }
        (self.folder / f"seen{trainer.global_rank}").write_text(json.dumps(seen))


def main(scenario, folder):
    key = "modprof/cpu_ms/net.N.fc"
    model, batches, callbacks, options = Model(), 10, [Witness(folder)], {"strategy": "ddp", "max_epochs": 2}
    if scenario == "ddp":
        # As on hosts that share no disk.
        rank = os.environ.get("LOCAL_RANK", "0")
        model, profiler = Uneven(), ModuleProfiler(folder / f"host{rank}", ranks="all")
        callbacks += [
            EarlyStopping(key, min_delta=1e9, patience=1),
            ModelCheckpoint(folder / "best", monitor=key),
        ]
        options |= {"max_epochs": 9, "enable_checkpointing": True}
    elif scenario == "ddp_spawn":
        profiler = ModuleProfiler(alerts=[Alert(step="wall", above_ms=0, action="stop")])
        options |= {"strategy": "ddp_spawn", "logger": True}
    elif scenario == "fsdp2":
        model, profiler = Sharded(), ModuleProfiler(ranks="all")
        options["strategy"] = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    elif scenario == "broken":
        callbacks, profiler = (
            [Witness(folder, broken_rank=0)],
            ModuleProfiler(ranks="all", every_n_train_steps=10),
        )
    else:
        model, batches, options["max_epochs"] = Uneven(slow_from=110), 400, 1
        profiler = ModuleProfiler(ranks="all", profile_slowdowns=True)
        callbacks.append(Pacemaker(profiler))
    new_trainer(folder, profiler, *callbacks, devices=2, **options).fit(model, loader(2 * batches))


class Pacemaker(lightning.Callback):
    """Sets a steady pace until the model slows down, and stops after the window that this opens."""

    def __init__(self, profiler):
        self.profiler = profiler

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx < model.slow_from:
            time.sleep(0.03)
        last = self.profiler.last_profile
        trainer.should_stop = last is not None and last.run.step >= model.slow_from


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
