"""Whether the analysis stays linear: in events, modules, unrolled steps and ranks. All traces are real."""

import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

import torch
from common import show
from msgspec.structs import replace
from torch import nn

from lt_modprof import load, profile
from lt_modprof.trace import content, document


class Unrolled(nn.Module):
    def __init__(self, times):
        super().__init__()
        self.cell, self.times = nn.RNNCell(4, 4), times

    def forward(self, x):
        state = x
        for _ in range(self.times):
            state = self.cell(x, state)
        return state


def layers(count):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


def record(folder, model, active=1):
    with profile(model, folder, wait=1, warmup=0, active=active) as session:
        for _ in range(1 + active):
            model(torch.ones(2, 4)).sum().backward()
            session.step()
    (trace,) = Path(folder).glob("*/*.pt.trace.json.gz")
    return trace


def seconds_to_load(paths, rounds=5):
    """Taken in turn, so that a change in the machine's speed reaches all alike."""

    def once(path):
        began = time.perf_counter()
        load(path)
        return time.perf_counter() - began

    return [
        median(times) for times in zip(*([once(path) for path in paths] for _ in range(rounds)), strict=True)
    ]


def events(scratch):
    pairs = {
        "Steps of 200 modules: 3, then 30": ((layers(200), 3), (layers(200), 30)),
        "Modules: 1,000, then 10,000": ((layers(1000), 1), (layers(10_000), 1)),
        "A cell unrolled 500, then 5,000 times": ((Unrolled(500), 1), (Unrolled(5000), 1)),
    }
    rows = []
    for title, pair in pairs.items():
        traces = [record(tempfile.mkdtemp(dir=scratch), *each) for each in pair]
        counts = [len(document.decode(content.read(str(trace)))[0].events) for trace in traces]
        small, large = (
            seconds / count * 1e6 for seconds, count in zip(seconds_to_load(traces), counts, strict=True)
        )
        rows.append(
            [title, f"{counts[0]:,}, {counts[1]:,}", f"{small:.1f}, {large:.1f}", f"{large / small:.2f}x"]
        )
    show("Ten times the events", ["", "Events", "us per event", "Ratio"], rows)


def ranks(scratch):
    one = load(record(tempfile.mkdtemp(dir=scratch), layers(200), 3))
    folders = {count: Path(scratch, f"{count} ranks") for count in (1, 32, 256)}
    for count, folder in folders.items():
        for rank in range(count):
            ranked = replace(one, run=replace(one.run, rank=rank, world_size=count, expected_ranks=None))
            ranked.save(folder / f"step000001-rank{rank}/host_{rank}.1.modprof.json.gz")
    rows = []
    for (count, folder), seconds in zip(folders.items(), seconds_to_load(folders.values()), strict=True):
        tracemalloc.start()
        load(folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append(
            [str(count), f"{seconds:.2f} s", f"{seconds / count * 1e3:.1f} ms", f"{peak / 2**20:.0f} MiB"]
        )
    show("Merging saved profiles of 200 modules", ["Ranks", "Time", "Per rank", "Peak memory"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch_folder:
        events(scratch_folder)
        ranks(scratch_folder)
