"""Ranges inside DataLoader workers."""

import gzip
import json
import os

import lightning
import pytest
import torch
from torch.utils.data import DataLoader
from training import Model, blocks, fit, new_trainer
from worker_data import Chatty, Growth, Items, Samples, set_offset

from lt_modprof import ModuleProfiler, load, profile
from lt_modprof.capture.span_ring import CAPACITY, SpanRing


def ranges(result, loader=0):
    return {each.name: each for each in result.loader_ranges if each.loader == loader}


class Keeper(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return super().training_step(batch)


@pytest.fixture(autouse=True)
def seeding_undone():
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Items, {}),
        (Samples, {}),
        (Items, {"persistent_workers": True}),
        (Samples, {"persistent_workers": True, "worker_init_fn": set_offset}),
        (
            Items,
            {"multiprocessing_context": "spawn", "persistent_workers": True, "worker_init_fn": set_offset},
        ),
    ],
    ids=["map", "iterable", "persistent", "own init", "spawn"],
)
def test_ranges_are_reported_and_the_data_is_identical(tmp_path, dataset, options):
    def train(*callbacks):
        lightning.seed_everything(3, workers=True)
        model, data = Keeper(), DataLoader(dataset(), batch_size=2, num_workers=2, **options)
        new_trainer(tmp_path, *callbacks, max_epochs=2).fit(model, data)
        assert "lt_modprof" not in type(data.worker_init_fn).__module__
        return model.seen

    profiler = ModuleProfiler(dataloader_workers=True)
    assert train(profiler) == train()
    found = ranges(profiler.last_profile)
    assert {name: each.calls for name, each in found.items()} == {
        "(whole batch)": 1,
        "(fetch items)": 1,
        "(collate)": 1,
        "decode": 2,
    }
    assert 4 <= found["decode"].ms <= found["(fetch items)"].ms <= found["(whole batch)"].ms


def test_lanes_are_on_the_traces_clock_and_the_finding_names_the_range(tmp_path):
    data = DataLoader(Items(seconds=0.05), batch_size=2, num_workers=1, prefetch_factor=1)
    result = fit(tmp_path, data=data, dataloader_workers=True)[0].last_profile
    assert [finding.op for finding in result.findings if finding.code == "input-bound"] == ["decode"]
    (path,) = tmp_path.glob("modprof/*/*.pt.trace.json.gz")
    assert load(path).loader_ranges == result.loader_ranges
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    assert {"name": "worker 0", "modprof added": True} in [event.get("args") for event in events]

    def ends(name):
        return sorted(event["ts"] + event["dur"] for event in events if event["name"] == name)

    # With nothing prefetched, a batch is made after the fetch before it has begun, and before its own ends.
    begins = sorted(event["ts"] for event in events if event["name"] == "modprof::fetch")
    for earlier_begin, end in zip(begins, ends("modprof::fetch")[1:], strict=False):
        assert any(earlier_begin < made < end for made in ends("(whole batch)"))


def test_workers_that_finished_before_the_window(tmp_path):
    model, data = blocks(), DataLoader(Items(), batch_size=2, num_workers=1)
    with profile(model, tmp_path, dataloader_workers=True) as session:
        for batch in list(data):
            model(batch)
            session.step()
    assert ranges(session.last_profile)["decode"].calls == 2


def test_several_loaders_and_no_validation(tmp_path):
    class Both(Model):
        def training_step(self, batch):
            return super().training_step(torch.cat(list(batch.values())))

    def data(batch_size):
        return DataLoader(Items(12 * batch_size), batch_size=batch_size, num_workers=1)

    options = {"num_sanity_val_steps": 1, "max_epochs": 2}
    result = fit(
        tmp_path, Both(), {"a": data(1), "b": data(3)}, data(2), trainer=options, dataloader_workers=True
    )[0].last_profile
    assert {each.loader: each.calls for each in result.loader_ranges if each.name == "decode"} == {0: 1, 1: 3}


def test_without_workers_ranges_come_from_the_trace(tmp_path):
    result = fit(tmp_path, data=DataLoader(Items(), batch_size=2))[0].last_profile
    assert ranges(result, None)["decode"].calls == 2


def test_a_full_ring_still_gives_true_means(tmp_path):
    data = DataLoader(Chatty(16), batch_size=2, num_workers=1)
    found = ranges(fit(tmp_path, data=data, dataloader_workers=True)[0].last_profile)
    assert (found["tiny"].calls, found["as a decorator"].calls) == (6000, 2)


def test_the_ring_keeps_only_the_newest():
    ring = SpanRing(2)
    for index in range(CAPACITY + 10):
        ring.write(1, "é" * 100, index, index + 1)
    spans, overwritten = ring.read(1)
    assert (spans[0], spans[-1][1], overwritten) == (("é" * 56, 11, 12), CAPACITY + 9, True)
    assert ring.read(0) == ([], False)


@pytest.mark.filterwarnings("ignore:lt_modprof.*Nothing was recorded")
def test_a_worker_forked_inside_the_window_does_not_collect_events(tmp_path):
    with profile(blocks(), tmp_path, wait=0, warmup=0):
        (grown_mb,) = DataLoader(Growth(1), batch_size=None, num_workers=1)
    assert grown_mb < 10  # collecting takes about 100
