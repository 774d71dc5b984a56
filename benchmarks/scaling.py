"""Whether the analysis stays linear: in events, modules, unrolled steps and ranks. All traces are real."""

import argparse
import gzip
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

import msgspec
import torch
from common import show
from msgspec.structs import replace
from report_speed import paired_ratio
from torch import nn

from lt_modprof import load, profile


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


def read(trace):
    return msgspec.json.decode(gzip.decompress(trace.read_bytes()))


def per_item(paths, counts, rounds):
    """For the small and the large, the seconds per item in each round.

    They take turns, so that a change in the machine's speed reaches both alike. The small one is loaded
    before and after the large one, and so is timed around the same moment.
    """

    def once(index):
        began = time.perf_counter()
        load(paths[index])
        return (time.perf_counter() - began) / counts[index]

    once(0)  # imports and caches
    turns = [(once(0), once(1), once(0)) for _ in range(rounds)]
    return [(before + after) / 2 for before, _, after in turns], [large for _, large, _ in turns]


def row(title, counts, small, large, unit):
    times = f"{median(small) / unit:.1f}, {median(large) / unit:.1f}"
    return [title, f"{counts[0]:,}, {counts[1]:,}", times, paired_ratio(large, small, digits=2)]


def events(scratch, rounds):
    pairs = {
        "Steps of 200 modules: 3, then 30": ((layers(200), 3), (layers(200), 30)),
        "Modules: 1,000, then 10,000": ((layers(1000), 1), (layers(10_000), 1)),
        "A cell unrolled 500, then 5,000 times": ((Unrolled(500), 1), (Unrolled(5000), 1)),
    }
    rows = []
    for title, pair in pairs.items():
        traces = [record(tempfile.mkdtemp(dir=scratch), *each) for each in pair]
        counts = [len(read(trace)["traceEvents"]) for trace in traces]
        rows.append(row(title, counts, *per_item(traces, counts, rounds), unit=1e-6))
    show(
        f"Ten times the events, median of {rounds} rounds",
        ["", "Events", "us per event", "Ratio (range)"],
        rows,
    )


def ranks(scratch, rounds):
    """One recorded window stands for every rank's."""
    trace = record(tempfile.mkdtemp(dir=scratch), layers(200), 3)
    one, document = load(trace), read(trace)

    def save_profile(stem, **run):
        replace(one, run=replace(one.run, **run)).save(f"{stem}.modprof.json.gz")

    def save_trace(stem, **run):
        document["modprof"]["run"] |= run
        Path(f"{stem}.pt.trace.json.gz").write_bytes(gzip.compress(msgspec.json.encode(document), 1))

    rows = []
    for title, save, counts in (("Saved profiles", save_profile, (25, 250)), ("Traces", save_trace, (2, 20))):
        folders = [Path(scratch, f"{title} {count}") for count in counts]
        for count, folder in zip(counts, folders, strict=True):
            for rank in range(count):
                (own := folder / f"step000001-rank{rank}").mkdir(parents=True)
                save(own / f"host_{rank}.1", rank=rank, world_size=count, expected_ranks=None)
        peaks = ", ".join(f"{peak_mib(*each):.0f}" for each in zip(folders, counts, strict=True))
        rows.append([*row(title, counts, *per_item(folders, counts, rounds), unit=1e-3), peaks])
    headers = ["", "Ranks", "ms per rank", "Ratio (range)", "Peak MiB"]
    show(f"Ten times the ranks of 200 modules, median of {rounds} rounds", headers, rows)


def peak_mib(folder, ranks):
    tracemalloc.start()
    merged = load(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(merged.ranks) == ranks
    return peak / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch_folder:
        events(scratch_folder, options.rounds)
        ranks(scratch_folder, options.rounds)
