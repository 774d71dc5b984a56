"""How often a planted straggler is named with its cause, and how close its cost is to the true gain.

The ranks are real processes. They sleep in place of computing, so they need no core each. Every run is
made twice from one seed: with a cause that costs a tenth of the step, and with that cause removed. The second
gives the true gain, and is the healthy run. With `--device cuda`, run it under tools/gpusim/run.
"""

import argparse
import contextlib
import gc
import io
import os
import random
import socket
import tempfile
import time
from dataclasses import dataclass
from itertools import product
from statistics import fmean, median

import torch
import torch.distributed as dist
from common import QUIET_TRAINER, keep_gpu_busy, show, silence_lightning
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lt_modprof
from lt_modprof.analysis.ranks.stragglers import find_straggler
from lt_modprof.recording.timing.rank_history import RankHistory

CAUSES = ("loading", "larger_batches", "garbage_collection", "slower")
VARIANTS = ("plain", "accumulation", "batch norm", "varying sizes")
ROWS, WIDTH = 400, 4
STALL_EVERY = 3  # cycles, for the causes that come in bursts
TOLERANCE = 0.15


@dataclass(frozen=True)
class Step:
    rows: int
    load_ms: float = 0.0
    extra_ms: float = 0.0
    collection_ms: float = 0.0

    def ms(self, usual_ms):
        return usual_ms * self.rows / ROWS + self.load_ms + self.extra_ms + self.collection_ms


@dataclass(frozen=True)
class Case:
    cause: str
    rotates: bool
    variant: str
    seed: int
    cost_ms: float

    @property
    def accumulate(self):
        return 2 if self.variant == "accumulation" else 1

    def late_rank(self, ranks):
        return None if self.rotates else random.Random(self.seed).randrange(ranks)

    def steps(self, rank, options, is_planted):
        """All ranks draw the same numbers."""
        draw, ranks = random.Random(self.seed + 1), options.ranks
        cost_ms, cost_rows = self.cost_ms, ROWS * self.cost_ms / options.step_ms
        for index in range(options.steps):
            cycle, position = divmod(index, self.accumulate)
            if position == 0:
                late = draw.randrange(ranks) if self.rotates else self.late_rank(ranks)
            usual = ROWS * draw.uniform(0.7, 1.3) if self.variant == "varying sizes" else ROWS
            spread = 0.01 if self.variant == "varying sizes" else 0.0
            rows = [usual * draw.gauss(1, spread) for _ in range(ranks)]
            if self.cause == "larger_batches" and self.rotates:
                rows[late] += cost_rows * ranks / (ranks - 1)
                yield Step(round(rows[rank] if is_planted else fmean(rows)))
                continue
            is_late = is_planted and rank == late
            stalls = is_late and cycle % STALL_EVERY == 0
            load_ms = STALL_EVERY * cost_ms * stalls if self.rotates else cost_ms * is_late
            yield Step(
                rows=round(rows[rank] + (cost_rows if is_late and self.cause == "larger_batches" else 0)),
                load_ms=load_ms if self.cause == "loading" else 0.0,
                extra_ms=cost_ms if is_late and self.cause == "slower" else 0.0,
                collection_ms=STALL_EVERY * cost_ms if stalls and self.cause == "garbage_collection" else 0.0,
            )


class Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ms):
        ctx.ms = ms
        work(x, ms / 3)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        work(gradient, ctx.ms * 2 / 3)
        return gradient, None


def work(tensor, ms):
    if tensor.is_cuda:
        keep_gpu_busy(ms)
    else:
        time.sleep(ms / 1e3)


class Garbage:
    """Only the collector can free it, which then takes this long."""

    def __init__(self, ms):
        self.ms, self.cycle = ms, self

    def __del__(self):
        time.sleep(self.ms / 1e3)


class Net(nn.Module):
    def __init__(self, case, steps, step_ms):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if case.variant == "batch norm" else nn.Identity()
        self.steps, self.step_ms = iter(steps), step_ms
        self.began = []

    def forward(self, x):
        step = next(self.steps)
        self.began.append(time.perf_counter())
        if step.collection_ms:
            Garbage(step.collection_ms)
            gc.collect(1)
        return Work.apply(self.norm(self.linear(x)), self.step_ms * len(x) / ROWS + step.extra_ms).mean()


class Batches:
    def __init__(self, steps):
        self.steps = steps

    def __len__(self):
        return len(self.steps)

    def __getitem__(self, index):
        time.sleep(self.steps[index].load_ms / 1e3)
        return torch.ones(self.steps[index].rows, WIDTH)


def plain_loop(net, loader, case, folder, device):
    model = DistributedDataParallel(net.to(device))
    optimizer = torch.optim.SGD(model.parameters())
    with lt_modprof.profile(model, folder) as profiler:
        for index, batch in enumerate(profiler.batches(loader), 1):
            updates = index % case.accumulate == 0
            with contextlib.nullcontext() if updates else model.no_sync():
                loss = model(batch.to(device, non_blocking=True))
                loss.backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
                loss.item()  # as most loops do. Without it, a GPU's queue hides a stall on the host


def lightning_loop(net, loader, case, folder, device):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    silence_lightning()
    trainer = lightning.Trainer(
        **QUIET_TRAINER | {"devices": dist.get_world_size()},
        accelerator=device.type,
        strategy="ddp",
        use_distributed_sampler=False,
        accumulate_grad_batches=case.accumulate,
        callbacks=[lt_modprof.ModuleProfiler(folder)],
    )
    trainer.fit(Model(), loader)


