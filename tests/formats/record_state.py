"""Records a release's fixture of the callback's state: two stages on a CPU, with an alert in progress.

    .venv/bin/python tests/formats/record_state.py 0.3.0

Run it once for each release that adds to that format, and never for one that is out.
"""

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import lightning
import torch
from torch import nn

from lt_modprof import Alert, ModuleProfiler
from lt_modprof.recording.monitor import STATE_VERSION


class Waits(nn.Linear):
    seconds = 0.002

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)


class Slowing(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.steady, self.slowed = Waits(4, 4), Waits(4, 4)

    def training_step(self, batch):
        self.slowed.seconds = 0.02 if self.current_epoch >= 2 else 0.002
        return self.slowed(self.steady(batch)).sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


torch.set_num_threads(1)  # or on few cores its windows count as disturbed
with tempfile.TemporaryDirectory() as folder:
    dirpath = f"{folder}/version_3/modprof"  # the state remembers a logger's versions
    profiler = ModuleProfiler(dirpath, stages=("train", "validate"), alerts=[Alert("*", increase_pct=50)])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    batches = torch.utils.data.DataLoader(torch.ones(40, 4), batch_size=2)
    lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=[profiler], **quiet).fit(
        Slowing(), batches, batches
    )
path = Path(__file__).with_name(f"callback-state-v{STATE_VERSION}-{sys.argv[1]}.json.gz")
path.write_bytes(gzip.compress(json.dumps(profiler.state_dict()).encode(), mtime=0))
