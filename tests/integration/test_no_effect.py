"""Training with the callback is training without it."""

import copy
import io
import pickle
import random
import signal

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from training import WIDTH, At, Block, Model, fit, loader, new_trainer, our_warnings, owners_of, rows

from lt_modprof import ModuleProfiler, profile
from lt_modprof.capture import torch_internals
from lt_modprof.recording import trainer_internals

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
    owners = [trainer.strategy, loop, loop.val_loop, *model.modules()]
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


@pytest.fixture(params=["call override", "hooks"])
def mechanism(request, monkeypatch):
    if request.param == "hooks":
        monkeypatch.setattr(torch_internals, "overridable_call", lambda module: None)
        monkeypatch.setattr(torch_internals, "range_class", lambda: torch.profiler.record_function)
    return request.param


def test_copies_made_in_mid_window_are_independent(tmp_path, mechanism):
    copies = []

    def duplicate(trainer, model):
        file = io.BytesIO()
        torch.save(model.net[0], file)
        assert mechanism == "hooks" or b"lt_modprof" not in file.getvalue() + pickle.dumps(model.net[1])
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


def test_pruning_in_mid_window(tmp_path, mechanism):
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
    monkeypatch.setattr(trainer_internals, "_epoch_loop", lambda trainer: None)
    result = fit(tmp_path, validation=loader(2), trainer={"val_check_interval": 6})[0].last_profile
    assert (result.steps, rows(result)["net"].calls) == (3, 1)
    assert result.clock.data_wait_ms is None
    assert result.metrics()["modprof/step/data_wait_ms"] == result.totals.data_wait_ms > 0
