"""Training with the callback is training without it."""

import copy
import gc
import io
import pickle
import random
import signal
import sys
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from training import (
    WIDTH,
    At,
    Block,
    Model,
    fit,
    loader,
    new_trainer,
    our_warnings,
    owners_of,
    profile_steps,
    rows,
)

from lt_modprof import ModuleProfiler, profile
from lt_modprof.capture import dynamo, torch_internals
from lt_modprof.integrations.lightning import lightning_loop

EVERYTHING = dict.fromkeys(
    ["record_shapes", "profile_memory", "with_stack", "with_flops", "dataloader_workers"], True
)


class Student(Model):
    """Has dropout, running statistics, and a frozen teacher that takes torch's no-grad fast path."""

    def __init__(self):
        super().__init__(nn.Sequential(Block(), nn.Dropout(), nn.BatchNorm1d(WIDTH)))
        self.teacher = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True).requires_grad_(False).eval()

    def training_step(self, batch):
        with torch.no_grad():
            target = self.teacher(batch[None])[0]
        return (self.net(batch) - target * random.random()).square().mean()


def attributes(trainer, model):
    loop = trainer.fit_loop.epoch_loop
    owners = [trainer, trainer.strategy, loop, loop.val_loop, *model.modules()]
    ours = [name for each in owners for name, v in vars(each).items() if "lt_modprof" in type(v).__module__]
    return ours + [
        hook for each in model.modules() for hook in (*each._forward_hooks, *each._forward_pre_hooks)
    ]


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_weights_are_bit_identical(tmp_path, options):
    def train(*callbacks):
        lightning.seed_everything(1)
        model = Student()
        trainer = new_trainer(tmp_path, *callbacks, max_epochs=2)
        trainer.fit(model, loader(shuffle=True))
        assert attributes(trainer, model) == []
        return model.state_dict()

    profiler = ModuleProfiler(**options)
    plain, profiled = train(), train(profiler)
    assert all(torch.equal(plain[name], profiled[name]) for name in plain)
    assert owners_of(profiler.last_profile, "aten::_transformer_encoder_layer_fwd") == {"teacher"}


