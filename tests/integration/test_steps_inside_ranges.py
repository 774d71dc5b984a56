"""Real traces of steps that end inside the user's ranges, and of several models under a root never called."""

import time

import pytest
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint
from training import WIDTH, blocks, owners_of, rows

from lt_modprof import profile


def adds_up(result):
    phases = result.phases
    rest = phases.optimizer_ms + phases.communication_ms + phases.data_ms + phases.remainder_ms
    return sum(row.cpu.self_ms for row in result.modules) + rest == pytest.approx(phases.total_ms, abs=1e-3)


def phases_of(result, name):
    return {row.phase for row in result.operators if row.name == name}


def test_steps_that_end_inside_the_users_ranges(tmp_path):
    model = blocks()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with profile(model, tmp_path, wait=1, warmup=1, active=3) as p, record_function("all of it"):
        for _ in range(7):
            with record_function("train_step"):
                time.sleep(0.01)
                loss = model(torch.randn(4, WIDTH)).square().mean()
                loss.backward()
                with record_function("optimizer"):
                    optimizer.step()
                    p.step()
                    loss.detach().cumsum(0)
    result = p.last_profile
    ranges = {row.name: row for row in result.ranges}
    assert adds_up(result) and rows(result)["0.fc"].calls == 1
    assert owners_of(result, "AddmmBackward0") == {"0.fc", "1.fc"}
    assert phases_of(result, "aten::cumsum") == phases_of(result, "aten::randn") == {"other"}
    assert {name: row.calls for name, row in ranges.items()} == {"train_step": 1, "optimizer": 1}
    assert 10 <= ranges["train_step"].cpu_ms <= result.totals.wall_ms
    assert result.phases.optimizer_ms <= ranges["optimizer"].cpu_ms <= result.totals.wall_ms - 10
    (after,) = [row for row in result.operators if row.name == "aten::cumsum"]
    assert (after.calls, after.ranges) == (1, ((None, "train_step"), (None, "optimizer")))
    assert result.totals.before_forward.ms >= 10


def test_a_root_that_only_holds_the_models_owns_nothing(tmp_path):
    generator, critic = blocks(), blocks(1)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (critic, generator)]
    with profile(nn.ModuleDict({"generator": generator, "critic": critic}), tmp_path, wait=1) as p:
        for _ in range(8):
            fake = checkpoint(lambda z: generator(z).sin(), torch.randn(4, WIDTH), use_reentrant=False)
            for optimizer, sample in zip(optimizers, (fake.detach(), fake), strict=True):
                optimizer.zero_grad()
                critic(sample).mean().backward()
                optimizer.step()
            p.step()
    result = p.last_profile
    root, generator, critic = (rows(result)[name] for name in ("", "generator", "critic"))
    assert adds_up(result) and (root.cpu.self_ms, generator.calls, critic.calls) == (0, 1, 2)
    assert root.cpu.total_ms == pytest.approx(generator.cpu.total_ms + critic.cpu.total_ms, abs=1e-4)
    assert owners_of(result, "AddmmBackward0") == {"generator.0.fc", "generator.1.fc", "critic.0.fc"}
    assert "(root)" not in str(result) and not [key for key in result.metrics() if "_root" in key]
