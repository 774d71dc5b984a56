"""With any backend: the callback adds no compilation and no graph break, and names the recompiles."""

import time
import weakref

import pytest
import torch
from compiling import Breaking, calls, function, in_place, lightning_module, per_block, whole
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from training import WIDTH, At, Block, Model, fit, loader, new_trainer, owners_of, profile_steps, rows

from lt_modprof import ModuleProfiler, load

pytestmark = pytest.mark.filterwarnings("ignore:lt_modprof.*first step")


@pytest.fixture(autouse=True)
def no_guard_left():
    """Dynamo leaves its finalizers behind, by which later windows would think the guards alive."""
    yield
    torch._dynamo.reset()
    for reference in weakref.getweakrefs(nn.Module.__call__.__code__):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()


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
    assert any("ms per step (" in line and "eager" in line for line in str(result).splitlines())


def test_a_pattern_that_only_another_backend_hides_is_warned_of(tmp_path):
    torch._dynamo.reset()
    with pytest.warns(UserWarning, match="only modules inside a compiled region"):
        fit(tmp_path, per_block(Model(), backend="aot_eager"), watch=["*.fc"])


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


def test_code_with_hooks_that_was_compiled_before_us_stays_and_eager_modules_keep_their_rows(tmp_path):
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    net = nn.Sequential(torch.compile(Hooked(), backend=backend), Hooked(), OwnCall(), Block())
    net[3].compile(backend=backend)

    def step():
        net(torch.ones(2, WIDTH)).sum().backward()

    step()
    with torch.compiler.set_stance("fail_on_recompile"):
        result = profile_steps(tmp_path, net, step, active=2)
    eager = [f"{block}{part}" for block in "12" for part in ("", ".fc", ".act")]
    assert calls(result) == dict.fromkeys(["", "0", "3", *eager], 1)
    assert owners_of(result, "aten::mul", "forward") >= {"1.fc"}  # the hook's
    assert owners_of(result, "CompiledFunctionBackward") == {"0", "3"}


def test_a_strict_export_in_mid_window_beside_compiled_code_with_hooks(tmp_path):
    block, batch, exported = Block(), torch.ones(2, WIDTH), []
    exporter = At(lambda *_: exported.append(torch.export.export(block, (batch,), strict=True)))
    fit(tmp_path, per_block(Model(nn.Sequential(Hooked())), backend="aot_eager"), callbacks=[exporter])
    assert torch.equal(exported[0].module()(batch), block(batch))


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


class Padded(Model):
    """Its compiled function sees a new size in some steps."""

    def __init__(self, sizes):
        super().__init__()
        self.sizes, self.fast = sizes, torch.compile(self.net, backend="aot_eager", dynamic=False)

    def training_step(self, batch, batch_idx):
        return self.fast(batch.repeat(self.sizes.get(batch_idx, 1), 1)).sum()

    def validation_step(self, batch):
        self.fast(batch)


def recompiles(result):
    return [finding for finding in result.findings if finding.code == "recompiles"]


def test_recompiles_in_and_after_the_window_are_a_finding(tmp_path):
    torch._dynamo.reset()
    began = time.perf_counter()
    trainer = {"val_check_interval": 10}
    model = Padded({2: 2, 6: 3, 10: 4})  # the last comes right after a validation
    result = fit(tmp_path, model, loader(20), loader(1), trainer=trainer)[0].last_profile
    (finding,), (cause,) = recompiles(result), result.recompiles.causes
    assert (cause.count, cause.gave_up, result.recompiles.steps) == (3, False, 20)
    assert 0.01 < cause.seconds < time.perf_counter() - began
    assert finding.cost_ms == pytest.approx(cause.seconds * 1e3 / 20)
    assert "3 times in 20 steps" in finding.message
    assert "size mismatch at index 0" in finding.message
    assert cause.function == "Sequential.forward"
    (trace,) = tmp_path.rglob("*.pt.trace.json.gz")
    assert "2 times" in recompiles(load(trace))[0].message


def test_the_recompile_limit_is_named(tmp_path):
    torch._dynamo.reset()
    with torch._dynamo.config.patch(recompile_limit=2):
        result = fit(tmp_path, Padded({1: 2, 2: 3, 3: 4}))[0].last_profile
    assert "recompiled once" in recompiles(result)[0].message
    assert "recompile limit" in recompiles(result)[0].message


def test_start_up_and_validation_are_no_recompiles(tmp_path):
    torch._dynamo.reset()
    counters.clear()
    net = nn.Sequential(*(nn.Sequential(Block(), nn.Dropout()) for _ in range(2)))
    model = per_block(Model(net), backend="aot_eager")
    result = fit(tmp_path, model, validation=loader(1), trainer={"max_epochs": 2})[0].last_profile
    assert counters["stats"]["unique_graphs"] >= 3
    assert result.recompiles is None
