"""`profile()` on two ranks, under torchrun."""

import json
import time
from pathlib import Path

import torch
from torch import distributed

from lt_modprof import Alert, profile

distributed.init_process_group("gloo")
rank, seen = distributed.get_rank(), {}
alone = torch.nn.Linear(4, 4)
together = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))


def train(model):
    model(torch.ones(1 + rank, 4)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


logged, batches = [], 0
stop = [Alert(step="wall", above_ms=0, action="stop")]
with profile(together, "merged", ranks="all", alerts=stop, log=lambda *given: logged.append(given)) as p:
    for _ in range(3):
        for _ in p.batches(range(10)):
            train(together)
            batches += 1
seen["merged"] = {
    "ranks": [row.rank for row in p.last_profile.ranks],
    "logs": bool(logged),
    "batches": batches,
}

with profile(together, "evaluating", ranks="all") as p:
    for step in range(12):
        if step == 6 and rank == 0:
            together.eval()
            time.sleep(0.3)
            together.train()
        train(together)
        p.step()
seen["evaluating"] = {"steps": p.last_profile.steps, "missing": p.last_profile.missing_ranks}

if rank == 1:
    with profile(alone, "alone", ranks=[1], every_n_train_steps=10) as p:
        time.sleep(2.1)  # by then it has given up on rank 0
        for _ in range(39):
            train(alone)
            p.step()
    seen["alone"] = p.last_profile.run.step
distributed.barrier()
Path(f"seen{rank}").write_text(json.dumps(seen))
