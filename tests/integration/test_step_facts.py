"""Batch sizes and the machine's load, measured for real."""

import os
import subprocess
import sys
import time
from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
from msgspec.structs import astuple
from torch import nn
from training import WIDTH, Planted, blocks, loader, profile_steps

from lt_modprof import profile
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
def test_a_window_that_shares_its_core_is_disturbed(tmp_path):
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
    assert result.was_disturbed and "The machine was busy" in str(result)
    for row in result.step_rows:
        assert row.host.queued_ms > 10 and row.host.cpu_ms > 30
        assert row.host.cpu_ms < row.wall_ms - 30  # it sleeps that long
