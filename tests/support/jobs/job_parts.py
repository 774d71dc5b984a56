"""What the jobs in this folder share. None of them knows of lt_modprof.

They run on a GPU if there is one. With JOB_LEDGER set, on the simulator, they write there what it ran.
"""

import hashlib
import json
import os
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

RANK = int(os.environ.get("LOCAL_RANK", 0))
DEVICE = torch.device("cuda", RANK) if torch.cuda.is_available() else torch.device("cpu")
WIDTH = 256 if DEVICE.type == "cuda" else 16
torch.manual_seed(0)


def mlp(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def print_fingerprint(*models):
    """Of the weights and of the random numbers to come."""
    values = [each.detach().cpu().tolist() for model in models for each in model.parameters()]
    print("fingerprint", hashlib.sha256(repr([values, torch.rand(3)]).encode()).hexdigest())


def write_ledger(models, one_batch, accumulate=1):
    """Runs one more cycle of batches, with the simulator's tags on the modules. `models` are by name."""
    if "JOB_LEDGER" not in os.environ or RANK != 0:
        return
    import gpusim

    with gpusim.record() as ledger, gpusim.tag_modules(nn.ModuleDict(models)):
        for _ in range(accumulate):
            one_batch()
        torch.cuda.synchronize()
    times = Counter()
    for entry in ledger.work:
        times[entry.tag] += entry.ms / accumulate
    Path(os.environ["JOB_LEDGER"]).write_text(json.dumps(times))
