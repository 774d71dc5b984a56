"""Builds small traces from explicit times, so that expected values can be checked by eye.

All times are in ms.
"""

import itertools
import json

from lt_modprof import load
from lt_modprof.profiles.schema import Run
from lt_modprof.trace import metadata, names

MAIN, AUTOGRAD = 1, 2


class TraceBuilder:
    def __init__(self):
        self.events = []
        self.header = {"schemaVersion": 1}
        self._ids = itertools.count(1)

    def event(self, category, name, start, end, thread=MAIN, pid=100, **args):
        times = {"ts": round(1000 + start * 1000, 3), "dur": round((end - start) * 1000, 3)}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": thread, **times, "args": args}
        )

    def range(self, name, start, end, thread=MAIN):
        self.event("user_annotation", name, start, end, thread)

    def step(self, start, end):
        self.range(f"ProfilerStep#{sum('ProfilerStep' in e['name'] for e in self.events)}", start, end)

    def module(self, path, start, end, thread=MAIN):
        self.range(names.module_range(path), start, end, thread)

    def op(self, name, start, end, thread=MAIN, sequence=None, kernel=None, **args):
        """With `kernel=(start, end)`, the operator also launches one."""
        if sequence is not None:
            args |= {"Sequence number": sequence, "Fwd thread id": 0}
        self.event("cpu_op", name, start, end, thread, **args, **{"External id": next(self._ids)})
        if kernel:
            self.launch(start, (start + end) / 2, kernel, thread)

    def node(self, name, start, end, sequence=None, thread=MAIN, forward_thread=1, kernel=None):
        args = {} if sequence is None else {"Sequence number": sequence, "Fwd thread id": forward_thread}
        self.event(
            "cpu_op", names.NODE_PREFIX + name, start, end, thread, **args, **{"External id": next(self._ids)}
        )
        self.event("cpu_op", name, start, end, thread, **args, **{"External id": next(self._ids)})
        if kernel:
            self.launch(start, (start + end) / 2, kernel, thread)

    def launch(self, start, end, kernel, thread=MAIN, call="cudaLaunchKernel", name="kernel"):
        correlation = next(self._ids)
        self.event("cuda_runtime", call, start, end, thread, correlation=correlation)
        if kernel:
            self.event("kernel", name, *kernel, thread=7, pid=0, correlation=correlation)

    def describe(
        self, modules=(), weights=None, workers=(), compiled=None, recompiles=None, inputs=(), **run
    ):
        """Make it one of our own traces. `modules` holds ModuleInfo rows, parents first."""
        steps = sum("ProfilerStep" in event["name"] for event in self.events)
        described = metadata.Metadata(
            run=Run(**run),
            step_weights=tuple(weights or [1 / steps] * steps),
            modules=tuple(modules),
            workers=tuple(workers),
            compiled=compiled,
            recompiles=recompiles,
            input_elements=tuple(inputs),
        )
        self.header[metadata.KEY] = json.loads(metadata.encode(described))

    def text(self):
        return json.dumps({**self.header, "traceEvents": self.events}, indent=1, ensure_ascii=False)

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text(), encoding="utf-8")
        return path

    def load(self, folder):
        return load(self.save(folder / "built.json"))


def module_tree(paths, signature=lambda path: "equal"):
    """ModuleInfo rows for some paths and all their ancestors."""
    infos = {"": metadata.ModuleInfo("", "Net", None, "root", 1)}
    for path in paths:
        parts = path.split(".")
        for depth in range(1, len(parts) + 1):
            name, parent = ".".join(parts[:depth]), ".".join(parts[: depth - 1])
            infos.setdefault(name, metadata.ModuleInfo(name, "Layer", parent, signature(name), 1))
    return list(infos.values())


def with_own_classes(trace):
    """Its modules no longer run the same code."""
    for info in trace.header[metadata.KEY]["modules"]:
        info[1] += info[0]
    return trace


def training_trace(steps, gpu=True, data_wait=0.0, communication=0.0, **run):
    """A trace in which each module takes the given time.

    `steps` holds one `{path: (forward, backward)}` for each step. The host stays in an operator for as
    long as its kernel runs, so CPU and GPU times are equal.
    """
    trace = TraceBuilder()
    now, sequence = 0.0, itertools.count()

    def take(duration):
        nonlocal now
        now += duration
        return now - duration, now

    for times in steps:
        begin = now
        if data_wait:
            trace.range(names.FETCH_RANGE, *take(data_wait))
        numbers = {path: next(sequence) for path in times}
        forward_begin = now
        for path, (forward, _) in times.items():
            span = take(forward)
            trace.module(path, *span)
            trace.op("aten::mm", *span, sequence=numbers[path], kernel=span if gpu else None)
        trace.module("", forward_begin, take(0.001)[1])
        for path, (_, backward) in reversed(times.items()):
            span = take(backward)
            trace.node("MmBackward0", *span, numbers[path], kernel=span if gpu else None)
        if communication:
            span = take(communication)
            trace.op("c10d::allreduce_", *span)
            if gpu:
                trace.launch(span[0], span[0] + 0.001, span, name="ncclDevKernel_AllReduce")
        trace.step(begin, now)
    trace.describe(module_tree(path for times in steps for path in times), **run)
    return trace