def run(case, options, is_planted, device, histories):
    """Returns the straggler, and when each step began on rank 0."""
    steps = list(case.steps(dist.get_rank(), options, is_planted))
    net = Net(case, steps, options.step_ms)
    loader = DataLoader(Batches(steps), batch_size=None, pin_memory=device.type == "cuda")
    loop = lightning_loop if options.loop == "lightning" else plain_loop
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        loop(net, loader, case, folder, device)
    packed = [None] * options.ranks
    dist.all_gather_object(packed, histories.pop().packed())
    return find_straggler(dict(enumerate(packed))), net.began


def true_gain(planted, mended, straggler, accumulate):
    """Over the steps that were compared, in blocks that hold one stall each. A median withstands noise."""
    first, last = straggler.steps
    size = 2 * STALL_EVERY * accumulate
    starts = range(first, min(last, len(planted) - 1) - size + 1)
    gains = [(planted[each + size] - planted[each]) - (mended[each + size] - mended[each]) for each in starts]
    return median(gains) / size * 1e3


def planted_gain(case, options, straggler):
    """The true gain if the machine added no noise, which a busy one does to both runs."""
    first, last = straggler.steps

    def step_ms(is_planted):
        by_step = list(
            zip(*(case.steps(rank, options, is_planted) for rank in range(options.ranks)), strict=True)
        )
        return fmean(max(step.ms(options.step_ms) for step in ranks) for ranks in by_step[first : last + 1])

    return step_ms(True) - step_ms(False)


def on_each_rank(process, options, ports, results):
    job, rank = divmod(process, options.ranks)
    settings = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": options.ranks, "MASTER_PORT": ports[job]}
    os.environ.update({name: str(value) for name, value in settings.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    device = torch.device(options.device, rank) if options.device == "cuda" else torch.device("cpu")
    if options.device == "cuda":
        torch.cuda.set_device(device)
        keep_gpu_busy(1)
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    histories, make = [], RankHistory.__init__

    def remember(history, *arguments):
        make(history, *arguments)
        histories.append(history)

    RankHistory.__init__ = remember
    kinds = list(product(VARIANTS, (False, True), CAUSES))
    healthy_ms = [options.step_ms]  # communication and a busy machine add to that
    for index in range(job, options.runs, options.jobs):
        variant, rotates, cause = kinds[index % len(kinds)]
        case = Case(cause, rotates, variant, 1000 * options.seed + 2 * index, median(healthy_ms[-3:]) / 9)
        found, planted = run(case, options, True, device, histories)
        alarm, mended = run(case, options, False, device, histories)
        measured = [(mended[-1] - mended[10]) / (len(mended) - 11) * 1e3]
        dist.broadcast_object_list(measured)
        healthy_ms += measured
        is_named = found is not None and (found.rank, found.cause) == (case.late_rank(options.ranks), cause)
        gain = true_gain(planted, mended, found, case.accumulate) if is_named else None
        if rank == 0:
            results.append((case, found, gain, alarm))
        if rank == 0 and options.verbose:
            print(case, found, gain, alarm, flush=True)
    dist.destroy_process_group()


def report(results, options):
    groups = {}
    for result in sorted(results, key=lambda each: each[0].seed):
        case = result[0]
        groups.setdefault(f"{case.cause}, {'rotating' if case.rotates else 'fixed'}", []).append(result)
    rows = []
    for name, group in (groups | {"all": results}).items():
        errors = [found.cost_ms / gain - 1 for _, found, gain, _ in group if gain]
        wrong = sum(
            found is not None and found.rank not in (None, case.late_rank(options.ranks))
            for case, found, _, _ in group
        )
        planted = [
            found.cost_ms / planted_gain(case, options, found) - 1 for case, found, gain, _ in group if gain
        ]
        shares = [gain / found.step_ms for _, found, gain, _ in group if gain]
        rows.append(
            {
                "cause": name,
                "runs": len(group),
                "true gain": f"{median(shares):.0%}" if shares else "",
                "named": len(errors),
                "wrong rank": wrong,
                "cost within 15%": sum(abs(error) <= TOLERANCE for error in errors),
                "median error": f"{median(errors):+.0%}" if errors else "",
                "within 15% of planted": sum(abs(error) <= TOLERANCE for error in planted),
                "healthy, but named": sum(alarm is not None for *_, alarm in group),
            }
        )
    title = f"{options.ranks} ranks, {options.loop} loop, {options.device}, {options.steps} steps"
    show(f"{title} of {options.step_ms:g} ms, seed {options.seed}", "keys", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=32)
    parser.add_argument("--jobs", type=int, default=1, help="share the runs among so many jobs at once")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--step-ms", type=float, default=600, help="long beside the noise of a busy machine")
    parser.add_argument("--loop", choices=["plain", "lightning"], default="plain")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each run")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(options.jobs)]
        ports = [each.getsockname()[1] for each in listeners]
    with torch.multiprocessing.get_context("spawn").Manager() as manager:
        results = manager.list()
        torch.multiprocessing.spawn(on_each_rank, (options, ports, results), options.jobs * options.ranks)
        report(list(results), options)


if __name__ == "__main__":
    main()
