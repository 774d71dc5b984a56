"""Tests the simulator itself:  run python -m pytest selftest.py"""

import json
import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from collections import Counter

import gpusim
import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
# torch's autograd threads free a pass after `backward()` has returned, and abort if Python is ending by then.
PRELUDE = """
import os, sys, gpusim, torch

def leave_at_once():
    sys.stdout.flush()
    os._exit(0)
"""


@pytest.fixture(autouse=True)
def idle_device():
    torch.cuda.synchronize()


@pytest.fixture
def traced(tmp_path):
    """Runs a function under torch.profiler, and returns the trace's events and the ledger."""

    def trace(function, **options):
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        with profile(activities=activities, **options) as profiler, gpusim.record() as ledger:
            function()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        return json.loads((tmp_path / "trace.json").read_text())["traceEvents"], ledger

    return trace


@pytest.fixture
def in_new_process(tmp_path):
    """Runs code with other settings, and returns what it printed."""

    def run(code, **settings):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.dedent(code) + '\nif __name__ == "__main__": leave_at_once()')
        environment = {**os.environ, **{name: str(value) for name, value in settings.items()}}
        done = subprocess.run(
            [sys.executable, script], env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def of(events, *categories):
    return [event for event in events if event.get("cat") in categories]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        self.convolution = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1))
        self.qkv = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 192))
        self.head = nn.Sequential(nn.GELU(), nn.Dropout(), nn.Linear(64, 100))

    def forward(self, tokens):
        x = self.convolution(self.embedding(tokens).unsqueeze(1))
        x = F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 2), tokens.flatten())


def tokens():
    return torch.randint(100, (4, 32)).cuda()


# Memory


@pytest.mark.parametrize("size", [5, 1_000_003])
def test_copies_round_trip(size):
    data = torch.randn(size)
    assert torch.equal(data.cuda().clone().cpu(), data)


def test_results_of_kernels_are_zeros_even_in_reused_memory():
    x = torch.ones(1000).cuda()
    torch.ones(1000).cuda()  # freed at once
    assert not x.exp().cpu().any()
    assert x.sum().item() == 0
    assert x.nonzero().shape == (0, 1)


def test_tiny_tensors_do_arithmetic():
    a, b = torch.tensor([2, 5]).cuda(), torch.tensor([3, 5]).cuda()
    assert (a < b).tolist() == (a != 5).tolist() == [True, False]
    assert (a == b).tolist() == (a > 2).tolist() == [False, True]
    assert (a + b - 1).tolist() == [4, 9]
    assert (a.sum().item(), a[:1].sum().item()) == (7, 2)
    assert (a.float() * 3 / b / 2).tolist() == [1, 1.5]
    assert torch.full((2,), 1.5, device="cuda").tolist() == [1.5, 1.5]


def test_large_tensors_take_no_host_memory():
    def resident_mb():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    before = resident_mb()
    torch.randn(1 << 30, device="cuda").clone()
    assert resident_mb() - before < 100
    torch.cuda.empty_cache()


# Time


def test_launches_return_at_once_and_a_sync_waits():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began = time.monotonic()
    gpusim.sleep_ms(200)
    start.record()
    gpusim.sleep_ms(100)
    end.record()
    assert not end.query()
    end.synchronize()
    assert 0.3 <= time.monotonic() - began < 0.5
    assert start.elapsed_time(end) == pytest.approx(100, abs=0.002)


def test_streams_overlap_unless_one_waits():
    side = torch.cuda.Stream()
    with gpusim.record() as ledger:
        gpusim.sleep_ms(200)
        with side:
            gpusim.sleep_ms(1)
            side.wait_stream(torch.cuda.default_stream())
            gpusim.sleep_ms(1)
    long, beside, after = ledger.work
    assert beside.end_ns < long.end_ns <= after.start_ns
    assert not ledger.syncs


def test_only_copies_from_pinned_memory_are_free_of_syncs():
    pinned = torch.ones(8).pin_memory()
    assert pinned.is_pinned() and not torch.ones(8).is_pinned()
    with gpusim.record() as ledger:
        gpusim.sleep_ms(200)
        x = pinned.to("cuda", non_blocking=True)
        with gpusim.tag("item"):
            x[0].item()
    assert {sync.tag for sync in ledger.syncs} == {"item"}
    assert sum(sync.ms for sync in ledger.syncs) > 100