@pytest.mark.parametrize("batch", [4, 6, 8], ids=["warmup", "recording", "analysing"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_is_left_after_an_exception(tmp_path, error, batch):
    def fail(*_):
        raise error

    model = Model()
    trainer = new_trainer(
        tmp_path,
        ModuleProfiler(**EVERYTHING),
        At(lambda *_: setattr(model.net[1].act, "forward", fail), batch),
    )
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises((error, SystemExit)):
        trainer.fit(model, loader())
    signal.signal(signal.SIGINT, handler)  # Lightning ignores Ctrl-C from here on
    assert attributes(trainer, model) == []
    assert len(list(tmp_path.glob("modprof/*/*.pt.trace.json*"))) == (batch == 8)


def test_an_exception_passes_through_profile(tmp_path):
    block = Block()
    with pytest.raises(ZeroDivisionError), profile(block, tmp_path, wait=0, warmup=0):
        _ = 1 / 0
    assert "_compiled_call_impl" not in vars(block)


def test_copies_made_in_mid_window_are_independent(tmp_path):
    copies = []

    def duplicate(trainer, model):
        file = io.BytesIO()
        torch.save(model.net[0], file)
        assert b"lt_modprof" not in file.getvalue() + pickle.dumps(model.net[1])
        average = AveragedModel(model.net, multi_avg_fn=get_ema_multi_avg_fn())
        average.update_parameters(model.net)
        copies.extend([copy.deepcopy(model).net, copy.deepcopy(model.net), average])
        copies.append(pickle.loads(pickle.dumps(model.net[1])))
        for each in copies:
            each(torch.ones(2, WIDTH))
        trainer.save_checkpoint(tmp_path / "mid.ckpt")

    net = nn.Sequential(
        Block(), nn.GRU(WIDTH, WIDTH), nn.Identity(), parametrizations.weight_norm(nn.Linear(WIDTH, 1))
    )
    net[2].forward = first
    with our_warnings() as warned:
        result = fit(tmp_path, Model(net), callbacks=[At(duplicate)])[0].last_profile
    assert not warned
    assert [rows(result)[name].calls for name in ("net", "net.0", "net.1", "net.3")] == [1] * 4
    for parameter in copies[1].parameters():
        nn.init.ones_(parameter)
    assert not torch.equal(copies[1](torch.ones(2, WIDTH)), net(torch.ones(2, WIDTH)))
    assert "state_dict" in torch.load(tmp_path / "mid.ckpt", weights_only=True)


def test_the_callback_can_be_pickled_in_mid_window(tmp_path):
    copies = []
    profiler, _ = fit(
        tmp_path, callbacks=[At(lambda trainer, _: copies.append(pickle.dumps(trainer.callbacks[0])))]
    )
    duplicate = pickle.loads(copies[0])
    new_trainer(tmp_path, duplicate).fit(Model(), loader())
    assert duplicate.last_profile.steps == profiler.last_profile.steps == 3


def first(pair):
    return pair[0]


def test_pruning_in_mid_window(tmp_path):
    model = Model()
    result = fit(
        tmp_path, model, callbacks=[At(lambda *_: prune.l1_unstructured(model.net[0].fc, "weight", 0.5))]
    )[0].last_profile
    assert (model.net[0].fc.weight == 0).float().mean() == 0.5
    assert len(model.net[0].fc._forward_pre_hooks) == 1
    assert "net.0.fc" in owners_of(result, "aten::mul", "forward")


def test_stochastic_weight_averaging(tmp_path):
    def train(*callbacks):
        torch.manual_seed(1)
        model = Model(nn.Sequential(Block(), nn.BatchNorm1d(WIDTH)))
        new_trainer(tmp_path, *callbacks, StochasticWeightAveraging(0.01, 2), max_epochs=3).fit(
            model, loader()
        )
        return model.state_dict()

    plain, profiled = train(), train(ModuleProfiler(wait=0, warmup=1))
    assert all(torch.equal(plain[name], profiled[name]) for name in plain)


def test_without_lightnings_private_names(tmp_path, monkeypatch):
    monkeypatch.setattr(lightning_loop, "epoch_loop_of", lambda trainer: None)
    result = fit(tmp_path, validation=loader(2), trainer={"val_check_interval": 6})[0].last_profile
    assert (result.steps, rows(result)["net"].calls) == (3, 1)


def test_without_torchs_fast_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_internals, "range_class", lambda: torch.profiler.record_function)
    assert owners_of(fit(tmp_path)[0].last_profile, "AddmmBackward0") == {"net.0.fc", "net.1.fc"}


def test_a_recorded_module_holds_nothing_that_it_did_not_hold_before(tmp_path):
    seen = []

    def look(trainer, model):
        seen.append([sorted(vars(each)) for each in model.modules()])
        assert all(each._compiled_call_impl is None for each in model.modules())
        assert [name for name in attributes(trainer, model) if name != "profiler"] == []

    fit(tmp_path, callbacks=[At(look, 1), type("Later", (At,), {})(look, 6)])
    assert seen[0] == seen[1]


def shallow(module):
    duplicate = module.__new__(type(module))
    duplicate.__dict__ = module.__dict__.copy()
    return duplicate


@pytest.mark.parametrize("duplicate", [shallow, copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_its_own_weights_under_its_originals_name(tmp_path, duplicate):
    class MetaLearner(Model):
        def training_step(self, batch):
            self.__dict__["adapted"] = adapted = duplicate(self.net[0].fc)
            adapted._parameters = {"weight": torch.zeros(WIDTH, WIDTH), "bias": torch.ones(WIDTH)}
            copies.append(adapted)
            assert adapted(batch).eq(1).all()
            return super().training_step(batch)

    copies = []
    result = fit(tmp_path, MetaLearner())[0].last_profile
    assert all(each(torch.randn(2, WIDTH)).eq(1).all() for each in copies)
    assert rows(result)["net.0.fc"].calls == 2


class Exportable(Model):
    def forward(self, x):
        return self.net(x)


EXAMPLE = torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH)
EXPORTS = {
    "to_torchscript": lambda model: model.to_torchscript(),
    "to_torchscript by tracing": lambda model: model.to_torchscript(method="trace", example_inputs=EXAMPLE),
    "fx": lambda model: torch.fx.symbolic_trace(model.net),
    "export": lambda model: torch.export.export(model.net, (EXAMPLE,), strict=False).module(),
    "strict export": lambda model: torch.export.export(model.net, (EXAMPLE,), strict=True).module(),
    "functional_call": lambda model: partial(
        torch.func.functional_call, copy.deepcopy(model.net).to("meta"), copy.deepcopy(model.net.state_dict())
    ),
    "vmap": lambda model: torch.vmap(copy.deepcopy(model.net)),
}
if not hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript
    del EXPORTS["to_torchscript"], EXPORTS["to_torchscript by tracing"]


@pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript|to_torchscript)")
@pytest.mark.parametrize("name", EXPORTS)
def test_exporting_in_mid_window(tmp_path, name):
    class Exporter(lightning.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            if batch_idx == 6:
                self.exported, self.wanted = copy.deepcopy(EXPORTS[name](model)), model(EXAMPLE).detach()

    exporter = Exporter()
    with our_warnings() as warned:
        result = fit(tmp_path, Exportable(), callbacks=[exporter])[0].last_profile
    assert not warned
    assert torch.allclose(exporter.exported(EXAMPLE), exporter.wanted, atol=1e-6)
    assert "modprof" not in str(getattr(exporter.exported, "code", ""))
    assert rows(result)["net.0.fc"].calls >= 1  # also in the step after
    assert owners_of(result, "AddmmBackward0") == {"net.0.fc", "net.1.fc"}


def test_a_model_nested_almost_as_deeply_as_python_allows(tmp_path):
    nets = [nn.Linear(WIDTH, WIDTH)]
    with suppress(RecursionError):
        while nets[-1](EXAMPLE) is not None:
            nets.append(nn.Sequential(nets[-1]))
    depth = len(nets) - 5  # `profile_steps` takes a few frames too
    net = nets[depth]
    with our_warnings() as warned:
        result = profile_steps(tmp_path, net, lambda: net(EXAMPLE).sum().backward())
    assert not warned
    assert depth > 200
    assert owners_of(result, "AddmmBackward0") == {".".join("0" * depth)}


def test_another_tools_patch_of_module_calls_goes_on_working(tmp_path, monkeypatch):
    calls, original = [], nn.Module.__call__

    def counting(module, *args):
        calls.append(module)
        return original(module, *args)

    with monkeypatch.context() as patch:
        patch.setattr(nn.Module, "__call__", counting)
        result = fit(tmp_path)[0].last_profile
        assert vars(nn.Module)["__call__"] is counting
    assert len(calls) == 10 * 7
    assert rows(result)["net.0.fc"].calls == 1


@pytest.mark.parametrize("name", ["simple", "advanced"])
def test_the_users_profiler_sees_all_that_it_saw_without_us(tmp_path, name):
    def actions(*callbacks):
        def look(trainer, model):
            assert isinstance(trainer.profiler, type(theirs))
            assert type(pickle.loads(pickle.dumps(trainer.profiler))) is type(theirs)

        trainer = new_trainer(tmp_path, *callbacks, At(look if name == "simple" else print), profiler=name)
        theirs, seen = trainer.profiler, []
        for method in ("start", "stop"):
            patch = mock.patch.object(
                type(theirs), method, autospec=True, side_effect=getattr(type(theirs), method)
            )
            seen.append(patches.enter_context(patch))
        trainer.fit(Model(), loader())
        assert trainer.profiler is theirs
        patches.close()
        return [
            [call.args[1] for call in each.mock_calls if "ModuleProfiler" not in call.args[1]]
            for each in seen
        ]

    with ExitStack() as patches:
        assert actions(ModuleProfiler()) == actions()


def test_asking_dynamo_what_it_does_costs_no_reference():
    gc.collect()
    before = sys.getrefcount(None)
    for _ in range(1000):
        dynamo.dynamo_is_watching()
    assert sys.getrefcount(None) > before - 500
