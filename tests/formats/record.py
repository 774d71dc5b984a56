"""Records a release's fixtures: ModuleProfiler on the SIMULATED GPU. No time in them is a real GPU's.

    PYTHONPATH=tests/support tools/gpusim/run .venv-gpusim/bin/python tests/formats/record.py 0.3.0

Run it once for each release that adds to a format, and never for one that is out. A profile of
several ranks on a CPU has other fields, and record_job.py records that.
"""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

import lightning
import torch
from compiling import STEADY
from gpu import Busy, fit_on_gpu, sleep_ms
from torch import nn
from torch.utils.data import DataLoader
from training import WIDTH, Model, blocks

from lt_modprof import diff
from lt_modprof.profiles import schema
from lt_modprof.regression.diff import COMPARISON_VERSION
from lt_modprof.trace import metadata

FOLDER = Path(__file__).resolve().parent


class Wide(nn.Module):
    """Keeps enough for backward to be worth checkpointing, opens a range, and waits for the GPU."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        with torch.profiler.record_function("widen"):
            x = self.fc(x.repeat(2**15, 1)).tanh().tanh()[:2].clone()
        x.max().item()
        return x


class Head(nn.Linear):
    def project(self, x):
        return x @ self.weight.T


class Student(Model):
    """It prepares its batches, has a teacher outside the model, and never calls its head."""

    def __init__(self, net):
        super().__init__(net)
        self.head = Head(WIDTH, WIDTH, bias=False)
        self.teachers = [nn.Linear(WIDTH, WIDTH).cuda().requires_grad_(False)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        sleep_ms(3)
        return batch

    def training_step(self, batch):
        return self.head.project(self.net(batch)).sum() + self.teachers[0](batch).sum()


class Averaging(lightning.Callback):
    def on_train_batch_end(self, *_):
        sleep_ms(2)


def record(name, first_ms, second_ms, width):
    torch.compiler.reset()
    torch.cuda.reset_peak_memory_stats()
    batches = [torch.ones(3 if index else 2, WIDTH).pin_memory() for index in range(12)]  # one recompile
    compiled = torch.compile(blocks(1))
    wide = [Wide() for _ in range(width)]
    model = Student(nn.Sequential(compiled, Busy(first_ms, 4), nn.Sequential(Busy(second_ms, 4)), *wide))
    options = {"wait": 2, "warmup": 1, "active": 2, "profile_memory": True, "with_flops": True}
    return fit_on_gpu(name, model, DataLoader(batches, batch_size=None), callbacks=[Averaging()], **options)[
        0
    ].last_profile


def without_this_machine(trace):
    for event in trace["traceEvents"]:
        event.get("args", {}).pop("kernel_file", None)
    return trace | {"traceName": "simulated GPU", "host_name": "simulated"}


def store(name, version, data):
    text = json.dumps(data, separators=(",", ":"))
    (FOLDER / f"{name}-v{version}-{sys.argv[1]}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


with tempfile.TemporaryDirectory() as folder, torch._inductor.config.patch(STEADY):
    os.chdir(folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "cache")
    before, after = record("before", 10, 20, width=1), record("after", 20, 10, width=2)
    (path,) = Path("after").rglob("*.trace.json.gz")
    store("trace", metadata.VERSION, without_this_machine(json.loads(gzip.decompress(path.read_bytes()))))
    store("profile-before", schema.SCHEMA_VERSION, before.to_dict())
    store("profile", schema.SCHEMA_VERSION, after.to_dict())
    store("comparison", COMPARISON_VERSION, diff(before, after).to_dict())
