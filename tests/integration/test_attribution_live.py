"""Attribution on traces that real torch records here."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median

import pytest
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from processes import run_script
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Block, Model, Planted, fit, loader, new_trainer, owners_of, profile_steps, rows

from lt_modprof import load


class Net(nn.Module):
    def __init__(self, forward, **children):
        super().__init__()
        self._forward = forward
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self._forward(self, x).float().sum()


def linear():
    return nn.Linear(WIDTH, WIDTH)


def run(folder, net, **options):
    return profile_steps(folder, net, lambda: net(torch.ones(2, WIDTH)).backward(), **options)


def test_planted_costs_come_back(tmp_path):
    early, late = Planted(forward=0.2, backward=0.4), Planted(forward=0.3, backward=0.2)
    profiler, _ = fit(
        tmp_path, Model(nn.Sequential(linear(), early, late)), loader(3), wait=0, warmup=1, active=2
    )
    found = rows(profiler.last_profile)
    for name, planted in (("net.1", early), ("net.2", late)):
        assert found[name].cpu.self_forward_ms == pytest.approx(mean(planted.took["forward"][1:]), rel=0.05)
        assert found[name].cpu.self_backward_ms == pytest.approx(mean(planted.took["backward"][1:]), rel=0.05)
    both = mean(early.took["backward"][1:]) + mean(late.took["backward"][1:])
    assert found["net"].cpu.backward_ms == pytest.approx(both, rel=0.05)


def test_in_place_operators(tmp_path):
    class OnView(nn.Module):
        def forward(self, x):
            x[:, :2].mul_(2)
            return x

    net = Net(lambda n, x: n.relu(n.view(n.fc(x))), fc=linear(), view=OnView(), relu=nn.ReLU(inplace=True))
    result = run(tmp_path, net)
    assert owners_of(result, "torch::autograd::CopySlices") == {"view"}
    assert owners_of(result, "ReluBackward0") == {"relu"}


def test_a_frozen_layer_has_no_backward(tmp_path):
    net = Net(lambda n, x: n.live(n.frozen(x)), frozen=linear().requires_grad_(False), live=linear())
    result = run(tmp_path, net)
    assert rows(result)["frozen"].cpu.backward_ms == 0
    assert (
        owners_of(result, "AddmmBackward0")
        == owners_of(result, "torch::autograd::AccumulateGrad")
        == {"live"}
    )


def test_a_shared_module(tmp_path):
    shared = linear()
    net = Net(lambda n, x: n.b(n.a(x)), a=nn.Sequential(shared), b=nn.Sequential(shared))
    found = rows(run(tmp_path, net))
    assert found["a.0"].calls == 2
    assert "b.0" not in found
    assert found["b"].cpu.backward_ms > 0
    assert found["a"].cpu.backward_ms + found["b"].cpu.backward_ms == pytest.approx(
        found["a.0"].cpu.backward_ms, abs=1e-5
    )


def test_tied_weights(tmp_path):
    net = Net(
        lambda n, x: n.head(n.embed(x.long())),
        embed=nn.Embedding(WIDTH, WIDTH),
        head=nn.Linear(WIDTH, WIDTH, bias=False),
    )
    net.head.weight = net.embed.weight
    result = run(tmp_path, net)
    assert owners_of(result, "MmBackward0") == {"head"}
    assert (
        owners_of(result, "EmbeddingBackward0")
        == owners_of(result, "torch::autograd::AccumulateGrad")
        == {"embed"}
    )


def test_autocast(tmp_path):
    def forward(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return net.b(net.a(x))

    result = run(tmp_path, Net(forward, a=linear(), b=linear()))
    assert owners_of(result, "ToCopyBackward0") == {"a", "b", ""}
    assert owners_of(result, "AddmmBackward0") == {"a", "b"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(tmp_path, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.slow, self.fc = Planted(forward=0.2), linear()

        def forward(self, x):
            return checkpoint(lambda y: self.fc(self.slow(y.sin())), x, use_reentrant=reentrant)

    net = Net(lambda n, x: n.block(n.first(x)), first=linear(), block=Checkpointed())
    result = run(tmp_path, net)
    found = rows(result)
    assert found["block.slow"].cpu.self_recompute_ms == pytest.approx(
        net.block.slow.took["forward"][-1], rel=0.05
    )
    assert found["block"].cpu.recompute_ms > found["block.slow"].cpu.recompute_ms
    assert found["block.slow"].calls == 1
    assert owners_of(result, "aten::sin", "recompute") == owners_of(result, "SinBackward0") == {"block"}
    assert owners_of(result, "AddmmBackward0") == {"first", "block.fc"}


def test_double_backward(tmp_path):
    def forward(net, x):
        x.requires_grad_()
        return torch.autograd.grad(net.act(net.fc(x)).sum(), x, create_graph=True)[0].square()

    result = run(tmp_path, Net(forward, fc=linear(), act=nn.Tanh()))
    assert owners_of(result, "TanhBackwardBackward0") == {"act"}
    assert owners_of(result, "MmBackward0") == {"fc"}


def test_a_functional_loss_is_the_roots(tmp_path):
    result = fit(tmp_path)[0].last_profile
    assert owners_of(result, "aten::square") == owners_of(result, "MeanBackward0") == {""}
    assert {op.phase for op in result.operators if op.name == "aten::addcdiv_"} == {"optimizer"}
    assert {op.phase for op in result.operators if op.name == "aten::stack"} == {"data"}


@pytest.mark.parametrize("name", ['quo"te', "back\\slash", "tab\té", "100%41", "new\nline", "模块"])
def test_any_module_name_survives_the_trace(tmp_path, name):
    net = Net(lambda n, x: getattr(n, name)(x), **{name: linear()})
    assert owners_of(run(tmp_path, net), "AddmmBackward0") == {name}


@pytest.mark.parametrize("batches", [3, 8])
def test_a_trace_from_lightnings_profiler(tmp_path, batches):
    trainer = new_trainer(tmp_path, profiler=PyTorchProfiler(tmp_path / "theirs", filename="t"))
    trainer.fit(Model(), loader(batches), loader(batches))
    result = load(tmp_path / "theirs")
    assert (rows(result)["net.0.fc"].type, rows(result)["net.0.fc"].calls) == ("Linear", 1)
    # Its own steps run from one backward to the next forward, and it records validation too.
    for name in ("AddmmBackward0", "aten::linear"):
        calls = {op.module: op.calls for op in result.operators if op.name == name}
        assert calls == {"net.0.fc": 1, "net.1.fc": 1}
    assert owners_of(result, "aten::square") == {""}
    assert {(op.phase, op.calls) for op in result.operators if op.name == "aten::addcdiv_"} == {
        ("optimizer", 4)
    }
    assert not owners_of(result, "aten::cumsum")


def test_what_follows_the_loop_is_no_step(tmp_path):
    block, schedule = Block(), torch.profiler.schedule(wait=0, warmup=1, active=5)
    handler = torch.profiler.tensorboard_trace_handler(str(tmp_path))
    with torch.profiler.profile(schedule=schedule, on_trace_ready=handler, with_stack=True) as theirs:
        for batch in loader(3, shuffle=True):
            loss = block(batch).sum()
            loss.backward()
            theirs.step()
        loss.item()
    result = load(tmp_path)
    assert (result.steps, result.modules[0].calls) == (2, 1)


def test_a_with_stack_trace(tmp_path):
    block = Block()
    with torch.profiler.profile(with_stack=True) as theirs:
        block(torch.ones(2, WIDTH)).sum().backward()
    theirs.export_chrome_trace(str(tmp_path / "t.json"))
    result = load(tmp_path / "t.json")
    assert {row.name: row.parent for row in result.modules} == {
        "Block_0": None,
        "Linear_0": "Block_0",
        "Tanh_0": "Block_0",
    }
    assert owners_of(result, "TanhBackward0") == {"Tanh_0"}


def test_memory(tmp_path):
    class Wasteful(nn.Module):
        def forward(self, x):
            torch.empty(1 << 20, dtype=torch.uint8)
            return torch.empty(1 << 10, dtype=torch.uint8)

    net = nn.Sequential(Wasteful())
    result = profile_steps(tmp_path, net, lambda: net(None), active=2, profile_memory=True)
    row = rows(result)["0"]
    assert (row.allocated_bytes, row.held_bytes) == ((1 << 20) + (1 << 10), 1 << 10)
    assert (result.memory_peak.module, result.memory_peak.phase) == ("0", "forward")
    assert "1.0 MiB" in str(result)


def test_what_was_not_recorded_is_none(tmp_path):
    result = run(tmp_path, Net(lambda n, x: n.fc(x), fc=linear()))
    row = rows(result)["fc"]
    assert (row.cuda, row.flops, row.allocated_bytes, result.memory_peak, result.totals.host_syncs) == (
        None,
    ) * 5


def test_a_module_on_another_thread_gets_a_note_and_no_false_row(tmp_path):
    class Threaded(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self[0], x).result()

    model = Threaded(nn.Sequential(nn.Linear(2, 2)))
    result = profile_steps(tmp_path, model, lambda: model(torch.ones(2)).sum().backward())
    assert list(rows(result)) == [""]
    assert "0 ran on other threads" in str(result)


def test_a_module_whose_own_call_names_its_base_class(tmp_path):
    class Own(nn.Linear):
        def __call__(self, x):
            return nn.Module.__call__(self, x)

    model = nn.Sequential(Own(2, 2))
    assert owners_of(profile_steps(tmp_path, model, lambda: model(torch.ones(2))), "aten::linear") == {"0"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is resident")
def test_no_module_pays_for_the_heap_that_the_first_windows_events_take(tmp_path):
    # Else glibc may give memory back after each step, and then plain steps fault too.
    steady = {"MALLOC_TRIM_THRESHOLD_": 1 << 30, "MALLOC_MMAP_THRESHOLD_": 32 << 20}
    faults = re.search("faults (.*)", run_script("first_window.py", tmp_path, **steady))[1].split()
    assert len(faults) == 9
    assert median(map(int, faults)) < 100  # some 700 without the room that we make


def test_a_tied_weight_counts_once_among_a_modules_parameters(tmp_path):
    shared = nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Sequential(shared), nn.Sequential(shared))
    model[0].weight = shared.weight
    found = rows(profile_steps(tmp_path, model, lambda: model(torch.ones(WIDTH))))
    assert found[""].parameters == sum(each.numel() for each in model.parameters())
    assert {found[name].parameters for name in "012"} == {WIDTH * WIDTH + WIDTH}
