"""Plants a mistake in a training loop, reads the gain that its finding promises, mends it, and measures.

It needs a GPU, real or simulated. The cases named `ranks_*` need two.
The profiled run is not the timed one, so where the host's speed sets the step, results vary from run to run.
"""

import argparse
import gc
import os
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from statistics import median

import torch
import torch.distributed as dist
from common import keep_gpu_busy, show
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

import lt_modprof

WIDTH = 64
TOLERANCE = 0.25
HARMLESS_SHARE = 0.03  # of the step


class Does(nn.Module):
    """Calls a function on its input, and passes on what that returns, if it is a tensor."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        result = self.action(x)
        return result if isinstance(result, torch.Tensor) else x


def gpu_work(ms):
    return Does(lambda _: keep_gpu_busy(ms))


def host_work(ms):
    return Does(lambda _: time.sleep(ms / 1e3))


def reads(fixed, read=lambda x: x.max().item()):
    return Does(lambda x: None if fixed else [read(x)])


def small_kernels(number):
    def run(x):
        with torch.no_grad():
            for _ in range(number):
                x.neg()

    return Does(run)


class Batches(IterableDataset):
    def __init__(self, load_ms):
        self.load_ms = load_ms

    def __iter__(self):
        while True:
            time.sleep(self.load_ms / 1e3)
            yield torch.ones(8, WIDTH)


@dataclass
class Loop:
    modules: list[nn.Module]
    load_ms: float = 0.0
    workers: int = 0
    blocking_copy: bool = False
    wrap: Callable = lambda model: model
    optimizer: dict = field(default_factory=dict)
    after_backward: Callable = lambda model: None
    options: dict = field(default_factory=dict)
    prepare: Callable = lambda: None  # before each run of steps

    def __post_init__(self):
        self.model = self.wrap(nn.Sequential(nn.Linear(WIDTH, WIDTH), *self.modules).cuda())
        self.sgd = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9, **self.optimizer)
        pinned = not self.blocking_copy
        loader = DataLoader(Batches(self.load_ms), None, num_workers=self.workers, pin_memory=pinned)
        gc.collect()  # a forked worker must not be the one to free an earlier case's CUDA objects
        self.batches = iter(loader)

    def train(self, steps, after_step=lambda: None):
        for _ in range(steps):
            batch = next(self.batches).to("cuda", non_blocking=not self.blocking_copy)
            self.sgd.zero_grad()
            self.model(batch).sum().backward()
            self.after_backward(self.model)
            self.sgd.step()
            after_step()

    def step_ms(self, steps):
        """Between two marks in the GPU's queue, once the host has its lead and the loader's is used up."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.prepare()
        self.train(4)
        start.record()
        self.train(steps)
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end) / steps


CASES = {}


def case(code, what):
    return lambda make: CASES.setdefault(make.__name__, (code, what, make))


@case("host-sync", "`.item()`, then 25 ms of host work")
def item(fixed):
    return Loop([gpu_work(60), reads(fixed), host_work(25), gpu_work(10)])


@case("host-sync", "`.item()`, and the next kernel at once")
def harmless_item(fixed):
    return Loop([gpu_work(60), reads(fixed), gpu_work(40)])


@case("host-sync", "`.item()` while the host is behind")
def item_on_slow_host(fixed):
    return Loop([gpu_work(10), host_work(50), reads(fixed)])


@case("host-sync", "`.item()` while a loader's worker is slower still")
def item_on_slow_loader(fixed):
    return Loop([gpu_work(30), reads(fixed), host_work(20)], load_ms=90, workers=1)


@case("host-sync", "Two `.item()`, both removed")
def two_items(fixed):
    return Loop([gpu_work(60), reads(fixed), nn.ReLU(), nn.Sequential(reads(fixed)), host_work(30)])


@case("host-sync", "`.item()`, then 1,000 launches, with `with_stack`")
def item_with_stacks(fixed):
    return Loop(
        [gpu_work(80), reads(fixed), small_kernels(1000), host_work(10)], options={"with_stack": True}
    )


@case("host-sync", "`.item()`, in steps of varying length")
def item_varying(fixed):
    steps = count()
    varying = Does(lambda _: keep_gpu_busy((30, 90, 60)[next(steps) % 3]))
    return Loop([varying, reads(fixed), host_work(25)])


@case("host-sync", "`.item()` after a compiled block")
def item_compiled(fixed):
    block = torch.compile(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()))
    return Loop([gpu_work(60), block, reads(fixed), host_work(25)])


