"""How often alerts at default settings are false, and how often they name a slowdown (docs/evidence.md).

record  writes windows of unchanged training to a folder
replay  feeds every recording in that folder to the monitor, as many runs
live    trains with the callback: 20 unchanged epochs, then two with one module slower

alert_replay.py describes a replay. The manual's rows were recorded with `--seed` 61 (simulated GPU),
101 (idle CPU) and 111 (beside a busy process), and each replayed with the next seed. The thresholds were
tuned on the models that are not in `HELD_OUT`, and the allowance for a CPU's slow spells on other
recordings of those that are.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import islice, product
from pathlib import Path

import lightning
import msgspec
import torch
from alert_models import HELD_OUT, MODELS, SIZES, Kernels, Overrun, loader
from alert_replay import EPOCHS, LARGE_SLOWDOWN, RECORDED_STEPS, RULE_PCT, SLOWDOWN, Jitter, replay, targets
from common import QUIET_TRAINER, show, silence_lightning

from lt_modprof import Alert, ModuleProfiler, profile
from lt_modprof.profiles.merging import without_details
from lt_modprof.profiles.schema import ProfileData

LENGTHS = ("fixed", "varying")
WARM_UP_STEPS = 100  # of a recording: a CPU's libraries prepare each new shape once
BATCHES_PER_EPOCH = 40


@contextlib.contextmanager
def machine(condition):
    """Unless it is idle, a busy process runs: on any core, or pinned to ours."""
    if condition == "same-core":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if condition != "idle" else None
    try:
        yield
    finally:
        if busy:
            busy.kill()


def record_windows(model, batches, count, warm_up=WARM_UP_STEPS):
    optimizer, batches, windows = torch.optim.SGD(model.parameters(), lr=1e-4), iter(batches), []

    def train(steps, after_step):
        for batch in islice(batches, steps):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            after_step()

    train(warm_up, lambda: None)
    period = 3 + RECORDED_STEPS
    schedule = {"wait": 1, "warmup": 2, "active": RECORDED_STEPS, "every_n_train_steps": period}
    with tempfile.TemporaryDirectory() as folder, profile(model, folder, keep_last=0, **schedule) as session:
        for _ in range(count):
            train(period, session.step)
            windows.append(without_details(session.last_profile))
    return windows


def record(options):
    options.folder.mkdir(parents=True, exist_ok=True)
    label = "gpu" if options.device == "cuda" else options.machine
    names = [*options.models, *(["kernels"] if options.device == "cuda" else [])]
    for number, (lengths, name) in enumerate(product(LENGTHS, names)):
        if not f"{label}.{lengths}.{name}".startswith(options.only):
            continue
        steady = Jitter(0, 0, 0, 0, 0)  # the replay adds it
        model = MODELS[name](SIZES[options.device][0]) if name in MODELS else Kernels(steady, 0)
        model.to(options.device)
        batches = loader(options.device, lengths == "varying", f"{options.seed} {label} {number}")
        windows = record_windows(model, batches, options.windows)
        (options.folder / f"{label}.{lengths}.{name}.json").write_bytes(msgspec.json.encode(windows))


def waiting_share(pool):
    """Of the recorded steps' time, what the training thread spent waiting for a core."""
    rows = [row for profile in pool for row in profile.step_rows if row.host]
    return f"{sum(r.host.queued_ms or 0 for r in rows) / sum(r.wall_ms for r in rows):.0%}" if rows else ""


