"""Batch sizes and the machine's load, measured for real."""

import os
import subprocess
import sys
import threading
import time
from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
from msgspec.structs import astuple
from torch import nn
from training import WIDTH, Planted, blocks, loader, profile_steps, rows

from lt_modprof import profile
from lt_modprof.analysis.tables.measured_rows import _place
from lt_modprof.capture import host_load
from lt_modprof.capture.batch_size import BatchMeter, measure_batch

TOKENS, LABELS = torch.empty(4, 10, device="meta"), torch.empty(4, device="meta")  # which have no values


@dataclass
class Plain:
    tokens: object
    model: object = None


@dataclass(slots=True)
class Slotted:
    tokens: object


def holding_itself():
    batch = {"x": "text"}
    batch["self"] = batch
    return batch


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (TOKENS, (4, 40, 400)),
        ((TOKENS, LABELS), (4, 44, 404)),
        ({"a": [{"b": (torch.tensor(1), UserDict(c=TOKENS))}], "words": ["x"] * 99}, (4, 41, 401)),
        (namedtuple("Pair", "x y")(numpy.ones((4, 10)), None), (4, 40, 400)),
        (Plain(Slotted(TOKENS), nn.Linear(9, 9)), (4, 40, 400)),
        ([torch.empty(0, 3), TOKENS], (4, 40, 400)),
        (["no", "tensors"], None),
        (holding_itself(), None),
    ],
    ids=["tensor", "tuple", "nested", "array", "objects", "empty", "text", "cycle"],
)
def test_the_size_of_a_batch(batch, size):
    measured, _ = measure_batch(batch)
    assert (measured and astuple(measured)) == (size and (*size, None))


@pytest.mark.parametrize("holder", [dict, UserDict, SimpleNamespace])
def test_input_ids_give_the_tokens_and_the_samples(holder):
    measured, _ = measure_batch((torch.ones(9), holder(mask=TOKENS, input_ids=TOKENS)))
    assert (measured.samples, measured.tokens) == (4, 40)
    assert measure_batch(holder(input_ids=torch.ones(40)))[0].samples == 1


def test_measuring_adds_no_key_to_a_batch():
    assert measure_batch(batch := defaultdict(list, x=TOKENS))[0].tokens is None
    assert list(batch) == ["x"]


def test_a_batch_that_cannot_be_measured_has_no_size():
    class Odd(UserDict):
        def values(self):
            raise RuntimeError

    assert BatchMeter().measure(Odd(), always=True) is None


def test_large_batches_are_measured_less_often_outside_windows():
    meter, batch = BatchMeter(), [TOKENS] * 20
    assert [bool(meter.measure(batch, always=False)) for _ in range(6)] == [1, 0, 0, 1, 0, 0]
    assert all(meter.measure(batch, always=True) for _ in range(3))


def test_a_plain_loop_has_sizes_from_its_loader(tmp_path):
    model = blocks()
    with profile(model, tmp_path) as session:
        for batch in loader():
            model(batch).sum().backward()
            session.step()
    result = session.last_profile
    assert [(row.number, row.batch.elements) for row in result.step_rows] == [
        (n, 2 * WIDTH) for n in (5, 6, 7)
    ]
    assert result.clock.batch_elements == 2 * WIDTH


class Spin(nn.Module):
    def forward(self, x):
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            hash(x.abs())  # an operator lets other threads have the GIL
        return x


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts run-queue waits")
def test_no_module_is_charged_for_waiting_for_a_core(tmp_path):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Spin(), Planted(forward=0.03))
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        result = profile_steps(tmp_path, model, lambda: model(torch.ones(200, 200, WIDTH)), active=5)
    finally:
        busy.kill()
        busy.wait()
        os.sched_setaffinity(0, cores)
    spin, sleep = (sorted(rows(result)[name].forward_by_step_ms)[2] for name in "12")
    assert rows(result)["1"].cpu.self_ms > 45
    assert spin == pytest.approx(30, rel=0.3)
    assert sleep >= 27  # sleeping is the module's own doing
    assert all(row.host.queued_ms > 10 and row.host.cpu_ms > 30 for row in result.step_rows)
    assert "modprof-waits" not in {thread.name for thread in threading.enumerate()}


def test_a_wait_goes_to_the_longest_silence_also_if_that_began_before_its_stretch():
    # The step begins at 100, and its first operator is longer than the stretch's share of the gap before it.
    assert list(_place([0, 100, 112, 120], 90, 120, 10)) == [(95, 10)]
    assert list(_place([0, 100, 112, 120], 100, 120, 10)) == [(106, 10)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts run-queue waits")
def test_the_sampler_runs_only_while_others_make_the_thread_wait(monkeypatch):
    now = host_load._Reading(0, 0, 0, {}, 0.1)
    monkeypatch.setattr(host_load.HostWatch, "_read", lambda _: now)
    monkeypatch.setattr(host_load._WaitSampler, "run", lambda _: None)
    watch, running = host_load.HostWatch(), []
    for others_ms in (1, 20, 20, 0, 0, 0):  # in steps of 40 ms, of which the sampler takes 4
        own = 4_000_000 if watch._sampler else 0
        if watch._sampler:
            watch._sampler.cpu_ns += own
        now = now._replace(
            wall_ns=now.wall_ns + 40_000_000, queued_ns=now.queued_ns + own + others_ms * 1_000_000
        )
        watch.begin_step()
        running.append(watch._sampler is not None)
    assert running == [0, 1, 1, 1, 0, 0]
