"""In nanoGPT's style: a memmap for a loader, prefetching, accumulation, evaluation and torch.compile."""

import sys
import tempfile

import numpy
import torch
from job_parts import DEVICE, WIDTH, mlp, print_fingerprint, write_ledger
from torch import nn
from torch.nn import functional

ACCUMULATE, ITERATIONS, EVALUATE_EVERY, LENGTH = 4, 12, 2, 64


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, WIDTH)
        self.blocks = nn.ModuleList(mlp(WIDTH, factor * WIDTH, WIDTH) for factor in (2, 4))
        self.head = nn.Linear(WIDTH, 100)

    def forward(self, tokens, targets):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def get_batch():
    starts = torch.randint(len(data) - LENGTH - 1, (8,)).tolist()
    rows = torch.from_numpy(
        numpy.stack([data[start : start + LENGTH + 1] for start in starts]).astype("int64")
    )
    return rows[:, :-1].contiguous().to(DEVICE), rows[:, 1:].contiguous().to(DEVICE)


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = [model(*get_batch()) for _ in range(6)]
    model.train()
    return sum(losses)


data = numpy.memmap(tempfile.TemporaryFile(), "uint16", "w+", shape=5000)  # noqa: SIM115
data[:] = numpy.arange(5000) % 100
model = raw_model = Language().to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), fused=DEVICE.type == "cuda")
if sys.argv[1:]:
    model = torch.compile(model, backend=sys.argv[1])
batch = get_batch()
for iteration in range(ITERATIONS):
    if iteration % EVALUATE_EVERY == 0:
        estimate_loss()
    for _ in range(ACCUMULATE):
        loss = model(*batch) / ACCUMULATE
        batch = get_batch()
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
print_fingerprint(model)
print("frames", torch._dynamo.utils.counters["frames"]["total"])
write_ledger({"model": raw_model}, lambda: raw_model(*batch).backward(), ACCUMULATE)
