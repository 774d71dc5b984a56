"""What a large job's heartbeats cost rank 0 and the store (docs/performance.md).

Rank 0 is a whole session on fakes, with a real c10d TCPStore. The other ranks live in a second process, and
make the calls of the product's own Channel, Relay and Agreement. At the end one of them hangs.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from common import show
from msgspec.structs import replace
from torch.distributed import TCPStore

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from fake_machine import FakeRun

from lt_modprof.analysis.ranks.history_format import CYCLES, HEADER, WAIT_SLOTS, pack_row
from lt_modprof.recording.distributed.agreement import Agreement
from lt_modprof.recording.distributed.ranks import Channel, Rank
from lt_modprof.recording.live import heartbeat
from lt_modprof.recording.live.beat import Beat
from lt_modprof.recording.live.relay import Relay
from lt_modprof.recording.pipeline.background import Background
from lt_modprof.storage import job_files

SLOW_RANK, STUCK_RANK = 7, 3
STEP_S = 0.1


class MeteredStore:
    def __init__(self, port, meter):
        self.store, self.meter = TCPStore("127.0.0.1", port, wait_for_workers=False), meter

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.store, name)(*arguments)
            self.meter["calls"] += 1
            self.meter["bytes"] += size_of([arguments, result])
            return result

        return call


def size_of(value):
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, bytes | str) else 8


def history(rank, world_size):
    wait_s = 0.001 + 0.015 * (rank != SLOW_RANK)
    times = [STEP_S, 0.001, 0.0, wait_s, *[0.0] * (WAIT_SLOTS - 1)]
    return HEADER.pack(world_size) + b"".join(pack_row(step, 1, 1, 64.0, times) for step in range(CYCLES))


def other_ranks(port, world_size, phase, totals):
    meter, background = Counter(), Background()
    ranks = [Rank(number, world_size, lambda: MeteredStore(port, meter)) for number in range(1, world_size)]
    channels = [Channel(rank, "train", "", background) for rank in ranks]
    for channel in channels:
        channel.folder()
        Agreement(channel, background, lambda: 0)
    relays = {channel.rank.number: Relay(channel) for channel in channels}
    histories = {rank: history(rank, world_size) for rank in relays}
    for count in range(1, sys.maxsize):
        time.sleep(heartbeat.BEAT_S - time.time() % heartbeat.BEAT_S)
        has_history = heartbeat.history_turn(world_size, heartbeat.BEAT_S) == 0
        for rank, relay in relays.items():
            beat = Beat(
                rank, "running", count, 100.0, 1.0, 640.0, 6e5, 2**36, 2**33, "node-0123", 0, "training"
            )
            beat = replace(
                beat, count=count, patience_s=10.0, collectives={"0": 10**6, str(1 + rank // 8): 10**6}
            )
            place = None
            if phase.value:
                issued = {"0": 10**6 + (rank != STUCK_RANK)}
                beat = replace(beat, step=0, since_step_s=20.0, is_overdue=True, collectives=issued)
                place = replace(beat, stack=("torch/nn/parallel/distributed.py:1890 in forward",) * 24)
            if relay.is_open():
                relay.send(beat, histories[rank] if has_history else None, place)
                relay.has_lease(count)
        totals[:] = meter["calls"], meter["bytes"], time.monotonic()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=64)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # each connection would warn of its host's name
    # The server is in a process of its own, so that rank 0's CPU time is ours alone.
    context = multiprocessing.get_context("spawn")
    port, phase, totals = context.Value("i"), context.Value("i"), context.Array("d", 3)
    server = context.Process(target=serve, args=(port,), daemon=True)
    server.start()
    while not port.value:
        time.sleep(0.1)
    others = context.Process(target=other_ranks, args=(port.value, options.ranks, phase, totals), daemon=True)
    meter = Counter()
    with tempfile.TemporaryDirectory() as folder:
        rank = Rank(0, options.ranks, lambda: MeteredStore(port.value, meter))
        run = FakeRun(folder, [10**9], {"wait": 10**8}, rank=rank, collectives=[("0", 10**7)])
        batches = run.batches()
        others.start()

        def train_until(condition):
            while not condition(job_files.find_jobs(folder)[0][1] if job_files.jobs_in(folder) else None):
                next(batches)
                time.sleep(1)

        train_until(lambda status: status and status.straggler and len(status.ranks) == options.ranks)
        before = [*totals], meter.copy(), time.process_time() - time.thread_time(), cpu_seconds(server.pid)
        until = time.monotonic() + options.seconds
        while time.monotonic() < until:
            next(batches)
            time.sleep(STEP_S)
        calls, sent, elapsed_s = (now - then for now, then in zip(totals, before[0], strict=True))
        own, seconds = meter - before[1], options.seconds
        rows = [
            [
                "Rank 0's threads",
                f"{(time.process_time() - time.thread_time() - before[2]) / seconds:.2%} of a core",
            ],
            [
                "Rank 0's calls",
                f"{own['calls'] / seconds:.1f} a second, {own['bytes'] / seconds / 1e3:.0f} kB/s",
            ],
            [
                "All other ranks' calls",
                f"{calls / elapsed_s:,.0f} a second, {sent / elapsed_s / 1e3:.0f} kB/s",
            ],
            ["The store's server", f"{(cpu_seconds(server.pid) - before[3]) / seconds:.1%} of a core"],
        ]
        phase.value = 1
        train_until(lambda status: status.stalls)
        status = job_files.find_jobs(folder)[0][1]
        rows.append(
            [
                "Status file",
                f"{sum(each.stat().st_size for each in Path(folder).glob('.*.status')) / 1e3:.0f} kB",
            ]
        )
        rows.append(["Straggler", f"rank {status.straggler.rank} (planted: {SLOW_RANK})"])
        rows.append(["Hang", f"rank {status.stalls[0].rank} (planted: {STUCK_RANK})"])
        others.kill()
        run.session.close(hurried=True)
    show(f"{options.ranks:,} ranks", ["What", "Measured"], rows)


def serve(port):
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port.value = store.port
    time.sleep(3600)


def cpu_seconds(process):
    return (
        sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{process}/task").glob("*/schedstat"))
        / 1e9
    )


if __name__ == "__main__":
    main()
