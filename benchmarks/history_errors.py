"""How often `lt-modprof history` places a slowdown at the right run, and how often it sees a false change.

It replays the windows that `alert_noise.py record` has written, each as a run of its own (docs/evidence.md).
`make bench-history` makes the GPU's rows. For the CPU's, record on a CPU, and pass
`--seed 134 --slowdown 1.25 --histories 50`. Those runs are windows of one process, and histories overlap.
"""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path

import msgspec
from alert_replay import ACTIVE, Jitter, rescaled, targets
from common import show
from msgspec.structs import replace

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.regression.history.build import history_of
from lt_modprof.regression.history.run_sample import RunSampler
from lt_modprof.regression.history.stored_runs import ReadWindow, StoredRun

SLOWDOWN, CREEP = 1.1, 1.02


def jittered(profile, generator, jitter, slow):
    """A window of some of its steps. `slow` has factors by folded module."""
    first = generator.randrange(profile.steps - ACTIVE + 1)
    steps = range(first, first + ACTIVE)

    def noise(deviation):
        return generator.lognormvariate(0, deviation)

    of_window = noise(jitter.window)
    shared = {step: of_window * noise(jitter.step) for step in steps}
    lasting = {row.group: noise(jitter.module_in_window) for row in profile.modules}

    def factor(row, phase, step):
        hiccup = 2 if generator.random() < jitter.doubled else 1
        return (
            slow.get(row.group, 1) * shared[step] * lasting[row.group] * noise(jitter.module_in_step) * hiccup
        )

    return rescaled(profile, steps, factor)


def without_the_host(profile):
    """The simulator's host times are those of the recording machine, whose load does change for a while."""
    rows = (replace(row, wall_ms=row.phases.total_ms, data_wait_ms=None) for row in profile.step_rows)
    return replace(profile, step_rows=tuple(rows))


def history(pool, generator, options, slow_in_run):
    """A CPU's windows come in their order, so that slow spells last as they did."""
    on_gpu = pool[0].device == "cuda"
    jitter = Jitter() if on_gpu else Jitter(0, 0, 0, 0, 0)
    sampler, runs = RunSampler(), []
    place = generator.randrange(len(pool) if on_gpu else len(pool) - options.runs * options.windows + 1)
    for number in range(options.runs):
        windows = []
        for _ in range(options.windows):
            profile = jittered(pool[place % len(pool)], generator, jitter, slow_in_run(number))
            windows.append(ReadWindow(profile, str(number), number, lambda profile=profile: profile))
            place += 1
        runs.append(sampler.sample(StoredRun(str(number), windows)))
    return history_of(runs, top_k=1).changes


def count_errors(pool, seed, options):
    counts, smallest = Counter(), targets(pool)[:2]
    groups = {row.name: row.group for profile in pool for row in profile.modules}
    for number in range(options.histories):
        generator = random.Random(f"{seed} {number}")
        target, _ = smallest[number % len(smallest)]
        first_slow = generator.randrange(1, options.runs)

        def of_target(changes, target=target):
            return [each for each in changes if groups.get(each.module, each.module) == target]

        unchanged = history(pool, generator, options, lambda run: {})
        counts["False change"] += bool(unchanged)
        factors = [options.slowdown if run >= first_slow else 1 for run in range(options.runs)]
        slowed = history(pool, generator, options, lambda run, t=target, f=factors: {t: f[run]})
        named = of_target(slowed)
        is_placed = bool(named) and all((each.run, each.until) == (str(first_slow), None) for each in named)
        counts["Placed"] += is_placed
        counts["Named"] += bool(named)
        counts["Other run too"] += is_placed and len({each.run for each in slowed}) > 1
        crept = history(pool, generator, options, lambda run, t=target: {t: CREEP**run})
        counts["Creep"] += any(each.until for each in of_target(crept))
        if options.verbose and (unchanged or not is_placed or len(slowed) > 1):
            seen = [[(each.run, each.until, str(each)) for each in side] for side in (unchanged, slowed)]
            print(target, first_slow, *seen, file=sys.stderr)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/alert-windows"))
    parser.add_argument("--only", default="*", help="a glob for the recordings' names")
    parser.add_argument("--histories", type=int, default=100)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--windows", type=int, default=1, help="in each run")
    parser.add_argument("--slowdown", type=float, default=SLOWDOWN)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print each error")
    options = parser.parse_args()
    rows = []
    for path in sorted(options.folder.glob(f"{options.only}.json")):
        pool = msgspec.json.decode(path.read_bytes(), type=list[ProfileData])
        if pool[0].device == "cuda":
            pool = list(map(without_the_host, pool))
        counts = count_errors(pool, f"{options.seed} {path.stem}", options)
        row = dict(zip(("Machine", "Lengths", "Model"), path.stem.split("."), strict=True))
        row["Slowed share"] = ", ".join(f"{share:.0%}" for _, share in targets(pool)[:2])
        rows.append(row | {name: str(count) for name, count in counts.items()})
        print(*rows[-1].values(), sep=" | ", file=sys.stderr, flush=True)
    show(f"Of {options.histories} histories of each kind, of {options.runs} runs", "keys", rows)


if __name__ == "__main__":
    main()
