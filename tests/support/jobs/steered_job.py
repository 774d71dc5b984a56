"""One rank of an endless job that does what files in its working folder say. It knows nothing of us."""

import ctypes
import os
import time
from itertools import count
from pathlib import Path

import torch
from job_parts import DEVICE, RANK, WIDTH, mlp
from torch import distributed, nn

ON_GPU = DEVICE.type == "cuda"


def is_told(word):
    return os.path.exists(f"{word}-{RANK}")


class Mixer(nn.Module):
    @torch.compiler.disable
    def forward(self, values):
        if is_told("hang"):
            Path("pipe").read_bytes()  # blocks in native code until someone writes
        if is_told("hold"):  # the same, without letting go of the GIL
            ctypes.PyDLL(None).open(b"pipe", os.O_RDONLY)
        for word in ("hang", "hold"):
            Path(f"{word}-{RANK}").unlink(missing_ok=True)
        torch.cuda._sleep(20_000_000) if ON_GPU else time.sleep(0.02)
        return values


class SlowToSave:
    def __reduce__(self):
        time.sleep(float(Path("save-0").read_text()))
        return dict, ()


def main():
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    distributed.init_process_group("nccl" if ON_GPU else "gloo")
    net = nn.Sequential()
    net.encoder, net.mixer, net.head = mlp(4, WIDTH, WIDTH), Mixer(), nn.Linear(WIDTH, 1)
    if ON_GPU:
        net.encoder.compile(backend="aot_eager", dynamic=True)
    model = nn.parallel.DistributedDataParallel(net.to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters())
    for step in count():
        model(torch.ones(4 + (step + RANK) % 3, 4, device=DEVICE)).sum().backward()
        optimizer.step()
        if is_told("save"):
            torch.save(SlowToSave(), "checkpoint")
            os.remove("save-0")
        if is_told("fail"):
            raise ZeroDivisionError


if __name__ == "__main__":
    main()
