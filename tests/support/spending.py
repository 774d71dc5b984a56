"""A job that spends time in every way outside its model, and keeps its own account of that."""

import time
from collections import Counter

import lightning
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from training import WIDTH, Model


class Account(Counter):
    """Seconds by the budget's (kind, name). A sleep may take longer than asked, so this times it."""

    def spend(self, seconds, kind, name=""):
        began = time.perf_counter()
        time.sleep(seconds)
        self[kind, name] += time.perf_counter() - began


def budget(profile):
    return {(row.kind, row.name): row.seconds for row in profile.budget}


class SlowCallback(lightning.Callback):
    def __init__(self, account):
        self.account = account

    def on_train_batch_end(self, *_):
        self.account.spend(0.04, "callback", "SlowCallback")


class SlowLogger(Logger):
    name, version = "slow", 0

    def __init__(self, account):
        self.account, self.rows = account, []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))
        self.account.spend(0.03, "logger", "SlowLogger")


class SlowDisk(TorchCheckpointIO):
    def __init__(self, account):
        self.account = account

    def save_checkpoint(self, *args, **kwargs):
        self.account.spend(0.4, "checkpoint")
        super().save_checkpoint(*args, **kwargs)


class SlowData(lightning.LightningDataModule):
    def __init__(self, account):
        super().__init__()
        self.account = account

    def train_dataloader(self):
        def collate(items):
            self.account.spend(0.025, "data")
            return torch.stack(items)

        return torch.utils.data.DataLoader(torch.ones(24, WIDTH), batch_size=2, collate_fn=collate)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(3, WIDTH))


class SlowModel(Model):
    def __init__(self, account):
        super().__init__()
        self.account = account

    def setup(self, stage):
        self.account.spend(0.5, "start_up", "setup")

    def training_step(self, batch):
        self.account.spend(0.05, "train")
        self.log("loss", loss := super().training_step(batch))
        return loss

    def validation_step(self, batch):
        self.account.spend(0.15, "validation")
