"""How often a comparison raises a false alarm, and how often it names a planted slowdown.

Each trial records two windows of a real model: an unchanged one, and one in which a module that holds 5% or
more of the step spins for an extra quarter of the time it has just taken, in both phases. Both are compared
with the three unchanged windows before, as alerts do, and with the last of them alone, as `diff` does.
"""

import argparse
import random
import tempfile
import time
from collections import Counter

import torch
from common import show
from torch import nn

from lt_modprof import profile
from lt_modprof.recording.monitor import BASELINE_WINDOWS
from lt_modprof.regression.changes import Changes

SLOWDOWN, MIN_SHARE = 0.25, 0.05


class Stopwatch:
    def start(self):
        self.began = time.perf_counter()

    def overrun(self):
        now = time.perf_counter()
        until = now + SLOWDOWN * (now - self.began)
        while time.perf_counter() < until:
            pass


class Mark(torch.autograd.Function):
    """Calls one function on the way forward and another on the way back."""

    @staticmethod
    def forward(ctx, x, on_forward, on_backward):
        ctx.on_backward = on_backward
        on_forward()
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        ctx.on_backward()
        return gradient, None, None


def build_model():
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    return nn.Sequential(nn.Linear(4096, 64), encoder, nn.Linear(64, 2048))


def record(model, optimizer, batch, options):
    schedule = {"wait": 1, "warmup": 2, "active": options.active}
    with tempfile.TemporaryDirectory() as folder, profile(model, folder, keep_last=0, **schedule) as session:
        for _ in range(sum(schedule.values())):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            session.step()
    return session.last_profile


def plant(module):
    """Returns the hooks."""
    watch = Stopwatch()

    def before(module, inputs):
        return (Mark.apply(inputs[0], watch.start, watch.overrun),) * len(inputs)  # attention takes it thrice

    def after(module, inputs, output):
        if isinstance(output, tuple):
            return Mark.apply(output[0], watch.overrun, watch.start), *output[1:]
        return Mark.apply(output, watch.overrun, watch.start)

    return [module.register_forward_pre_hook(before), module.register_forward_hook(after)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--active", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    choose = random.Random(0).choice
    model, batch = build_model(), torch.randn(8, 48, 4096)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch.requires_grad_()  # so that the first module's backward reaches its mark
    history = [record(model, optimizer, batch, options) for _ in range(1 + BASELINE_WINDOWS)]

    tallies = {BASELINE_WINDOWS: Counter(), 1: Counter()}
    shares, paces = [], []
    for _ in range(options.trials):
        last = history[-1]
        target = choose([row for row in last.top(100) if row.cpu.self_ms >= MIN_SHARE * last.phases.total_ms])
        shares.append(target.cpu.self_ms / last.phases.total_ms)
        instances = [model.get_submodule(row.name) for row in last.modules if row.group == target.name]
        hooks = [hook for module in instances for hook in plant(module)]
        slowed = record(model, optimizer, batch, options)
        for hook in hooks:
            hook.remove()
        unchanged = record(model, optimizer, batch, options)
        paces.append(unchanged.totals.wall_ms)
        for windows, tally in tallies.items():
            quiet = Changes(history[-windows:], [unchanged])
            tally["false"] += bool(quiet.modules or any(change.significant for change in quiet.step))
            culprits = Changes(history[-windows:], [slowed]).culprits()
            tally["named"] += any(change.module == target.name for change in culprits)
        history = [*history[1:], unchanged]

    rows = [
        [str(windows), *(f"{tally[key]} of {options.trials}" for key in ("false", "named"))]
        for windows, tally in tallies.items()
    ]
    title = f"Alert noise: {len(last.modules)} modules, wait=1, warmup=2, active={options.active}"
    show(title, ["Baseline windows", "False alarms", "Planted slowdowns named"], rows)
    print(f"\nThe planted modules held {min(shares):.0%} to {max(shares):.0%} of the step.")
    print(f"Unchanged steps took {min(paces):.0f} to {max(paces):.0f} ms.")


if __name__ == "__main__":
    main()
