"""The memory that a window takes for each operation, which `capture/size_limit.py` assumes."""

import json
import os
import subprocess
import sys
import tempfile
import time

import torch
from common import peak_bytes, show
from torch import nn

from lt_modprof import profile

OPTIONS = [None, "with_stack", "record_shapes", "profile_memory"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Unrolled(nn.RNNCell):
    def loss(self):
        state = batch = torch.ones(2, 8, device=DEVICE)
        for _ in range(1000):
            state = self(batch, state)
        return state.sum()


class Encoder(nn.TransformerEncoder):
    def loss(self):
        return self(torch.ones(4, 2, 8, device=DEVICE)).sum()


MODELS = {
    "An RNNCell unrolled 1,000 times": lambda: Unrolled(8, 8),
    "A transformer of 60 layers": lambda: Encoder(
        nn.TransformerEncoderLayer(8, 2, 8), 60, enable_nested_tensor=False
    ),
}


def measure(name, option):
    """In a process of its own, since a peak cannot be taken back."""
    model = MODELS[name]().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    with (
        tempfile.TemporaryDirectory() as folder,
        profile(model, folder, **{option: True} if option else {}) as session,
    ):
        parts = session._call.session._recorders["train"].parts
        worker, trace_sizes = session._call.session._analyser, []

        def analyse(raw_trace, analyse=worker.analyse):
            trace_sizes.append(os.path.getsize(raw_trace))
            return analyse(raw_trace)

        worker.analyse = analyse
        for step in range(8):
            optimizer.zero_grad()
            model.loss().backward()
            optimizer.step()
            session.step()
            if step == 3:  # nothing is recorded yet
                worker.warm_up()
                time.sleep(3)
                pids = [os.getpid(), worker.process.pid]
                before = list(map(peak_bytes, pids))
        parts.pipeline._analyses[-1].result()
        added = [peak_bytes(pid) - each for pid, each in zip(pids, before, strict=True)]
        print(json.dumps([parts.capture._size._recorded, *trace_sizes, *added]))


def main():
    rows = []
    for name in MODELS:
        for option in OPTIONS:
            command = [sys.executable, __file__, name, option or ""]
            done = subprocess.run(
                command,
                env=os.environ | {"LT_MODPROF_MAX_WINDOW_MIB": "8000"},
                capture_output=True,
                check=True,
            )
            operations, trace, trainer, worker = json.loads(done.stdout)
            sizes = [f"{each / operations / 1000:.1f}" for each in (trainer, worker, trainer + worker)]
            of_trace = [f"{trace / 1e6:.0f} MB", f"{worker / trace:.2f}x"]
            rows.append([name, option or "defaults", f"{operations:,}", *sizes, *of_trace])
    show(
        f"kB for each operation, on {DEVICE}",
        ["Model", "Option", "Operations", "Trainer", "Worker", "Both", "Raw trace", "Worker / trace"],
        rows,
    )


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
