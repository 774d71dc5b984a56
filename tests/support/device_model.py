"""Runs a step's program on a model of a host and a GPU, and gives the trace and the true step time.

So a test can run a program with a mistake and without it, and compare the difference with a promised gain.
Times are in ms. Unlike the product's replay, this knows what each call waits for.
"""

from contextlib import contextmanager

from builder import TraceBuilder, module_tree

from lt_modprof.trace import metadata, names

LAUNCH, LATENCY, QUEUE_DEPTH = 0.004, 0.002, 1024
COMPUTE, SIDE = 7, 8
HALF_GEMM = "ampere_bf16_s16816gemm_bf16_128x128"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<c10::BFloat16>>"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


class Device:
    """`event_cost` is what recording adds to the host's time for each event."""

    def __init__(self, event_cost=0.0):
        self.trace, self.event_cost = TraceBuilder(), event_cost
        self.now, self.free, self.ends, self.modules = 0.0, {COMPUTE: 0.0, SIDE: 0.0}, [], set()

    def work(self, ms):
        self.now += ms

    @contextmanager
    def range(self, name, category="user_annotation"):
        start = self.now
        self.now += self.event_cost
        yield
        self.now += 0.001
        self.trace.event(category, name, start, self.now)

    def op(self, name):
        return self.range(name, "cpu_op")

    def module(self, path):
        self.modules.add(path)
        return self.range(names.module_range(path))

    def call(self, name, ms=LAUNCH, until=0.0, **args):
        self.now += self.event_cost + 0.001
        start, self.now = self.now, max(self.now, until) + ms
        self.trace.event("cuda_runtime", name, start, self.now, **args)

    def launch(self, ms, name=HALF_GEMM, stream=COMPUTE, call="cudaLaunchKernel"):
        correlation = len(self.ends) + 1
        has_room = self.ends[-QUEUE_DEPTH] if len(self.ends) >= QUEUE_DEPTH else 0.0
        self.call(call, until=has_room, correlation=correlation)
        start = max(self.now + LATENCY, self.free[stream])
        self.free[stream] = start + ms
        self.ends.append(start + ms)
        self.trace.event("kernel", name, start, start + ms, thread=stream, pid=0, correlation=correlation)

    def kernel(self, ms, name=HALF_GEMM, op="aten::mm", host_ms=0.0):
        with self.op(op):
            self.work(host_ms)
            self.launch(ms, name)

    def sync(self, call="cudaStreamSynchronize"):
        self.call(call, until=self.free[COMPUTE])

    def item(self, op="aten::item", copy="Memcpy DtoH (Device -> Pinned)"):
        with self.op(op):
            self.launch(0.002, copy, call="cudaMemcpyAsync")
            self.sync()

    def all_reduce(self, ms, host_ms=0.0):
        self.free[SIDE] = max(self.free.values())
        with self.op("c10d::allreduce_"):
            self.work(host_ms)
            self.launch(ms, ALL_REDUCE, SIDE)

    def join(self):
        """The compute stream waits for the other."""
        self.free[COMPUTE] = max(self.free.values())

    def fetch(self, ms, loader="_SingleProcessDataLoaderIter"):
        with self.range(f"enumerate(DataLoader)#{loader}.__next__"):
            self.work(ms)


def step_ms(program, steps=6):
    """Without a profiler, once the host has whatever lead it can get."""
    device, ends = Device(), []
    for _ in range(steps + 2):
        program(device)
        ends.append(max(device.now, *device.free.values()))
    return (ends[-1] - ends[1]) / steps


def record(program, steps=3, event_cost=0.0, **run):
    """A window of ours, after one step that is not recorded."""
    device = Device(event_cost)
    program(device)
    device.trace.events.clear()
    lag_ms = max(max(device.free.values()) - device.now, 0.0)
    for _ in range(steps):
        start = device.now
        program(device)
        device.work(0.001)
        device.trace.step(start, device.now)
    device.call("cudaDeviceSynchronize", until=max(device.free.values()))
    device.trace.describe(module_tree(sorted(device.modules)), torch_version="2.14", gpu_in_use=True, **run)
    device.trace.header[metadata.KEY]["gpu_lag_ms"] = lag_ms
    return device.trace
