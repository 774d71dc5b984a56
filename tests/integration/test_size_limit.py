"""A window is sized up before it is recorded."""

import time

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from training import WIDTH, At, Model, fit, loader, our_warnings, rows

from lt_modprof import ModuleProfiler
from lt_modprof.capture import native, size_limit


class Repeated(nn.Sequential):
    """Each repeat makes two operations, or without gradients one."""

    def __init__(self, repeats, gradients=True):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.repeats, self.gradients = repeats, gradients

    def forward(self, x):
        with torch.set_grad_enabled(self.gradients):
            for _ in range(self.repeats):
                x = self[1](x)
        return self[0](x.detach()) + x.sum()


@pytest.fixture(autouse=True)
def room_for_1000_operations(monkeypatch):
    monkeypatch.setenv("LT_MODPROF_MAX_WINDOW_MIB", str(1000 * size_limit._BYTES_PER_OPERATION / 2**20))


def train(folder, net, **options):
    with our_warnings() as warned:
        profiler, trainer = fit(folder, Model(nn.Sequential(nn.Linear(WIDTH, WIDTH), net)), **options)
    assert trainer.global_step >= 2
    return profiler.last_profile, warned


@pytest.mark.parametrize(("repeats", "steps"), [(100, 3), (200, 2), (400, 1)])
def test_a_shortened_window_keeps_its_last_steps(tmp_path, repeats, steps):
    result, warned = train(tmp_path, Repeated(repeats), trainer={"max_epochs": 2})
    assert (result.steps, result.run.step) == (steps, 18 - steps)
    assert rows(result)["net.1.1"].calls == repeats
    assert ["windows are shortened" in text and "LT_MODPROF_MAX_WINDOW_MIB" in text for text in warned] == [
        True
    ] * (steps < 3)


def test_under_accumulation_it_still_holds_the_optimizer(tmp_path):
    result, _ = train(tmp_path, Repeated(200), data=loader(20), trainer={"accumulate_grad_batches": 4})
    assert [row.weight for row in result.step_rows] == [0.75, 0.25]
    assert result.phases.optimizer_ms > 0


@pytest.mark.parametrize("net", [Repeated(600), Repeated(1200, gradients=False)], ids=["gradients", "none"])
def test_a_step_that_is_too_large_is_never_recorded(tmp_path, net):
    recorded = []
    result, (warning,) = train(
        tmp_path, net, callbacks=[At(lambda *_: recorded.append(torch.autograd._profiler_enabled()))]
    )
    assert (result, recorded) == (None, [False])
    assert "skipped a window (recording one step takes about" in warning


def test_a_window_ends_early_when_its_steps_grow(tmp_path):
    net = Repeated(10)
    result, _ = train(tmp_path, net, callbacks=[At(lambda *_: setattr(net, "repeats", 350), 5)])
    assert (result.steps, result.run.step) == (1, 5)


def test_a_step_that_turns_out_huge_is_given_up_in_its_middle(tmp_path):
    net, recorded = Repeated(10), []
    net[0].register_forward_hook(lambda *_: recorded.append(torch.autograd._profiler_enabled()))
    result, (warning,) = train(tmp_path, net, callbacks=[At(lambda *_: setattr(net, "repeats", 2000), 6)])
    assert (result, recorded[5:7]) == (None, [True, False])
    assert "recording the part so far takes" in warning


class Loose(nn.Module):
    """Its operators have no gradients and no module, and make five events each."""

    def __init__(self, operators):
        super().__init__()
        self.operators, self.events = operators, []

    def forward(self, x):
        before, y = native.recorded_events(), torch.ones(1)
        for _ in range(self.operators):
            y = y + 1
        self.events.append(native.recorded_events() - before)
        return x


def test_operators_that_only_recording_shows_shorten_the_window(tmp_path):
    net = Loose(1500)  # two fifths of the limit
    result, warned = train(tmp_path, net, trainer={"max_epochs": 2})
    assert [step for step, events in enumerate(net.events) if events] == [5, 6, 16, 17]
    assert max(net.events) == pytest.approx(7500, abs=512)
    assert [row.calls for row in result.operators if row.name == "aten::add" and row.module == "net.1"] == [
        1500
    ]
    assert ["windows are shortened" in text for text in warned] == [True]


def test_a_huge_step_is_muted_though_it_calls_no_code_of_ours(tmp_path):
    net = Loose(10)
    grow = At(lambda trainer, _: setattr(net, "operators", 10 if trainer.current_epoch else 100_000), 5)
    shrink = type("Later", (At,), {})(lambda *_: setattr(net, "operators", 10), 6)
    result, (warning,) = train(tmp_path, net, callbacks=[grow, shrink], trainer={"max_epochs": 2})
    assert 20_000 < net.events[5] < 250_000  # of 500,000
    assert "recording the part so far takes" in warning
    assert (result.run.step, rows(result)["net.1"].calls) == (15, 1)  # recording is on again


def test_a_step_that_is_muted_just_past_the_limit_is_not_reported(tmp_path):
    def creep_past_the_limit(*_):
        if torch.autograd._profiler_enabled():
            Loose(4500)(None)
            for _ in range(25):
                Loose(20)(None)
                time.sleep(0.03)  # so that the watching thread sees the first event too many

    result, warned = train(tmp_path, nn.Tanh(), active=1, callbacks=[At(creep_past_the_limit, 5)])
    assert result is None
    assert ["recording the part so far takes" in text for text in warned] == [True]


def test_what_runs_between_the_epochs_of_a_window_counts(tmp_path):
    sample = LambdaCallback(on_train_epoch_end=lambda *_: Loose(10_000)(None))
    options = {"data": loader(1), "trainer": {"max_epochs": 8}, "every_n_train_steps": 10}
    result, warned = train(tmp_path, nn.Tanh(), callbacks=[sample], **options)
    assert result is None
    assert ["recording the part so far takes" in text for text in warned] == [True]


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("LT_MODPROF_MAX_WINDOW_MIB", "2GB")
    with pytest.raises(ValueError, match="LT_MODPROF_MAX_WINDOW_MIB must be a number of MiB"):
        ModuleProfiler()


@pytest.mark.parametrize(
    ("listed", "files"),
    [
        (
            "0::/job/task",
            {
                "job/memory.max": "900",
                "job/memory.current": "700",
                "job/memory.stat": "file 1\ninactive_file 100",
                "job/task/memory.max": "max",
            },
        ),
        (
            "4:memory:/elsewhere",
            {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "600"},
        ),
    ],
    ids=["version 2, limited above", "version 1, in a container"],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, listed, files):
    for name, text in (files | {"self/cgroup": listed, "meminfo": "MemAvailable: 8 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(size_limit, "_PROC", tmp_path)
    monkeypatch.setattr(size_limit, "_CGROUPS", tmp_path)
    assert size_limit.available_bytes() == 300
