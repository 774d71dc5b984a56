import itertools
import sys
import threading

import lightning
import pytest
import pytorch_lightning
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader
from training import (
    QUIET,
    WIDTH,
    At,
    Block,
    Model,
    Planted,
    Stream,
    blocks,
    fit,
    loader,
    new_trainer,
    operator_names,
    our_warnings,
    owners_of,
    rows,
    scalars,
)

from lt_modprof import ModuleProfiler, load, profile
from lt_modprof.recording import delivery
from lt_modprof.recording.plan import Plan, UpcomingBatches, plan_window, step_weights

LINEARS = {"net.0.fc", "net.1.fc"}


def windows(folder):
    return sorted(path.name.removesuffix("-rank0") for path in folder.glob("modprof/*-rank*"))


@pytest.mark.parametrize(("accumulate", "steps"), [(2, 4), (4, 4), (10, 3)])
def test_gradient_accumulation_spreads_the_optimizer(tmp_path, accumulate, steps):
    slow = Planted(forward=0.4)

    class SlowOptimizer(Model):
        def on_before_optimizer_step(self, optimizer):
            if torch.autograd._profiler_enabled():
                slow.sleep("forward")

    result = fit(tmp_path, SlowOptimizer(), loader(20), trainer={"accumulate_grad_batches": accumulate})[
        0
    ].last_profile
    assert result.steps == steps
    assert rows(result)["net"].calls == pytest.approx(1)
    per_optimizer_step = sum(slow.took["forward"]) / len(slow.took["forward"])
    assert result.phases.optimizer_ms == pytest.approx(per_optimizer_step / accumulate, rel=0.05)


@given(
    st.integers(0, 4),
    st.integers(0, 3),
    st.integers(1, 4),
    st.integers(1, 40),
    st.integers(1, 9),
    st.integers(1, 12),
)
def test_every_plan_fits_and_holds_an_optimizer_step_and_no_validation(
    wait, warmup, active, length, validate, accumulate
):
    outlook = UpcomingBatches(
        left=length, epoch_length=length, validate_every=validate, accumulate=accumulate
    )
    plan = plan_window(Plan(wait, warmup, active), outlook)
    recorded = range(plan.first_active + 1, plan.length + 1)  # counted from 1
    assert plan.active >= 1
    assert recorded[-1] <= length
    assert recorded[-1] % accumulate == 0 or recorded[-1] == length
    assert all(batch % validate for batch in recorded[:-1])
    assert sum(step_weights([batch % accumulate == 0 for batch in recorded], accumulate)) == pytest.approx(1)


def test_manual_optimization_with_two_optimizers(tmp_path):
    class Adversaries(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for block, optimizer in zip(self.net, self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(block(batch).sum())
                optimizer.step()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.net[0].parameters()), torch.optim.SGD(self.net[1].parameters())

    result = fit(tmp_path, Adversaries(), trainer={"max_steps": 12})[0].last_profile
    assert result.steps == 3
    assert owners_of(result, "AddmmBackward0") == LINEARS
    assert {op.name for op in result.operators if op.phase == "optimizer"} >= {"aten::addcdiv_", "aten::add_"}


def test_mixed_precision(tmp_path):
    result = fit(tmp_path, trainer={"precision": "bf16-mixed"})[0].last_profile
    assert owners_of(result, "ToCopyBackward0") >= LINEARS


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"val_check_interval": 1}, 1),
        ({"val_check_interval": 2}, 2),
        ({"val_check_interval": 6}, 3),
        ({"val_check_interval": 7, "check_val_every_n_epoch": None}, 3),
        ({"val_check_interval": 3, "accumulate_grad_batches": 4}, 3),
    ],
)
def test_validation_neither_leaks_into_a_window_nor_prevents_it(tmp_path, options, steps):
    class Watchful(Model):
        def validation_step(self, batch):
            assert not torch.autograd._profiler_enabled()
            super().validation_step(batch)

    stopper = EarlyStopping("modprof/step/wall_ms", patience=99, strict=False)
    options |= {"num_sanity_val_steps": 2, "max_epochs": 2}
    result = fit(tmp_path, Watchful(), loader(16), loader(2), [stopper], options)[0].last_profile
    assert (result.run.epoch, result.steps) == (1, steps)
    assert rows(result)["net"].calls == pytest.approx(1)
    assert "aten::cumsum" not in operator_names(result)
    assert stopper.best_score.isfinite()


def test_validation_that_nobody_could_foresee_ends_the_window_early(tmp_path):
    def validate_after_this_batch(trainer, model):
        trainer.val_check_batch = 7

    result = fit(tmp_path, validation=loader(2), callbacks=[At(validate_after_this_batch)])[0].last_profile
    assert (result.steps, rows(result)["net"].calls) == (2, 1)
    assert "aten::cumsum" not in operator_names(result)


