"""On a live GPU: `pytest -m gpu`."""

from statistics import mean

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Model, fit, loader, rows

pytestmark = pytest.mark.gpu
ON_GPU = {"accelerator": "cuda", "devices": 1}
RECORDED = slice(5, 8)


class _Matmuls(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        module.multiply("forward")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.module.multiply("backward")
        return gradient, None


class PlantedMatmuls(nn.Module):
    """The products are large, so that the GPU never idles between the two events around them."""

    def __init__(self, forward, backward):
        super().__init__()
        self.register_buffer("matrix", torch.randn(6144, 6144))
        self.counts = {"forward": forward, "backward": backward}
        self.events = {"forward": [], "backward": []}

    def multiply(self, phase):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(self.counts[phase]):
            torch.mm(self.matrix, self.matrix)
        end.record()
        self.events[phase].append((start, end))

    def took_ms(self, phase):
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in self.events[phase]]

    def forward(self, x):
        return _Matmuls.apply(x, self)


def after_a_linear(*modules):
    return Model(nn.Sequential(nn.Linear(WIDTH, WIDTH), *modules))


def test_planted_matmuls_agree_with_cuda_events(tmp_path):
    first, second = PlantedMatmuls(4, 12), PlantedMatmuls(8, 4)
    profiler, trainer = fit(tmp_path, after_a_linear(first, nn.Sequential(second)), trainer=ON_GPU)
    for name, planted in (("net.1", first), ("net.2.0", second)):
        for phase in ("forward", "backward"):
            logged = float(trainer.callback_metrics[f"modprof/{phase}_cuda_ms/{name}"])
            assert logged == pytest.approx(mean(planted.took_ms(phase)[RECORDED]), rel=0.05)
    result = profiler.last_profile
    assert result.totals.no_launch_cuda_ms == 0
    assert result.phases.attributed_share > 0.99
    assert result.totals.wall_ms >= result.totals.cuda_ms


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(tmp_path, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    planted = PlantedMatmuls(6, 3)
    result = fit(tmp_path, after_a_linear(Checkpointed(planted, nn.Tanh())), trainer=ON_GPU)[0].last_profile
    times = rows(result)["net.1.0"].cuda
    assert times.self_recompute_ms == pytest.approx(
        mean(planted.took_ms("forward")[1::2][RECORDED]), rel=0.05
    )
    assert times.self_backward_ms == pytest.approx(mean(planted.took_ms("backward")[RECORDED]), rel=0.05)


def test_a_compiled_region_has_gpu_time_in_both_phases(tmp_path):
    model = Model()
    model.net = torch.compile(model.net, fullgraph=True)
    row = rows(fit(tmp_path, model, trainer=ON_GPU)[0].last_profile)["net"]
    assert row.compiled
    assert min(row.cuda.forward_ms, row.cuda.backward_ms) > 0  # they are those of the modules inside


def test_item_is_found(tmp_path):
    class Peeking(nn.Module):
        def forward(self, x):
            return x * x.max().item()

    result = fit(tmp_path, after_a_linear(Peeking()), loader(), trainer=ON_GPU)[0].last_profile
    assert [(f.op, f.count) for f in result.findings if f.module == "net.1" and f.code == "host-sync"] == [
        ("aten::item", 1)
    ]
