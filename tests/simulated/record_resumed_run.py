"""Records `resumed_run/`: a log folder of two SIMULATED GPUs. No time in it is a real GPU's.

    PYTHONPATH=tests/support tools/gpusim/run .venv-gpusim/bin/python tests/simulated/record_resumed_run.py

The run crashes in epoch 3, and is resumed from the checkpoint of epoch 1, so epoch 2 has two windows.
After the resume `net.2` is slow on rank 1, and a window is captured on demand.
"""

import gzip
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import lightning
from gpu import Busy, after_a_linear, pinned_loader, run_script
from lightning.pytorch.loggers import CSVLogger

from lt_modprof import ModuleProfiler

TARGET = Path(__file__).resolve().parent / "resumed_run"
SCRATCH_TRACE = re.compile(rb'"[^"]*/lt_modprof-[^"]*/trace\.json"')
BATCHES = 40  # of which each rank takes half


class Events(lightning.Callback):
    def __init__(self, is_resumed):
        self.is_resumed = is_resumed

    def on_train_start(self, trainer, model):
        if self.is_resumed and trainer.global_rank == 1:
            model.net[2].forward_ms += 60

    def on_train_batch_start(self, trainer, model, batch, index):
        place = trainer.current_epoch, index
        if not self.is_resumed and place == (2, 0):
            shutil.copy("last.ckpt", f"epoch1-rank{trainer.global_rank}.ckpt")
        if not self.is_resumed and place == (3, 1):
            raise MemoryError
        if self.is_resumed and place == (3, 9) and trainer.is_global_zero:
            ask_for_a_capture()

    def on_train_epoch_end(self, trainer, model):
        trainer.save_checkpoint("last.ckpt")


def ask_for_a_capture():
    """Waits until the job has taken the request, which it would otherwise outrun."""
    folder = Path("logs/version_1/modprof")
    subprocess.Popen([sys.executable, "-m", "lt_modprof", "capture", folder, "--with-stack"])
    for is_awaited in (True, False):
        deadline = time.monotonic() + 30
        while any(folder.glob(".job-*.request")) != is_awaited and time.monotonic() < deadline:
            time.sleep(0.005)


def train(is_resumed):
    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=2,
        strategy="ddp",
        max_epochs=5,
        logger=CSVLogger(".", name="logs", version=int(is_resumed)),
        callbacks=[ModuleProfiler(ranks="all", keep_last=1), Events(is_resumed)],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model = after_a_linear(Busy(20, 40), Busy(30, 30))
    with suppress(MemoryError):
        trainer.fit(model, pinned_loader(BATCHES), ckpt_path="epoch1-rank0.ckpt" if is_resumed else None)


def keep(folder):
    """Our own files, without the names of this machine."""
    shutil.rmtree(TARGET, ignore_errors=True)
    host, project = socket.gethostname(), TARGET.parents[2]
    hidden = {
        host: "simulated",
        sys.prefix: "/venv",
        sys.base_prefix: "/python",
        folder: "/job",
        project: "/code",
    }
    for path in folder.glob("logs/*/modprof/**/*"):
        if path.is_dir() or path.suffix == ".capture":
            continue
        is_packed = path.suffix == ".gz"
        content = gzip.decompress(path.read_bytes()) if is_packed else path.read_bytes()
        for name, stand_in in hidden.items():
            for spelling in (os.path.realpath(name) if name != host else name, str(name)):
                content = content.replace(spelling.encode(), stand_in.encode())
        content = SCRATCH_TRACE.sub(b'"trace.json"', content)
        target = TARGET / str(path.relative_to(folder / "logs")).replace(host, "simulated")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(gzip.compress(content, mtime=0) if is_packed else content)


if "RESUMED" in os.environ:
    train(os.environ["RESUMED"] == "True")
else:
    with tempfile.TemporaryDirectory() as scratch:
        for resumed in (False, True):
            run_script(Path(scratch), Path(__file__).resolve(), RESUMED=resumed)
        keep(Path(scratch))
