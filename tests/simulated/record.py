"""Records this folder's traces: ModuleProfiler on the SIMULATED GPU. No time in them is a real GPU's.

    PYTHONPATH=tests/support tools/gpusim/run .venv-gpusim/bin/python tests/simulated/record.py

Each `<name>.expected.json` holds what the simulator's ledger says ran, in ms per step. Pass names to
record only those.
"""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from gpu import Busy, after_a_linear, fit_on_gpu, pinned_loader, run_script, sleep_ms
from gpu_models import Layer, transformer
from ledger import Ledger
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from training import Model

FOLDER = Path(__file__).resolve().parent
RECORDED = range(3, 6)


class Peeks(nn.Module):
    def forward(self, x):
        x.max().item()
        return x


class Replays(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_start(self):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            sleep_ms(4)
            sleep_ms(6)

    def training_step(self, batch):
        self.graph.replay()


def layer_and(*modules):
    return Model(transformer(Layer(reentrant=False)).net.extend(modules))


def fsdp():
    return {"devices": 2, "strategy": FSDPStrategy(auto_wrap_policy={Layer})}


# The model, the Trainer's options, ms to load a batch, and the simulator's settings.
SCENARIOS = {
    "mixed_precision": (lambda: layer_and(Busy(8, 16)), lambda: {"precision": "16-mixed"}, 0, {}),
    "input_bound": (lambda: after_a_linear(Busy(20, 30)), dict, 80, {}),
    "item": (lambda: after_a_linear(Busy(40, 40), Peeks(), Busy(10, 0)), dict, 0, {}),
    "full_buffer": (lambda: after_a_linear(Busy(8, 12)), dict, 0, {"GPUSIM_CUPTI_MAX_RECORDS": 200}),
    "graph": (Replays, dict, 0, {}),
    "ddp": (lambda: layer_and(Busy(8, 16)), lambda: {"devices": 2, "strategy": "ddp"}, 0, {}),
    "fsdp": (lambda: layer_and(Busy(8, 16)), fsdp, 0, {}),
}


def record(name):
    model, options, load_ms, _ = SCENARIOS[name]
    # The ledger's tags cannot tell a wrapper's kernels from a module's, so those come from one GPU.
    parallel = "devices" in options()
    on_one_gpu = ledger = Ledger()
    if parallel:
        ledger = Ledger(tags=False)
    # A warm-up lets loading overlap the GPU's work again after the profiler's start, but uses up records.
    window = {"wait": 2, "warmup": 1} if load_ms else {"wait": 3, "warmup": 0}
    data = pinned_loader(16, load_ms)
    _, trainer = fit_on_gpu("run", model(), data, options(), callbacks=[ledger], **window)
    if trainer.global_rank != 0:
        return
    work = ledger.work(RECORDED)
    expected = {
        "cuda_ms": ledger.total_ms(RECORDED),
        "communication_ms": sum(each.ms for each in work if "nccl" in each.name) / len(RECORDED),
    }
    if parallel:
        torch.distributed.destroy_process_group()
        fit_on_gpu("one", model(), callbacks=[on_one_gpu], **window)
    expected["modules"] = on_one_gpu.module_ms(RECORDED)
    (FOLDER / f"{name}.expected.json").write_text(json.dumps(expected, indent=1, sort_keys=True) + "\n")
    (path,) = Path("run").rglob("*.trace.json.gz")
    trace = json.loads(gzip.decompress(path.read_bytes()))
    trace |= {"traceName": f"{name} (simulated GPU)", "host_name": "simulated"}
    text = json.dumps(trace, separators=(",", ":"))
    (FOLDER / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if "SCENARIO" in os.environ:
    record(os.environ["SCENARIO"])
else:
    for name in sys.argv[1:] or SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            run_script(Path(folder), Path(__file__).resolve(), SCENARIO=name, **SCENARIOS[name][-1])