@case("host-sync", "`.cpu()`")
def to_host(fixed):
    return Loop([gpu_work(50), reads(fixed, torch.Tensor.cpu), host_work(30), gpu_work(20)])


@case("host-sync", "The batch's copy blocks")
def blocking_copy(fixed):
    return Loop([host_work(20), gpu_work(60)], blocking_copy=not fixed)


@case("host-sync", "`empty_cache()`")
def empty_cache(fixed):
    def free(x):
        torch.empty(32 << 20, dtype=torch.uint8, device=x.device)
        torch.cuda.empty_cache()

    return Loop([gpu_work(60), reads(fixed, free), host_work(25)])


@case("allocator", "The allocator runs out of memory and retries")
def retries(fixed):
    def allocate(x):
        # Under the limit, the cached blocks of one size must go before those of the next can come.
        torch.cuda.set_per_process_memory_fraction(1.0 if fixed else limit)
        blocks = [torch.empty(150 << 20, dtype=torch.uint8, device=x.device) for _ in range(2)]
        blocks.clear()
        with torch.cuda.stream(side):  # which cannot reuse them
            torch.empty(300 << 20, dtype=torch.uint8, device=x.device)
        torch.cuda.set_per_process_memory_fraction(1.0)

    side = torch.cuda.Stream()
    torch.cuda.empty_cache()
    limit = (torch.cuda.memory_reserved() + (450 << 20)) / torch.cuda.get_device_properties().total_memory
    return Loop([gpu_work(60), Does(allocate), host_work(25)], prepare=torch.cuda.empty_cache)


@case("input-bound", "Loading takes 80 ms")
def slow_loader(fixed):
    return Loop([gpu_work(50)], load_ms=0 if fixed else 80)


@case("input-bound", "A worker takes 90 ms")
def slow_worker(fixed):
    return Loop([gpu_work(50)], load_ms=0 if fixed else 90, workers=1)


@case("input-bound", "Loading takes 30 ms, behind a busy GPU")
def hidden_loader(fixed):
    return Loop([gpu_work(70)], load_ms=0 if fixed else 30)


@case("outlier-instance", "One of four blocks is slow")
def outlier(fixed):
    times = (10, 10, 10 if fixed else 40, 10)
    return Loop([nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), gpu_work(ms)) for ms in times))])


@case("slow-host", "70 ms of host work in a module")
def slow_host(fixed):
    return Loop([gpu_work(40), host_work(0 if fixed else 70)])


@case("slow-host", "30 ms of host work, behind a busy GPU")
def hidden_host(fixed):
    return Loop([gpu_work(70), host_work(0 if fixed else 30)])


@case("launch-bound", "3,000 small kernels, then as a CUDA graph")
def launches(fixed):
    kernels = small_kernels(3000)
    if fixed:
        graph, x = torch.cuda.CUDAGraph(), torch.ones(8, WIDTH, device="cuda")
        with torch.cuda.graph(graph):
            kernels(x)
        return Loop([Does(lambda _: graph.replay())])
    return Loop([kernels])


@case("optimizer-loop", "`foreach=False` on 400 parameters, then `fused=True`")
def optimizer_loop(fixed):
    idle = Does(lambda _: None)
    idle.weights = nn.ParameterList(torch.ones(WIDTH) for _ in range(400))
    gradient = torch.ones(WIDTH, device="cuda")

    def give_gradients(_):
        for weight in idle.weights:
            weight.grad = gradient

    return Loop(
        [idle], optimizer={"fused": True} if fixed else {"foreach": False}, after_backward=give_gradients
    )


def widened(rows, width):
    return Does(lambda x: x.sum().expand(rows, width) + 1)


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(x)


def products(wrapper=nn.Sequential):
    return wrapper(*(nn.Linear(2048, 2048) for _ in range(4)))


@case("mixed-precision", "fp32 products, then bf16")
def fp32(fixed):
    return Loop([widened(16384, 2048), products(Autocast if fixed else nn.Sequential)])


@case("double-precision", "float64 products, then fp32")
def fp64(fixed):
    dtype = torch.float32 if fixed else torch.float64
    return Loop([widened(8192, 2048), Does(lambda x: x.to(dtype)), products().to(dtype)])


