"""How often a comparison raises a false alarm, and how often it names a planted slowdown.

Each trial records three windows of a real model: a baseline, an unchanged one, and one in which a module
that holds 5% or more of the step spins for an extra quarter of its time, in both phases.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch
from common import show
from torch import nn

from lt_modprof import diff, profile

SLOWDOWN, MIN_SHARE = 0.25, 0.05


def spin(ms):
    until = time.perf_counter() + ms / 1e3
    while time.perf_counter() < until:
        pass


class Delay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_ms, backward_ms):
        ctx.backward_ms = backward_ms
        spin(forward_ms)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        spin(ctx.backward_ms)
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


def plant(model, baseline, target):
    """Slow down every instance of a folded row. Returns the hooks."""
    hooks = []
    for row in baseline.modules:
        if row.group == target.name:
            extra = [SLOWDOWN * ms / row.calls for ms in (row.cpu.self_forward_ms, row.cpu.self_backward_ms)]

            def delay(module, inputs, output, extra=extra):
                if isinstance(output, tuple):
                    return Delay.apply(output[0], *extra), *output[1:]
                return Delay.apply(output, *extra)

            hooks.append(model.get_submodule(row.name).register_forward_hook(delay))
    return hooks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--active", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="save the profiles in this folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    choose = random.Random(0).choice
    model, batch = build_model(), torch.randn(8, 48, 4096)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    record(model, optimizer, batch, options)

    module_alarms = any_alarms = named = 0
    shares = []
    for trial in range(options.trials):
        baseline, unchanged = (record(model, optimizer, batch, options) for _ in range(2))
        step_ms = baseline.phases.total_ms
        target = choose([row for row in baseline.top(100) if row.cpu.self_ms >= MIN_SHARE * step_ms])
        shares.append(target.cpu.self_ms / step_ms)
        hooks = plant(model, baseline, target)
        slowed = record(model, optimizer, batch, options)
        for hook in hooks:
            hook.remove()

        alarms = diff(baseline, unchanged).regressions
        any_alarms += bool(alarms)
        module_alarms += any(change.module is not None for change in alarms)
        named += any(change.module == target.name for change in diff(baseline, slowed).regressions)
        if options.keep:
            for name, window in (
                ("baseline", baseline),
                ("unchanged", unchanged),
                (f"slowed-{target.name}", slowed),
            ):
                window.save(options.keep / f"{trial:03d}-{name}.json.gz")

    rows = [
        ["Unchanged comparisons with any alarm", f"{any_alarms} of {options.trials}"],
        ["... with an alarm that names a module", f"{module_alarms} of {options.trials}"],
        ["Planted slowdowns named", f"{named} of {options.trials}"],
        ["Share of the step held by the planted modules", f"{min(shares):.0%} to {max(shares):.0%}"],
    ]
    show(
        f"Alert noise: {len(baseline.modules)} modules, wait=1, warmup=2, active={options.active}",
        ["", ""],
        rows,
    )


if __name__ == "__main__":
    main()
