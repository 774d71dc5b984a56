"""What it costs each rank to keep its history, and rank 0 to find a straggler in those of many.

A real step varies by far more, so the step here is one tiny backward pass, in a group of one rank. The
figures are CPU time. With `--device cuda` under tools/gpusim/run, the driver's own time is missing.
"""

import argparse
import time
from contextlib import ExitStack
from itertools import count
from statistics import median
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from common import show
from paired import device_name, in_turn

from lt_modprof.analysis.ranks.history_format import CYCLES, HEADER, pack_row
from lt_modprof.analysis.ranks.stragglers import find_straggler
from lt_modprof.capture import torch_internals
from lt_modprof.capture.gpu_stream import GpuStream
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.waits.collective_calls import follow_collectives
from lt_modprof.capture.waits.wait_timer import WaitTimer
from lt_modprof.recording.timing import rank_history
from lt_modprof.recording.timing.clock import StepClock

STEPS = 1024
STEP_S = 0.2  # by the clock that we give it. Quicker steps are timed more rarely
MODES = ("without", "every step", "in bursts")


def microseconds(mode, device, broadcasts):
    weight, flag = torch.ones((), requires_grad=True), torch.ones(1, device=device)
    ticks, calls, counted = count(), count(), torch_internals.collectives_so_far
    clock = StepClock(lambda: next(ticks) * STEP_S, GpuStream(device) if device.type == "cuda" else None)
    timer, history = WaitTimer(), None
    with ExitStack() as stack:
        if mode != "without":
            follow_collectives(stack.enter_context(Patches()), timer)
            stack.callback(timer.switch_off)
            # As if DDP had issued a collective in each backward pass.
            advancing = mock.patch.object(
                torch_internals, "collectives_so_far", lambda g: counted(g) + next(calls)
            )
            stack.enter_context(advancing)
            first = 2 * STEPS if mode == "every step" else rank_history.BURST
            stack.enter_context(mock.patch.object(rank_history, "FIRST_BURST", first))
            stack.enter_context(mock.patch.object(rank_history, "_SHORTEST_PERIOD_MS", 0))
            history = rank_history.RankHistory(clock, timer, 2)
        clock.start()
        began = time.thread_time()
        for number in range(STEPS):
            if broadcasts:
                dist.broadcast(flag, 0)
            (weight * 2).backward()
            clock.lap(number)
            if history:
                history.step_ended(number)
        took = time.thread_time() - began
    if history and len(history.packed()) < 1000:
        raise SystemExit("no steps were timed")
    return took / STEPS * 1e6


def finding_ms(ranks):
    waits = np.random.default_rng(0).normal(0.02, 0.001, (ranks, CYCLES))
    waits[1] -= 0.01
    histories = {
        rank: HEADER.pack(ranks)
        + b"".join(pack_row(n, 1, n, 1e3 + n, [0.1, 0, 0, wait, 0, 0, 0]) for n, wait in enumerate(row))
        for rank, row in enumerate(waits)
    }
    took = []
    for _ in range(9):
        began = time.thread_time()
        assert find_straggler(histories).rank == 1
        took.append(time.thread_time() - began)
    return median(took) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    device = torch.device(options.device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    rows = []
    for name, broadcasts in (("DDP", False), ("DDP and a broadcast, as under Lightning", True)):
        rounds = [
            {mode: microseconds(mode, device, broadcasts) for mode in in_turn(list(MODES), n)}
            for n in range(options.rounds)
        ]
        added = [median(each[mode] - each["without"] for each in rounds) for mode in MODES[1:]]
        rows.append([name, *(f"{each:.1f} us" for each in added)])
    show(
        f"Added to a step on {device_name(options.device)}", ["Waits", "A timed step", "The mean step"], rows
    )
    sizes = 8, 64, 1024
    show("Finding a straggler", ["Ranks", "Takes"], [[each, f"{finding_ms(each):.1f} ms"] for each in sizes])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
