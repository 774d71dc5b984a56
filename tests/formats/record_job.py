"""Records a release's fixture of a job's profile: two CPU ranks, of which one turns slow and then hangs.

    LT_MODPROF_STALL_S=1 .venv/bin/torchrun --nproc-per-node 2 tests/formats/record_job.py 0.3.0

Run it once for each release that adds to that format, and never for one that is out.
"""

import gzip
import json
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from lt_modprof import profile
from lt_modprof.profiles.schema import SCHEMA_VERSION

SLOW_FROM, HANGS_AT, STEPS = 120, 400, 700


class Waits(nn.Linear):
    seconds = 0.01

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)


socket.gethostname = lambda: "node7"  # the fixture must not name this machine
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), Waits(4, 4)))
optimizer = torch.optim.SGD(model.parameters())
with tempfile.TemporaryDirectory() as folder, profile(model, folder, ranks="all") as session:
    for step, batch in enumerate(session.batches([torch.ones(2, 4)] * STEPS)):
        if rank == 1 and step >= SLOW_FROM:
            Waits.seconds = 4 if step == HANGS_AT else 0.03
        model(batch).sum().backward()
        optimizer.step()
if rank == 0:
    path = Path(__file__).with_name(f"profile-v{SCHEMA_VERSION}-{sys.argv[1]}-job.json.gz")
    path.write_bytes(gzip.compress(json.dumps(session.last_profile.to_dict()).encode(), mtime=0))
torch.distributed.destroy_process_group()