def test_a_full_queue_blocks_the_host():
    began = time.monotonic()
    gpusim.sleep_ms(200)
    for _ in range(1100):
        torch.cuda._sleep(1)
    assert time.monotonic() - began >= 0.2


@pytest.mark.parametrize(("dtype", "tflops"), [(torch.float32, 19.5), (torch.bfloat16, 312)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_product_runs_at_the_peak(dtype, tflops, bias):
    layer = nn.Linear(1024, 2048, bias, device="cuda", dtype=dtype)
    with gpusim.record() as ledger:
        layer(torch.empty(4096, 1024, device="cuda", dtype=dtype))
    [product] = [entry for entry in ledger.work if "gemm" in entry.name]
    assert product.ms == pytest.approx(0.002 + 2 * 4096 * 1024 * 2048 / tflops / 1e9, abs=2e-6)


# Training


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_training_steps_are_alike(dtype, kind):
    net = Net().cuda()
    optimizer = torch.optim.AdamW(net.parameters(), **{kind: True})
    scaler = torch.amp.GradScaler(enabled=dtype is torch.float16)
    with gpusim.record() as ledger:
        for step in range(3):
            with gpusim.tag(str(step)):
                optimizer.zero_grad()
                with torch.autocast("cuda", dtype, enabled=dtype is not None):
                    loss = net(tokens())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    assert loss.item() == 0
    assert ledger.ms_by_tag()["1"] == ledger.ms_by_tag()["2"] > 0
    assert len({entry.thread for entry in ledger.work}) == 2  # backward has its own
    names = " ".join(entry.name for entry in ledger.work if entry.tag == "2")
    assert all(f"conv_{direction}" in names for direction in ("fprop", "dgrad", "wgrad"))
    assert ("batch_norm" if dtype is torch.bfloat16 else "bn_bw") in names
    assert ("flash" if dtype else "fmha") in names
    assert ("FusedAdam" if kind == "fused" else "Sqrt") in names


def test_a_kernel_compiled_at_run_time(tmp_path, in_new_process):
    code = """
    with gpusim.record() as ledger:
        torch.special.erfcx(torch.empty(100, device="cuda"))
    print(ledger.work[-1].name)
    """
    assert "erfcx" in in_new_process(code, PYTORCH_KERNEL_CACHE_PATH=tmp_path)


def test_module_tags():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x.sin(), use_reentrant=False)

    model = nn.Sequential(nn.Linear(8, 8), Checkpointed(nn.Tanh())).cuda()
    with gpusim.record() as ledger, gpusim.tag_modules(model), gpusim.tag("loop"):
        model(torch.empty(4, 8, device="cuda")).exp().sum().backward()
        with gpusim.tag("after"):
            gpusim.sleep_ms(1)

    def tags(part):
        return [entry.tag for entry in ledger.work if part in entry.name]

    assert tags("gemm") == ["forward:0", "backward:0"]
    assert (tags("sin_kernel"), tags("cos_kernel")) == (["forward:1"], ["backward:1"])
    assert tags("tanh") == ["forward:1.0", "recompute:1.0", "backward:1.0"]
    assert (tags("exp_kernel"), tags("spin")) == (["loop"], ["after"])


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_lightning(tmp_path, precision):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            assert batch.is_cuda
            self.log("constant", 2.5, on_epoch=True, on_step=False)
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="gpu", devices=1, precision=precision, max_epochs=2, default_root_dir=tmp_path
    )
    trainer.fit(Module(), DataLoader(torch.randint(100, (16, 32)), 4, num_workers=1, pin_memory=True))
    assert trainer.global_step == 8
    assert trainer.callback_metrics["constant"].item() == 2.5


# The profiler