def replay_all(options):
    rows = []
    for path in sorted(options.folder.glob(f"{options.only}*.json")):
        pool = msgspec.json.decode(path.read_bytes(), type=list[ProfileData])
        jitter = Jitter() if pool[0].device == "cuda" else None
        counts = replay(pool, options.runs, f"{options.seed} {path.stem}", jitter)
        rows.append(
            {
                **dict(zip(("Machine", "Lengths", "Model"), path.stem.split("."), strict=True)),
                "Windows": str(len(pool)),
                "Waiting": waiting_share(pool),
                "Disturbed": f"{counts['disturbed'] / (counts['windows'] + options.runs):.0%}",
                "Slowed share": ", ".join(f"{share:.0%}" for _, share in targets(pool)[:2]),
                "False alarm": str(counts["false alarm"]),
                "Metric above 0": str(counts["above 0"]),
                **{f"+{each - 1:.0%} named": str(counts[each]) for each in (SLOWDOWN, LARGE_SLOWDOWN)},
                "Not judged": f"{counts['not judged'] / counts['windows']:.0%}",
                "Confirming windows": f"{counts['confirming'] / options.runs:.1f}",
            }
        )
        print(*rows[-1].values(), sep=" | ", file=sys.stderr, flush=True)
    show(f"Of {options.runs} replayed runs of each kind", "keys", rows)


class Trained(lightning.LightningModule):
    def __init__(self, net, slowed):
        super().__init__()
        self.net, self.slowed = net, [slowed]  # in a list, since it may be a module of the net

    def on_train_epoch_start(self):
        self.slowed[0].factor = SLOWDOWN if self.current_epoch >= EPOCHS else 1.0

    def training_step(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def with_a_target(device, name, varying, seed):
    """A model, what slows its target down, and the names that the target goes by."""
    if device == "cuda":
        net = Kernels(Jitter(), seed)
        return net, net.target, {"target"}
    net = MODELS[name](SIZES[device][0])
    windows = record_windows(net, loader(device, varying, seed), 2, warm_up=10)
    parents = {row.parent for row in windows[0].modules}
    for group, _ in targets(windows):
        names = {row.name for row in windows[0].modules if row.group == group}
        modules = [net.get_submodule(name) for name in names]
        # The marks need one input, which has a gradient.
        if not names & (parents | {"embed", "stem"}) and not isinstance(
            modules[0], torch.nn.MultiheadAttention
        ):
            overrun = Overrun(modules)
            windows = record_windows(net, loader(device, varying, seed), 3, warm_up=10)
            rows = [row for each in windows for row in each.modules if row.name in names]
            recorded_ms = sum(sum(row.forward_by_step_ms + row.backward_by_step_ms) for row in rows)
            overrun.timed_share = overrun.timed_ms / recorded_ms
            return net, overrun, {group, *names}
    raise LookupError("no module holds enough of the step")


def live(options):
    rows = []
    for lengths in LENGTHS:
        counts = Counter()
        for number in range(options.runs):
            seed, events = f"{options.seed} live {lengths} {number}", []
            name = options.models[number % len(options.models)]
            net, slowed, names = with_a_target(options.device, name, lengths == "varying", seed)
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                profiler = ModuleProfiler(
                    folder, every_n_epochs=1, alerts=[Alert("*", increase_pct=RULE_PCT, action=events.append)]
                )
                length = {"max_epochs": EPOCHS + 2, "limit_train_batches": BATCHES_PER_EPOCH}
                trainer = lightning.Trainer(
                    accelerator=options.device, callbacks=[profiler], **QUIET_TRAINER | length
                )
                trainer.fit(Trained(net, slowed), loader(options.device, lengths == "varying", seed))
            counts["false alarm"] += any(event.epoch < EPOCHS for event in events)
            counts["named"] += any(
                e.epoch >= EPOCHS and e.module.removeprefix("net.") in names for e in events
            )
            print(
                lengths, sorted(names)[-1], [(each.epoch, each.message) for each in events], file=sys.stderr
            )
        rows.append([lengths, *(f"{counts[key]} of {options.runs}" for key in ("false alarm", "named"))])
    show(f"Live runs, {options.device}, {options.machine}", ["Lengths", "False alarm", "Named"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["record", "replay", "live"])
    parser.add_argument("--folder", type=Path, default=Path("build/alert-windows"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--machine", choices=["idle", "beside", "same-core"], default="idle")
    parser.add_argument(
        "--windows", type=int, default=100, help="to record, for each model and kind of lengths"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=HELD_OUT)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--only", default="", help="take only the recordings whose names begin with this")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    silence_lightning()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    with machine(options.machine):
        {"record": record, "replay": replay_all, "live": live}[options.command](options)


if __name__ == "__main__":
    main()
