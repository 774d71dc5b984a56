"""CUDA graphs: captured inside a window, and replayed in place of a whole step."""

import pytest
import torch
from gpu import Busy, after_a_linear, fit_on_gpu, sleep_ms
from torch import nn
from training import WIDTH, Model, our_warnings, profile_steps, rows

from lt_modprof.reporters.text import report

pytestmark = pytest.mark.gpu


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def whole_step_graph(net):
    optimizer, batch = torch.optim.SGD(net.parameters()), torch.ones(2, WIDTH, device="cuda")

    def step():
        net(batch).sum().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):  # torch asks for a warm-up on a side stream
        step()
    optimizer.zero_grad()
    return capture(step)


def test_captured_launches_are_not_lost_ones(tmp_path):
    class CapturesLate(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls == 7:
                self.graph = capture(self.work)
            self.graph.replay() if self.calls >= 7 else self.work()
            return x

        def work(self):
            for _ in range(30):
                sleep_ms(0.5)

    with our_warnings() as warned:
        result = fit_on_gpu(tmp_path, after_a_linear(Busy(), CapturesLate()))[0].last_profile
    assert (result.steps, result.totals.lost_launches, warned) == (3, 0, [])
    assert rows(result)["net.2"].forward_by_step_ms == pytest.approx([15] * 3, rel=0.05)


def check_unknown_phase(result):
    assert result.totals.graph_cuda_ms == pytest.approx(10, rel=0.05)
    assert result.phases.forward_ms < 0.1
    text = report(result)
    assert "graph (phase unknown)" in text
    assert "without the graph" in " ".join(text.split())
    assert "profile()" not in text


def test_a_whole_step_replayed_in_a_plain_loop(tmp_path):
    net = after_a_linear(Busy(4, 6)).net.cuda()
    check_unknown_phase(profile_steps(tmp_path, net, whole_step_graph(net).replay, active=3))


def test_a_whole_step_replayed_in_training_step(tmp_path):
    class Replays(Model):
        def on_train_start(self):
            self.graph = whole_step_graph(self.net)

        def training_step(self, batch):
            self.graph.replay()

    model = Replays(after_a_linear(Busy(4, 6)).net)
    model.automatic_optimization = False
    profiler, trainer = fit_on_gpu(tmp_path, model)
    check_unknown_phase(profiler.last_profile)
    assert trainer.callback_metrics["modprof/step/cuda_ms"] == pytest.approx(10, rel=0.05)
    assert not {"modprof/step/forward_ms", "modprof/step/backward_ms"} & set(trainer.callback_metrics)


def test_a_graphed_module_keeps_its_phases(tmp_path):
    model = after_a_linear(nn.Sequential(nn.Linear(WIDTH, WIDTH), Busy(4, 6))).cuda()
    torch.cuda.make_graphed_callables(
        model.net[1], (torch.ones(2, WIDTH, device="cuda", requires_grad=True),)
    )
    result = fit_on_gpu(tmp_path, model)[0].last_profile
    times = rows(result)["net.1"].cuda
    assert (times.forward_ms, times.backward_ms) == pytest.approx((4, 6), rel=0.05)
    assert result.totals.graph_cuda_ms == 0