def test_the_trace_agrees_with_the_ledger(traced):
    net = Net().cuda()

    def step():
        with record_function("step"):
            net(tokens()).backward()

    events, ledger = traced(step, profile_memory=True)
    work = {event["args"]["correlation"]: event for event in of(events, *GPU_CATEGORIES)}
    calls = {event["args"]["correlation"]: event for event in of(events, "cuda_runtime", "cuda_driver")}
    operators = {event["args"]["External id"]: event for event in of(events, "cpu_op")}
    assert len(work) == len(ledger.work) > 30
    for entry in ledger.work:
        event, call = work[entry.correlation], calls[entry.correlation]
        operator = operators[event["args"]["External id"]]
        assert event["name"].startswith(entry.name)
        assert event["dur"] == pytest.approx(entry.ms * 1e3, rel=1e-3, abs=0.003)
        assert call["tid"] == operator["tid"] == entry.thread
        assert operator["ts"] <= call["ts"] <= call["ts"] + call["dur"] <= operator["ts"] + operator["dur"]
        assert call["ts"] < event["ts"]
    assert [event["name"] for event in of(events, "gpu_user_annotation")] == ["step"]
    assert any(event["name"] == "[memory]" and event["args"]["Device Type"] == 1 for event in events)


def test_sync_records(traced):
    config = torch._C._profiler._ExperimentalConfig(enable_cuda_sync_events=True)
    events, _ = traced(lambda: torch.ones(1, device="cuda").item(), experimental_config=config)
    assert {"Stream Sync", "Context Sync"} <= {event["name"] for event in of(events, "cuda_sync")}


def test_records_fill_several_buffers(traced):
    events, ledger = traced(lambda: [torch.cuda._sleep(1) for _ in range(40_000)])
    assert len(of(events, "kernel")) == len(ledger.work) == 40_000


# Graphs and compilation


def test_a_graph_is_replayed_by_one_call(traced):
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with gpusim.record() as capture, torch.cuda.graph(graph):
        gpusim.sleep_ms(3)
        counter += 1
    assert not any("spin" in entry.name for entry in capture.work)
    events, _ = traced(lambda: (graph.replay(), graph.replay()))
    launches = [event["args"]["correlation"] for event in events if event["name"] == "cudaGraphLaunch"]
    sleeps = [event for event in of(events, "kernel") if "spin" in event["name"]]
    assert [event["args"]["correlation"] for event in sleeps] == launches
    assert all(
        event["args"]["graph id"] and event["dur"] == pytest.approx(3000, rel=1e-3) for event in sleeps
    )
    assert counter.item() == 2


def test_a_sync_spoils_a_capture(in_new_process):
    code = """
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.cuda.synchronize()
    except RuntimeError as error:
        print(error)
    """
    assert "capture" in in_new_process(code)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(traced, mode):
    model = torch.compile(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).cuda(), mode=mode)

    def step():
        model.zero_grad()
        model(torch.randn(32, 64, device="cuda")).sum().backward()

    for _ in range(4):
        step()
    events, ledger = traced(step)
    assert Counter(event["name"] for event in of(events, "kernel")) == Counter(
        entry.name for entry in ledger.work if entry.kind == "kernel"
    )
    fused = [entry for entry in ledger.work if entry.name.startswith("triton_")]
    assert fused and all(bool(entry.graph) == (mode == "reduce-overhead") for entry in fused)


# Two devices

