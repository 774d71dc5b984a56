"""The callback adds no compilation and no graph break."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from training import Block, Model, fit, loader, new_trainer, owners_of, rows

from lt_modprof import ModuleProfiler

pytestmark = pytest.mark.filterwarnings("ignore:lt_modprof.*first step")


class Breaking(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def whole(model, **options):
    model.net = torch.compile(model.net, **options)
    return model


def per_block(model, **options):
    model.net = nn.Sequential(*(torch.compile(block, **options) for block in model.net))
    return model


def in_place(model, **options):
    for block in model.net:
        block.compile(**options)
    return model


def lightning_module(model, **options):
    return torch.compile(model, **options)


def function(model, **options):
    model.training_step = torch.compile(model.training_step, **options)
    return model


REGIONS = {
    whole: {"net"},
    per_block: {"net.0", "net.1"},
    in_place: {"net.0", "net.1"},
    lightning_module: {""},
    function: {""},
}


def train(folder, compile_model, *callbacks, block=Block, batches=10, kind=Model, max_epochs=1, **options):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    backend, model = CompileCounterWithBackend("aot_eager"), kind(nn.Sequential(block(), block()))
    new_trainer(folder, *callbacks, max_epochs=max_epochs).fit(
        compile_model(model, backend=backend, **options), loader(batches)
    )
    work = (
        backend.frame_count,
        backend.op_count,
        counters["frames"]["total"],
        sum(counters["graph_break"].values()),
    )
    return work, torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()


@pytest.mark.parametrize("batches", [10, 2], ids=["compiled before", "compiled in the window"])
@pytest.mark.parametrize("compile_model", REGIONS)
def test_fullgraph(tmp_path, compile_model, batches):
    profiler = ModuleProfiler()
    options = {"fullgraph": True, "batches": batches}
    assert train(tmp_path, compile_model, profiler, **options) == train(tmp_path, compile_model, **options)
    result = profiler.last_profile
    assert {row.name for row in result.modules if row.compiled} == REGIONS[compile_model]
    assert owners_of(result, "CompiledFunctionBackward") == REGIONS[compile_model]
    assert all(rows(result)[name].cpu.self_forward_ms > 0 for name in REGIONS[compile_model])
    assert "net.0.fc" not in rows(result)
    assert "[compiled]" in str(result)
    assert any(finding.op == "torch.compile" for finding in result.findings) == (batches == 2)


@pytest.mark.parametrize("compile_model", REGIONS)
def test_graph_breaks_of_the_models_own(tmp_path, compile_model):
    profiled = train(tmp_path, compile_model, ModuleProfiler(), block=Breaking)
    assert profiled == train(tmp_path, compile_model, block=Breaking)


@pytest.mark.parametrize("compile_model", REGIONS)
def test_force_eager_sees_inside(tmp_path, compile_model):
    profiler = ModuleProfiler(force_eager=True)
    assert (
        train(tmp_path, compile_model, profiler, fullgraph=True)[0]
        == train(tmp_path, compile_model, fullgraph=True)[0]
    )
    result = profiler.last_profile
    assert owners_of(result, "AddmmBackward0") == {"net.0.fc", "net.1.fc"}
    assert rows(result)["net.0"].calls == 1
    assert not any(row.compiled for row in result.modules)
    assert "eager" in str(result).splitlines()[0]


def test_the_default_backend(tmp_path):
    torch._dynamo.reset()
    with pytest.warns(UserWarning, match="only modules inside a compiled region"):
        result = fit(tmp_path, per_block(Model(), fullgraph=True), watch=["*.fc"])[0].last_profile
    assert owners_of(result, "CompiledFunctionBackward") == {"net.0", "net.1"}


class OwnCall(Block):
    def __call__(self, x):
        return super().__call__(x)


def compiled_forward(model, **options):
    for block in model.net:
        block.forward = torch.compile(block.forward, **options)
    return model


class Hooked(Block):
    def __init__(self):
        super().__init__()
        self.fc.register_forward_hook(lambda module, inputs, output: output * 2)


@pytest.mark.parametrize("batches", [10, 2], ids=["compiled before", "compiled in the window"])
@pytest.mark.parametrize("block", [OwnCall, Hooked])
@pytest.mark.parametrize("compile_model", [function, compiled_forward, per_block])
def test_a_module_with_its_own_call_or_with_hooks(tmp_path, compile_model, block, batches):
    options = {"block": block, "batches": batches, "max_epochs": 2}
    profiled = train(tmp_path, compile_model, ModuleProfiler(every_n_epochs=2), **options)
    assert profiled == train(tmp_path, compile_model, **options)


class Manual(Model):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.net(batch).square().mean())
        self.optimizers().step()


def test_a_compiled_step_that_optimizes_for_itself(tmp_path):
    profiler = ModuleProfiler()
    (graphs, operators, *_), weights = train(tmp_path, lightning_module, profiler, kind=Manual)
    (plain_graphs, plain_operators, *_), plain_weights = train(tmp_path, lightning_module, kind=Manual)
    assert (graphs, operators, weights) == (plain_graphs, plain_operators, plain_weights)
    assert profiler.last_profile.phases.optimizer_ms > 0


def test_a_compiled_alias_goes_by_the_modules_own_name(tmp_path):
    class Aliased(Model):
        def training_step(self, batch):
            return self.fast(batch).sum()

    model = Aliased()
    model.fast = torch.compile(model.net, backend="aot_eager")
    assert owners_of(fit(tmp_path, model)[0].last_profile, "CompiledFunctionBackward") == {"net"}
