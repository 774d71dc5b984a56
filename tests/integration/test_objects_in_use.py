"""The user's optimizers and profilers are known from their use, also those from before the run."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from training import blocks, loader, rows

from lt_modprof import profile


def adams_bytes(folder, net, step):
    with profile(net, folder, wait=1, warmup=0, active=1, profile_memory=True) as session:
        for batch in loader(2):
            net(batch).sum().backward()
            step()
            session.step()
    return rows(session.last_profile)["0.fc"].optimizer_bytes


def test_an_optimizer_that_only_steps_is_found_and_not_kept(tmp_path):
    torch.compiler.reset()
    net = blocks()
    optimizer = torch.optim.Adam(net.parameters())
    assert adams_bytes(tmp_path, net, optimizer.step) == 2 * 288 + 2 * 4
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_compiled_optimizer_is_found_and_never_compiled_again(tmp_path, steps_before):
    torch.compiler.reset()
    net = blocks()
    optimizer = torch.optim.Adam(net.parameters())
    compiled = torch.compile(optimizer.step, backend="eager")

    def step():
        compiled()
        optimizer.zero_grad()

    def train(steps):
        for batch in loader(steps):
            net(batch).sum().backward()
            step()

    with torch._dynamo.config.patch(error_on_recompile=True):
        train(steps_before)
        assert adams_bytes(tmp_path, net, step) == 2 * 288 + 2 * 4
        train(2)


PROFILERS_FROM_BEFORE = """
import sys, torch, lt_modprof

model = torch.nn.Linear(2, 2)

def our_steps():
    with lt_modprof.profile(model, sys.argv[1], wait=1, warmup=1, active=2) as session:
        for _ in range(4):
            model(torch.ones(2)).sum().backward()
            session.step()
    return session.last_profile and session.last_profile.steps

def tanh_calls(profiler):
    return sum(event.name == "aten::tanh" for event in profiler.events())

def warming_up():
    return torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1))

stopped = torch.profiler.profile()
stopped.start()
stopped.stop()
assert our_steps() == 2

with warming_up() as never_stepped:
    our_steps()
assert tanh_calls(never_stepped) == 0

with warming_up() as stepped_afterwards:
    our_steps()
    stepped_afterwards.step()
    torch.ones(2).tanh()
assert tanh_calls(stepped_afterwards) == 1

with torch.profiler.profile() as later:
    torch.ones(2).tanh()
assert tanh_calls(later) == 1
assert our_steps() == 2
"""


def test_a_profiler_from_before_the_run_neither_crashes_nor_stops_ours(tmp_path):
    command = [sys.executable, "-c", PROFILERS_FROM_BEFORE, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