TWO_RANKS = """
import time, torch.distributed as dist
from torch import nn

def work(rank):
{body}

def main(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{{__file__}}.store", rank=rank, world_size=2, device_id=rank)
    work(rank)
    dist.destroy_process_group()
    leave_at_once()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""


def two_ranks(body):
    return TWO_RANKS.format(body=body)


def test_collectives_move_bytes_and_wait_for_the_last_rank(in_new_process):
    body = """
    objects = [None, None]
    dist.all_gather_object(objects, "x" * (10 + 1000 * rank))
    assert objects == ["x" * 10, "x" * 1010]
    message = [{"from": rank}]
    dist.broadcast_object_list(message, src=1)
    assert message == [{"from": 1}]
    dist.scatter_object_list(message, ["first", "second"], src=0)
    dist.gather_object(message, objects if rank else None, dst=1)
    assert not rank or objects == [["first"], ["second"]]
    x = torch.full((1000,), rank + 1.0).cuda()
    dist.all_reduce(x, group=dist.new_group([0, 1]))
    assert x.cpu().eq(3).all()

    dist.barrier()
    with gpusim.record() as ledger:
        time.sleep(0.5 * rank)
        began = time.monotonic()
        dist.all_reduce(x)
        copy = x.clone()
        assert time.monotonic() - began < 0.2, "the host does not wait"
        assert copy.cpu().eq(6).all()
    [kernel] = [entry for entry in ledger.work if entry.name.startswith("nccl")]
    assert kernel.device == rank and (kernel.ms < 100 if rank else kernel.ms > 400), kernel
    """
    in_new_process(two_ranks(body), GPUSIM_DEVICES=2)


def test_ddp_and_fsdp(in_new_process):
    body = """
    from torch.distributed.fsdp import fully_shard

    cases = {nn.parallel.DistributedDataParallel: ["AllReduce"], fully_shard: ["AllGather", "ReduceScatter"]}
    for wrap, expected in cases.items():
        model = wrap(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).cuda())
        for _ in range(3):
            with gpusim.record() as ledger:
                model(torch.randn(8, 64, device="cuda")).sum().backward()
        names = [entry.name for entry in ledger.work if entry.name.startswith("nccl")]
        assert [name.split("_")[1] for name in names] == expected
    """
    in_new_process(two_ranks(body), GPUSIM_DEVICES=2)


def test_data_parallel(in_new_process):
    code = """
    model = torch.nn.DataParallel(torch.nn.Linear(64, 64).cuda())
    with gpusim.record() as ledger:
        model(torch.randn(8, 64).cuda()).sum().backward()
    print(sorted({entry.device for entry in ledger.work if "gemm" in entry.name}))
    """
    assert in_new_process(code, GPUSIM_DEVICES=2).strip() == "[0, 1]"


# Faults

COUNT_KERNELS = """
import time
for _ in range(2):
    with torch.profiler.profile() as profiler:
        for _ in range(100):
            gpusim.sleep_ms(0.01)
    print(sum("spin" in event.name for event in profiler.events()))
    time.sleep(0.2), torch.cuda.synchronize(), time.sleep(0.2)
"""


@pytest.mark.parametrize(
    ("setting", "value", "kernels"),
    [
        ("GPUSIM_CUPTI_UNAVAILABLE", 1, range(1)),
        ("GPUSIM_CUPTI_DROP_EVERY", 4, range(75, 76)),
        ("GPUSIM_CUPTI_MAX_RECORDS", 100, range(30, 51)),
        ("TEARDOWN_CUPTI", 1, range(100, 101)),
    ],
)
def test_cupti_faults(in_new_process, setting, value, kernels):
    counts = in_new_process(COUNT_KERNELS, **{setting: value}).split()
    assert [int(count) in kernels for count in counts] == [True, True], counts


def test_launches_stay_slow_after_profiling(in_new_process):
    code = """
    import timeit
    before = timeit.timeit(lambda: gpusim.sleep_ms(0.001), number=100)
    with torch.profiler.profile():
        pass
    after = timeit.timeit(lambda: gpusim.sleep_ms(0.001), number=100)
    assert before < 0.4 and after >= 0.5, (before, after)
    """
    in_new_process("torch.cuda.init()\n" + textwrap.dedent(code), GPUSIM_CUPTI_LAUNCH_US=5000)


def test_out_of_memory(in_new_process):
    code = """
    kept = torch.empty(60 << 20, dtype=torch.uint8, device="cuda")
    try:
        kept.clone()
    except torch.OutOfMemoryError as error:
        print(error)
    """
    assert "total capacity of 100.00 MiB" in in_new_process(code, GPUSIM_MEMORY_MB=100)


def test_a_forked_child_cannot_use_cuda():
    x = torch.ones(1, device="cuda")
    child = multiprocessing.get_context("fork").Process(target=x.exp)
    child.start()
    child.join(60)
    assert child.exitcode == 1


def test_hidden_devices(in_new_process):
    code = "print(torch.cuda.is_available(), torch.cuda.device_count())"
    assert in_new_process(code, CUDA_VISIBLE_DEVICES="").split() == ["False", "0"]