def test_an_epoch_that_is_cut_short_keeps_its_whole_steps(tmp_path):
    class Quitter(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 7 else None

    result = fit(tmp_path, Quitter())[0].last_profile
    assert result.steps == 2
    assert sum(op.calls for op in result.operators if op.name == "aten::stack") == 1


def test_stopping_before_the_window_says_so(tmp_path):
    with pytest.warns(UserWarning, match="nothing was recorded"):
        profiler, _ = fit(
            tmp_path, callbacks=[At(lambda trainer, _: setattr(trainer, "should_stop", True), 3)]
        )
    assert profiler.last_profile is None


def test_a_short_epoch_of_unknown_length(tmp_path):
    fit(tmp_path, data=DataLoader(Stream(8), batch_size=2), trainer={"max_epochs": 2})
    assert [load(folder).steps for folder in sorted(tmp_path.glob("modprof/*-rank*"))] == [1, 3]


def test_an_endless_dataset(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    options = {"max_steps": 60, "max_epochs": -1, "logger": logger}
    fit(
        tmp_path,
        data=DataLoader(Stream(), batch_size=2),
        trainer=options,
        dirpath=tmp_path / "modprof",
        every_n_train_steps=20,
    )
    assert windows(tmp_path) == ["epoch0000-step000005", "epoch0000-step000025", "epoch0000-step000045"]
    assert [step // 20 for step, _ in scalars(logger.log_dir)["modprof/cpu_ms/net.N.fc"]] == [0, 1, 2]


def test_every_n_train_steps_counts_across_short_epochs(tmp_path):
    fit(tmp_path, data=loader(4), trainer={"max_epochs": 8}, every_n_train_steps=16)
    assert windows(tmp_path) == ["epoch0001-step000005", "epoch0005-step000021"]


def test_batches_from_something_that_is_no_dataloader(tmp_path):
    result = fit(tmp_path, data=torch.ones(10, 2, WIDTH))[0].last_profile
    assert result.totals.data_wait_ms > 0
    assert result.clock.data_wait_ms > 0


def test_a_training_step_that_fetches_for_itself(tmp_path):
    class Fetcher(Model):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

        validation_step = lightning.LightningModule.validation_step

    result = fit(tmp_path, Fetcher())[0].last_profile
    assert result.steps == 3
    assert {op.phase for op in result.operators if op.name == "aten::stack"} == {"data"}


@pytest.mark.filterwarnings("ignore:lt_modprof.*first step")
def test_fast_dev_run(tmp_path):
    profiler, _ = fit(tmp_path, validation=loader(2), trainer={"fast_dev_run": True, "logger": True})
    assert profiler.last_profile.steps == 1
    assert windows(tmp_path) == ["epoch0000-step000000"]


@pytest.mark.parametrize(
    ("saved_at", "resumed"), [(10, "epoch0001-step000015"), (12, "epoch0001-step000017")]
)
def test_resuming(tmp_path, saved_at, resumed):
    saver = ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=saved_at if saved_at != 10 else None, save_top_k=-1
    )
    fit(tmp_path / "first", callbacks=[saver], trainer={"max_epochs": 2, "enable_checkpointing": True})
    with our_warnings() as warned:
        new_trainer(tmp_path, ModuleProfiler(), max_epochs=2).fit(
            Model(), loader(), ckpt_path=tmp_path / f"step={saved_at}.ckpt"
        )
    assert windows(tmp_path) == [resumed]
    assert not warned


def test_fit_twice_and_validate_between(tmp_path):
    model = Model()
    profiler, trainer = fit(tmp_path, model)
    trainer.validate(model, loader(2), verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader())
    new_trainer(tmp_path, profiler).fit(Model(Block()), loader())
    assert windows(tmp_path) == [
        "epoch0000-step000005",
        "epoch0000-step000005-rank0-v1",
        "epoch0001-step000015",
    ]
    assert load(tmp_path / "modprof") == profiler.last_profile
    assert "net.fc" in rows(profiler.last_profile)


class Tunable(Model):
    validation_step = lightning.LightningModule.validation_step

    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 0.01, 2

    def train_dataloader(self):
        return DataLoader(torch.ones(200, WIDTH), batch_size=self.batch_size)


def test_the_tuner(tmp_path):
    model, profiler = Tunable(), ModuleProfiler(wait=0, dataloader_workers=True)
    trainer = new_trainer(tmp_path, profiler)
    Tuner(trainer).lr_find(model, num_training=15)
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    assert windows(tmp_path) == []
    trainer.fit(model)
    assert profiler.last_profile.steps == 3


def test_lightning_cli(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(f"""
trainer:
  accelerator: cpu
  max_epochs: 3
  limit_train_batches: 6
  default_root_dir: {tmp_path}
  callbacks:
    - class_path: lt_modprof.ModuleProfiler
      init_args:
        dirpath: {tmp_path}/modprof
        active: 2
        ranks: all
        watch: net.*
        stages: train
        alerts:
          - {{module: "net.*", increase_pct: 20}}
          - {{step: wall, above_ms: 0, action: stop}}
          - {{module: net, above_ms: 0, action: builtins.print}}
""")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", str(tmp_path / "config.yaml")])
    with pytest.warns(UserWarning, match="Stopping training"):
        cli = LightningCLI(Tunable)
    assert windows(tmp_path) == ["epoch0000-step000004"]
    assert "modprof/total_cpu_ms/net.0" in cli.trainer.callback_metrics


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_lazy_modules(tmp_path):
    net = nn.Sequential(nn.LazyLinear(WIDTH), torch.jit.script(Block()), nn.Linear(WIDTH, 1))
    result = fit(tmp_path, Model(net))[0].last_profile
    found = rows(result)
    assert (found["net.0"].type, found["net.1"].type) == ("Linear", "Block")
    assert found["net.1"].cpu.forward_ms > 0
    assert found["net.1"].cpu.backward_ms > 0
    assert {
        op.module for op in result.operators if "Tanh" in op.name or "DifferentiableGraph" in op.name
    } == {"net.1"}


@pytest.mark.filterwarnings("ignore:lt_modprof.*first step")
def test_a_lazy_module_that_is_first_run_in_the_window(tmp_path):
    result = fit(tmp_path, Model(nn.Sequential(nn.LazyLinear(2), nn.LazyLinear(3))), loader(1))[
        0
    ].last_profile
    assert (
        owners_of(result, "AddmmBackward0") == {row.group for row in result.modules[2:]} == {"net.0", "net.1"}
    )


def test_a_trainer_from_pytorch_lightning(tmp_path):
    class Standalone(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = blocks()

        training_step, configure_optimizers = Model.training_step, Model.configure_optimizers

    trainer = pytorch_lightning.Trainer(
        **QUIET, max_epochs=1, default_root_dir=tmp_path, callbacks=[ModuleProfiler()]
    )
    trainer.fit(Standalone(), loader())
    assert trainer.callback_metrics["modprof/backward_cpu_ms/net.N.fc"] > 0


@pytest.mark.parametrize("with_fabric", [False, True])
def test_a_loop_without_the_trainer(tmp_path, with_fabric):
    model, data = blocks(), loader(12)
    optimizer = torch.optim.AdamW(model.parameters())
    if with_fabric:
        fabric = lightning.Fabric(accelerator="cpu", devices=1)
        (model, optimizer), data = fabric.setup(model, optimizer), fabric.setup_dataloaders(data)
    with profile(model, tmp_path) as session:
        for index, batch in enumerate(data):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            session.step()
            assert (session.last_profile is not None) == (index >= 7)
    result = session.last_profile
    assert owners_of(result, "AddmmBackward0") == {"0.fc", "1.fc"}
    assert (result.steps, result.clock.steps, rows(result)[""].type) == (3, 6, "Sequential")
    assert min(result.phases.optimizer_ms, result.phases.data_ms, result.clock.data_wait_ms) > 0
    assert load(tmp_path) == result


@pytest.mark.parametrize(("batches", "found"), [(4, []), (7, [2]), (27, [3, 3, 2])])
def test_a_loop_of_any_length(tmp_path, batches, found):
    model = blocks()
    with our_warnings() as warned, profile(model, tmp_path, every_n_train_steps=10) as session:
        for batch in itertools.islice(Stream(), batches):
            model(batch)
            session.step()
    assert [load(folder).steps for folder in sorted(tmp_path.glob("*-rank*"))] == found
    assert ["Nothing was recorded" in text for text in warned] == ([] if found else [True])


def test_a_monitor_finds_its_key_at_the_very_first_validation(tmp_path):
    stopper = EarlyStopping("modprof/step/wall_ms", patience=99)
    fit(
        tmp_path,
        data=loader(20),
        validation=loader(1),
        callbacks=[stopper],
        trainer={"val_check_interval": 0.25},
    )
    assert stopper.best_score < 1e9


def test_manual_accumulation_is_learned(tmp_path):
    class Accumulating(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch))
            if batch_idx % 10 == 9:
                self.optimizers().step()

    fit(tmp_path, Accumulating(), loader(20), trainer={"max_epochs": 2})
    first, second = map(load, sorted(tmp_path.glob("modprof/*-rank*")))
    assert "no optimizer step" in str(first)
    assert "modprof/step/optimizer_ms" not in first.metrics()
    assert [op.calls for op in second.operators if op.name == "aten::addcdiv_"] == [pytest.approx(4 / 10)]


def test_an_epoch_that_may_never_end_still_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "_EARLY_LOG_AFTER_S", 1e9)  # which may or may not come first
    logger = TensorBoardLogger(tmp_path)
    fit(tmp_path, data=DataLoader(Stream(), batch_size=2), trainer={"max_steps": 1050, "logger": logger})
    assert [step for step, _ in scalars(logger.log_dir)["modprof/step/wall_ms"]] == [7 + 1000]


def test_only_the_training_threads_outermost_fetch_is_data_wait(tmp_path):
    class Nested(Stream):
        def __iter__(self):
            return iter(loader(10))

    model = Planted(forward=0.05)
    with profile(model, tmp_path) as session:
        for batch in DataLoader(Nested(), batch_size=None):
            background = threading.Thread(
                target=list, args=[DataLoader([batch], batch_size=None, collate_fn=model)]
            )
            background.start()
            background.join()
            session.step()
    result = session.last_profile
    assert result.totals.data_wait_ms < result.totals.wall_ms - 50
    assert result.clock.data_wait_ms < result.clock.wall_ms - 50
