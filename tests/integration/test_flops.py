"""FLOPs of live runs, against torch's own count."""

import pytest
import torch
from counting_flops import both_counts
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import WIDTH, fit, profile_steps, rows


def test_they_equal_torchs_count(tmp_path):
    result, ours, theirs = both_counts(tmp_path)
    # torch has no formula for the CPU's attention: 4 heads, 16 queries and keys of 8, in 2 + 5 products.
    assert ours == theirs | {"attention": 2 * 4 * 16 * 16 * 8 * 7}
    assert result.totals.flops == sum(ours.values())
    assert (rows(result)["norm"].flops, rows(result)["norm"].moved_bytes > 0) == (None, True)
    assert result.mfu is rows(result)["fc"].bound is None
    assert 0 < rows(result)["fc"].flops_ms <= rows(result)["fc"].cpu.self_ms


def test_groups_and_recurrence(tmp_path):
    model = nn.ModuleDict({"grouped": nn.Conv1d(6, 6, 3, groups=3), "lstm": nn.LSTM(8, 5, num_layers=2)})
    x = torch.ones(2, 6, 10, requires_grad=True)
    result = profile_steps(
        tmp_path, model, lambda: model.lstm(model.grouped(x))[0].sum().backward(), with_flops=True
    )
    assert rows(result)["grouped"].flops == 3 * 2 * (2 * 8) * (6 * 2 * 3)
    assert rows(result)["lstm"].flops == pytest.approx(3 * 2 * 12 * 20 * (8 + 5 + 5 + 5), rel=0.1)


def test_recompute_counts_for_the_module_and_not_for_the_step(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(2, 4, requires_grad=True)
    result = profile_steps(
        tmp_path, model, lambda: checkpoint(model, x, use_reentrant=False).sum().backward(), with_flops=True
    )
    assert (rows(result)["0"].flops, result.totals.flops) == (4 * 64, 3 * 64)


def test_the_steps_rate_is_logged_for_the_usual_batch(tmp_path):
    data = [torch.ones(8 if 5 <= index < 8 else 2, WIDTH) for index in range(14)]  # the window's are larger
    _, trainer = fit(tmp_path, data=torch.utils.data.DataLoader(data, batch_size=None), with_flops=True)
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    flops = (2 + 3) * 2 * 2 * WIDTH**2  # the first layer's input needs no gradient
    assert logged["modprof/step/tflops"] * 1e9 == pytest.approx(flops / logged["modprof/step/wall_ms"])
    assert "modprof/step/mfu" not in logged
