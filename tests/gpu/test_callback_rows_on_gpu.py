"""Callbacks' and metrics' kernels have their own rows, while the host is far ahead of the GPU."""

import time

import lightning
import pytest
import torch
import torchmetrics
from gpu import Busy, after_a_linear, fit_on_gpu, simulated, sleep_ms
from ledger import Ledger, recorded_batches, within_half_a_percent
from training import rows

pytestmark = [pytest.mark.gpu, simulated]


class EMA(lightning.Callback):
    def on_before_optimizer_step(self, *_):
        sleep_ms(6)


class GradientNorm(lightning.Callback):
    """It runs no kernel, and waits for everyone else's."""

    def __init__(self):
        self.waited_ms = []

    def on_after_backward(self, *_):
        began = time.perf_counter()
        torch.cuda.synchronize()
        self.waited_ms.append((time.perf_counter() - began) * 1e3)


class Costly(torchmetrics.Metric):
    def update(self):
        sleep_ms(4)

    def compute(self):
        return 0


def test_kernels_go_to_the_callback_or_metric_that_launched_them(tmp_path):
    model, ledger, waiter = after_a_linear(Busy(0, 150)), Ledger(tags=False), GradientNorm()
    model.metric = Costly()
    model.net.register_forward_hook(lambda *_: model.metric.update())
    result = fit_on_gpu(tmp_path, model, callbacks=[EMA(), waiter, ledger])[0].last_profile
    found, batches = {row.name: row for row in result.callbacks}, recorded_batches(result)
    assert found["EMA"].cuda_ms == within_half_a_percent(6)
    assert rows(result)["metric"].cuda.self_forward_ms == within_half_a_percent(4)
    assert result.totals.cuda_ms == within_half_a_percent(ledger.total_ms(batches))
    assert found["GradientNorm"].cuda_ms == 0
    assert found["GradientNorm"].cpu_ms < sum(waiter.waited_ms[n] for n in batches) / len(batches) / 2
