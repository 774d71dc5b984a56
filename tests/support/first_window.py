"""Prints the page faults of each step that a new process's first window records: first_window.py FOLDER"""

import resource
import sys

import torch
from torch import nn

from lt_modprof import profile


def page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


layer = nn.TransformerEncoderLayer(96, 4, 384, dropout=0.0, batch_first=True)
model, faults = nn.TransformerEncoder(layer, 5, enable_nested_tensor=False), []
with profile(model, sys.argv[1], wait=8, warmup=2, active=9, keep_last=0) as session:
    for _ in range(19):
        before = page_faults()
        model(torch.ones(3, 40, 96)).square().mean().backward()
        faults.append(page_faults() - before)
        session.step()
print("faults", *faults[10:])
