"""Jobs in which rank 1 is late, on two ranks under torchrun. On GPUs if there are any."""

import gc
import json
import os
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed, nn
from torch._dynamo import convert_frame
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lt_modprof import profile
from lt_modprof.analysis.ranks.stragglers import find_straggler
from lt_modprof.recording.timing.rank_history import RankHistory

try:
    import gpusim
except ImportError:
    gpusim = None

LATE_MS = 60
rank = int(os.environ["RANK"])
on_gpu = torch.cuda.is_available()
device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
if on_gpu:
    from gpu import sleep_ms

    torch.cuda.set_device(device)
    sleep_ms(1)
distributed.init_process_group("nccl" if on_gpu else "gloo")
seen = {"named": {}, "cost_ms": {}, "syncs": {}}
histories, make_history = [], RankHistory.__init__
RankHistory.__init__ = lambda self, *given: histories.append(self) or make_history(self, *given)


def compute(ms):
    if on_gpu:
        sleep_ms(ms)
    else:
        time.sleep(ms / 1e3)


def net(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *more, nn.Linear(4, 4)).to(device)


def train(name, model, step, load_ms=0, has_window=False):
    steps = 30 if has_window else 18

    def batches():
        for _ in range(steps):
            time.sleep(load_ms / 1e3)
            yield torch.ones(3, 4, device=device)

    optimizer = torch.optim.SGD(model.parameters())
    with profile(model, name, **{} if has_window else {"wait": 1000}) as profiler:
        recording = gpusim.record() if gpusim else nullcontext()
        for index, batch in enumerate(profiler.batches(batches())):
            if index == steps - 6:  # DDP's own syncs, in its first ten updates, are over
                ledger = recording.__enter__()
            step(index, batch)
            optimizer.step()
            if index == steps - 2:
                recording.__exit__(None, None, None)
                seen["syncs"][name] = len(ledger.syncs) if gpusim else None
                if on_gpu:  # else the run would be over before the GPU has told of any step
                    torch.cuda.synchronize()
    packed = [None, None]
    distributed.all_gather_object(packed, histories.pop().packed())
    found = find_straggler(dict(enumerate(packed)))
    seen["named"][name] = found and [found.rank, found.cause]
    seen["cost_ms"][name] = found and found.cost_ms


def compiled():
    """It has run before we come. So it would show if a patch failed one of its guards."""
    model = DistributedDataParallel(torch.compile(net(), backend="aot_eager", fullgraph=True))

    def step(index, batch):
        with nullcontext() if index % 2 else model.no_sync():
            loss = model(batch).sum()
            compute(5 + LATE_MS * rank)
            loss.backward()

    step(1, torch.ones(3, 4, device=device))
    before = sum(convert_frame.FRAME_COMPILE_COUNTER.values())
    train("compiled", model, step, has_window=True)
    seen["compilations"] = [before, sum(convert_frame.FRAME_COMPILE_COUNTER.values())]


def batch_norm():
    """The wait lies in DDP's broadcast of its buffers, and none is left for the gradients."""
    model = DistributedDataParallel(net(nn.BatchNorm1d(4)))
    train("batch_norm", model, lambda _, batch: model(batch).sum().backward(), LATE_MS * rank)


def sharded():
    model, mesh = net(nn.Linear(4, 4)), init_device_mesh(device.type, (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    for layer in model:
        layer.register_forward_hook(lambda *_: compute(2 + LATE_MS / 3 * rank))
    train("sharded", model, lambda _, batch: model(batch).sum().backward())


def pipeline():
    """The second stage always ends later, which makes it no straggler."""
    model = net()

    def step(index, batch):
        model(batch).sum().backward()
        (distributed.recv if rank else distributed.send)(batch, 1 - rank)
        compute(10 * rank)
        distributed.all_reduce(batch)

    train("pipeline", model, step)


def by_hand():
    """Its garbage collections come after the collective, so they show in the next step's wait."""
    model = net()

    class Done(distributed.Work):
        def wait(self):
            return super().wait

    def step(index, batch):
        model(batch).sum().backward()
        distributed.all_reduce(batch)
        assert Done().wait().__name__ == "wait"  # torch's own, which ours would have C++ call without end
        if index % 2 == rank:
            gc.collect(0)

    def slow_collection(phase, info):
        if phase == "stop":
            time.sleep(LATE_MS / 1e3)

    def step_with_slow_collections(index, batch):
        gc.callbacks.insert(0, slow_collection)
        step(index, batch)
        gc.callbacks.remove(slow_collection)

    gc.disable()
    train("by_hand", model, step_with_slow_collections)
    gc.enable()


def patched():
    owners = distributed.ProcessGroup, distributed.Work, torch.cuda.Stream, distributed, torch.autograd
    return [{name: each for name, each in vars(owner).items() if callable(each)} for owner in owners]


before = patched(), list(gc.callbacks)
for job in (compiled, batch_norm, sharded, pipeline, by_hand):
    job()
seen["is_restored"] = before == (patched(), gc.callbacks)
Path(f"seen{rank}").write_text(json.dumps(seen))
distributed.barrier()
distributed.destroy_process_group()