@case("needless-copy", "`.contiguous()` of a transpose")
def copies(fixed):
    def transpose(x):
        with torch.no_grad():
            for _ in range(40):
                _ = x.T if fixed else x.T.contiguous()

    return Loop([widened(8192, 8192), Does(transpose), gpu_work(30)])


@case("attention-fallback", "Attention on the math kernel")
def attention(fixed):
    def attend(x):
        q = x.view(4, 8, 2048, 64).bfloat16()
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if fixed else SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(q, q, q)

    return Loop([widened(65536, 64), Does(attend), gpu_work(30)])


@case("host-sync", "Two ranks: `.item()` on the second")
def ranks_item(fixed):
    modules = [gpu_work(60), reads(fixed or dist.get_rank() == 0), host_work(30)]
    return Loop(modules, wrap=DistributedDataParallel)


@case("straggler", "Two ranks: the second has 30 ms more work")
def ranks_straggler(fixed):
    return Loop([gpu_work(60 if fixed or dist.get_rank() == 0 else 90)], wrap=DistributedDataParallel)


@case("buffer-broadcast", "Two ranks: DDP broadcasts 2,000 buffers")
def ranks_buffers(fixed):
    holder = Does(lambda _: None)
    for index in range(2000):
        holder.register_buffer(f"buffer{index}", torch.ones(4))
    return Loop(
        [holder, host_work(20)], wrap=lambda m: DistributedDataParallel(m, forward_sync_buffers=not fixed)
    )


@case("unbucketed-all-reduce", "Two ranks: 200 all-reduces, then one")
def ranks_all_reduces(fixed):
    gradients = torch.ones(200, WIDTH, device="cuda")

    def reduce(_):
        for part in [gradients] if fixed else gradients:
            dist.all_reduce(part)

    return Loop([host_work(20)], after_backward=reduce)


@case("exposed-communication", "Two ranks: large all-reduces after backward, then none")
def ranks_exposed(fixed):
    gradients = torch.ones(2**25, device="cuda")

    def reduce(_):
        for _ in range(0 if fixed else 8):
            dist.all_reduce(gradients)

    return Loop([gpu_work(40)], after_backward=reduce)


def promised(loop, code, folder):
    """The finding of that code with the largest gain, or None."""
    loop.prepare()
    ranks = "all" if dist.is_initialized() else (0,)
    with lt_modprof.profile(loop.model, folder, wait=14, warmup=2, ranks=ranks, **loop.options) as session:
        loop.train(20, session.step)
    if dist.is_initialized():
        dist.barrier()
    return next((each for each in lt_modprof.load(folder).findings if each.code == code), None)


def verdict(finding, gain_ms, step_ms):
    promise = finding.cost_ms if finding else 0.0
    if max(promise, gain_ms) < HARMLESS_SHARE * step_ms:
        return "harmless"
    error = f"{promise / gain_ms - 1:+.0%}" if gain_ms > 0 else "no gain"
    holds = promise >= (1 - TOLERANCE) * gain_ms and (finding.up_to or promise <= (1 + TOLERANCE) * gain_ms)
    return error if holds else f"{error}, missed"


def measure(name, rounds, folder):
    code, what, make = CASES[name]
    planted, mended = make(False), make(True)
    times = [(planted.step_ms(6), mended.step_ms(6)) for _ in range(rounds)]
    before, after = map(median, zip(*times, strict=True))
    finding = promised(planted, code, os.path.join(folder, name))
    promise = f"{'up to ' * finding.up_to}{finding.cost_ms:.1f}" if finding else "no finding"
    row = [what, f"`{code}`", f"{before:.1f}", promise, f"{before - after:.1f}"]
    return [*row, verdict(finding, before - after, before)]


def on_rank(rank, port, names, rounds, folder, rows):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    for name in names:
        row = measure(name, rounds, folder)
        if rank == 0:
            rows.put(row)
    dist.destroy_process_group()


def on_two_ranks(names, rounds, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    rows = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(on_rank, (port, names, rounds, folder, rows), nprocs=2)
    return [rows.get() for _ in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    names = options.cases or list(CASES)
    distributed = [name for name in names if name.startswith("ranks_")]
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(name, options.rounds, folder) for name in names if name not in distributed]
        rows += on_two_ranks(distributed, options.rounds, folder) if distributed else []
    headers = ["Mistake", "Finding", "Step", "Promised", "Measured", "Error"]
    show(f"Gains in ms a step, on {torch.cuda.get_device_name()}", headers, rows)


if __name__ == "__main__":
    main()
