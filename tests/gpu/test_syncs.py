"""`host-sync` names the user's own waits for the GPU, at the idle time that they cause."""

import time

import lightning
import pytest
import torch
from gpu import Busy, after_a_linear, fit_on_gpu
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from training import Model

pytestmark = pytest.mark.gpu


class Calls(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        self.action(x)
        return x


def host_syncs(result):
    return [finding for finding in result.findings if finding.code == "host-sync"]


def test_a_wait_for_a_busy_gpu_costs_only_the_idle_time_after_it(tmp_path):
    model = after_a_linear(Busy(100, 100), Calls(lambda x: x.max().item()), Busy(20, 0))
    result = fit_on_gpu(tmp_path, model)[0].last_profile
    (finding,), (sync,) = host_syncs(result), result.syncs
    assert (finding.module, finding.op, finding.count) == ("net.2", "aten::item", 1)
    assert sync.blocked_ms > 150
    assert 0 < sync.idle_ms <= result.totals.gpu_idle.total_ms
    assert finding.cost_ms <= sync.idle_ms + 0.05  # and the latency of the launches that follow


def test_a_wait_before_work_on_the_host_costs_the_lost_overlap(tmp_path):
    def wait_then_work(x):
        x.max().item()
        time.sleep(0.05)

    result = fit_on_gpu(tmp_path, after_a_linear(Busy(100, 100), Calls(wait_then_work)))[0].last_profile
    (finding,) = host_syncs(result)
    assert 40 < finding.cost_ms <= result.totals.gpu_idle.total_ms


def test_empty_cache_is_one_sync(tmp_path):
    def free_two_blocks(x):
        blocks = [torch.empty(32 << 20, dtype=torch.uint8, device=x.device) for _ in range(2)]
        blocks.clear()
        torch.cuda.empty_cache()

    profiler, trainer = fit_on_gpu(tmp_path, after_a_linear(Busy(10, 10), Calls(free_two_blocks)))
    (finding,) = host_syncs(profiler.last_profile)
    assert (finding.module, finding.count) == ("net.2", 1)
    assert "empty_cache" in finding.message
    assert trainer.callback_metrics["modprof/step/host_syncs"] == 1


def test_lightnings_logging_and_gradscaler_are_counted_but_not_blamed(tmp_path):
    class Logs(Model):
        def training_step(self, batch):
            loss = super().training_step(batch)
            self.log("loss", loss, prog_bar=True)
            return loss

    options = {"precision": "16-mixed", "logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    result = fit_on_gpu(tmp_path, Logs(after_a_linear(Busy(30, 30)).net), trainer=options)[0].last_profile
    assert {sync.source for sync in result.syncs} == {"Lightning's logging", "GradScaler's overflow check"}
    assert sum(sync.blocked_ms for sync in result.syncs) > 0.1 * result.totals.wall_ms
    assert not host_syncs(result)


@pytest.mark.parametrize("place", ["training_step", "hook", "callback"])
def test_the_users_item_is_found_wherever_it_is(tmp_path, place):
    def peek(where):
        if where == place:
            torch.ones(1, device="cuda").item()

    class Peeks(Model):
        def training_step(self, batch):
            loss = super().training_step(batch)
            peek("training_step")
            return loss

        def on_before_optimizer_step(self, optimizer):
            peek("hook")

    class Peeking(lightning.Callback):
        def on_before_backward(self, *_):
            peek("callback")

    model = Peeks(after_a_linear(Busy(50, 10)).net)
    result = fit_on_gpu(tmp_path, model, callbacks=[Peeking()], trainer={"precision": "16-mixed"})[
        0
    ].last_profile
    (finding,) = host_syncs(result)
    assert (finding.op, finding.count) == ("aten::item", 1)
    assert len([sync for sync in result.syncs if sync.in_library]) == 1
