"""Validation, test and predict loops, inside `fit` and alone."""

import copy
import json
import multiprocessing

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from spending import budget
from torch import nn
from torch.utils.data import DataLoader
from training import (
    WIDTH,
    At,
    Model,
    Stream,
    fit,
    loader,
    new_trainer,
    operator_names,
    our_warnings,
    owners_of,
    rows,
    scalars,
)

from lt_modprof import Alert, ModuleProfiler, load
from lt_modprof.cli import main
from lt_modprof.integrations.lightning.evaluation_loop import EvaluationLoop
from lt_modprof.recording import delivery
from lt_modprof.recording.pipeline import worker
from lt_modprof.reporters.metrics import key_in, key_names
from lt_modprof.reporters.tensorboard.catalog import Catalog, roots

LINEARS = {"net.0.fc", "net.1.fc"}


class Evaluated(Model):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Softmax(-1)  # training never calls it

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", self.head(self.net(batch)).cumsum(0).mean())

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.head(self.net(batch))


def windows(folder):
    return sorted(path.name for path in folder.glob("**/*-rank0*"))


def test_validation_inside_fit_stays_apart_from_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(delivery, "_EARLY_LOG_AFTER_S", 1e9)  # which a busy machine reaches
    logger = TensorBoardLogger(tmp_path)
    options = {"logger": logger, "max_epochs": 2, "val_check_interval": 0.5, "num_sanity_val_steps": 2}
    with our_warnings() as warned:
        profiler, trainer = fit(
            tmp_path,
            Evaluated(),
            loader(20),
            [loader(6), loader(6)],
            trainer=options,
            stages=("train", "validate"),
        )
    assert not warned
    assert windows(tmp_path) == [
        "epoch0000-step000005-rank0",
        "epoch0001-step000025-rank0",
        "validate-epoch0000-step000005-rank0",  # one for each epoch, of its two validations
        "validate-epoch0001-step000017-rank0",
    ]
    training, validation = load(tmp_path), load(tmp_path, stage="validate")
    assert profiler.last_profile == training == load(tmp_path, "train")
    assert (training.run.stage, validation.run.stage, validation.steps) == ("train", "validate", 3)
    assert "aten::cumsum" in operator_names(validation) - operator_names(training)
    assert owners_of(validation, "aten::linear") == LINEARS
    assert (rows(validation)["head"].calls, validation.phases.backward_ms) == (1, 0)
    assert (validation.clock.steps, training.clock.steps) == (6, 14)
    assert validation.budget_steps == training.budget_steps == 40

    logged = scalars(logger.log_dir)
    assert [step for step, _ in logged["modprof/validate/cpu_ms/head"]] == [9, 29]
    assert [step for step, _ in logged["modprof/cpu_ms/net.N.fc"]] == [19, 39]
    assert "modprof/cpu_ms/head" not in logged
    assert {*training.metrics(), *validation.metrics()} <= trainer.callback_metrics.keys()
    assert not training.metrics().keys() & validation.metrics().keys()
    assert "--stage validate" in capsys.readouterr().out

    state = profiler.state_dict()
    for stage, part in (("train", state), ("validate", state["stages"]["validate"])):
        assert ("head" in part["logged"]) == (stage == "validate")
        assert all(json.loads(each)["run"]["stage"] == stage for each in part["baseline"])
    (resumed := ModuleProfiler(stages=("train", "validate"))).load_state_dict(state)
    assert resumed.state_dict() == state

    assert main(["report", str(tmp_path), "--stage", "validate", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["run"]["stage"] == "validate"
    assert main(["diff", str(tmp_path), str(tmp_path), "--stage", "test"]) == 2
    assert "no window of the stage test, only of train and validate" in capsys.readouterr().err
    with pytest.raises(ValueError, match="it is of the stage validate, not train"):
        load(next(tmp_path.glob("**/validate-*/*.pt.trace.json.gz")), stage="train")
    listed = {
        run.name.rpartition("/")[2]: len(run.windows)
        for run in Catalog(roots(str(tmp_path), None)).runs().values()
    }
    assert listed == {"modprof": 2, "validate": 2}


@pytest.mark.parametrize("inference_mode", [True, False])
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_a_loop_alone_returns_what_it_did_before(tmp_path, capsys, stage, inference_mode):
    def run(*callbacks):
        trainer = new_trainer(tmp_path, *callbacks, inference_mode=inference_mode)
        returned = getattr(trainer, stage)(model, [loader(6), loader(7)])
        return [torch.cat(each).tolist() for each in returned] if stage == "predict" else returned

    model, profiler = Evaluated(), ModuleProfiler(stages=[stage])
    with our_warnings() as warned:
        assert run(profiler) == run()
    result = profiler.last_profile
    assert not warned
    assert (result.run.stage, result.steps, result.budget_steps) == (stage, 3, 13)
    assert result == load(tmp_path)
    assert owners_of(result, "aten::linear") == LINEARS
    assert rows(result)[""].calls == rows(result)["head"].calls == 1
    assert result.totals.data_wait_ms > 0
    assert {kind for kind, _ in budget(result)} <= {"train", "data", "start_up", "profiler", "other"}
    assert all(key.startswith(f"modprof/{stage}/") for key in result.metrics())
    assert f"--stage {stage}" in capsys.readouterr().out


@pytest.mark.parametrize("batches", [4, 20])
def test_a_loop_of_unknown_length(tmp_path, batches):
    profiler = ModuleProfiler(stages="test")
    new_trainer(tmp_path, profiler).test(Evaluated(), DataLoader(Stream(batches)))
    assert profiler.last_profile.steps == (3 if batches == 20 else 1)


def test_training_stays_the_last_profile_after_a_test(tmp_path):
    profiler, trainer = fit(tmp_path, model := Evaluated(), stages=("train", "test"))
    trainer.test(model, loader())
    assert profiler.last_profile == load(tmp_path)
    assert (load(tmp_path).run.stage, load(tmp_path, "test").run.stage) == ("train", "test")


def test_validation_alone_inside_fit_can_be_monitored_and_has_the_budget(tmp_path):
    stopper = EarlyStopping(
        "modprof/validate/step/wall_ms", min_delta=1e9, patience=1, check_on_train_epoch_end=False
    )
    profiler, trainer = fit(
        tmp_path, Evaluated(), None, loader(), [stopper], {"max_epochs": 9}, stages=["validate"]
    )
    assert trainer.current_epoch == 2
    assert all(name.startswith("validate-") for name in windows(tmp_path))
    assert (profiler.last_profile.budget_steps, profiler.last_profile.budget_stage) == (20, "train")


def test_periodic_windows_take_the_first_validation_of_each_period(tmp_path):
    options = {"val_check_interval": 10}
    fit(
        tmp_path,
        Evaluated(),
        loader(40),
        loader(),
        trainer=options,
        stages=["validate"],
        every_n_train_steps=20,
    )
    assert len(windows(tmp_path)) == 2


def test_one_line_says_how_to_turn_it_on_unless_it_has_trained(tmp_path):
    trainer, model = new_trainer(tmp_path, ModuleProfiler()), Evaluated()
    with our_warnings() as warned:
        trainer.test(model, loader())
        trainer.predict(model, loader())
    assert len(warned) == 1 and "stages=('train', 'test')" in warned[0]
    assert not windows(tmp_path)
    with our_warnings() as warned:
        fit(tmp_path, model)[1].test(model, loader())
    assert not warned


def test_a_compiled_model_is_not_compiled_again_for_us(tmp_path):
    def graphs(*callbacks):
        torch.compiler.reset()
        model, compiled = Evaluated(), []
        model.net = torch.compile(model.net, backend=lambda graph, _: compiled.append(graph) or graph.forward)
        data = DataLoader([torch.ones(2 + index % 3, WIDTH) for index in range(10)], batch_size=None)
        new_trainer(tmp_path, *callbacks).fit(model, data, data)
        return len(compiled)

    assert graphs(ModuleProfiler(stages=("train", "validate"))) == graphs()
    assert rows(load(tmp_path, "validate"))["net"].compiled
    torch.compiler.reset()


def test_keys_of_any_stage_fit_every_tracker():
    (key,) = key_names(["x" * 75], "validate").values()
    assert len(key_in("validate", f"modprof/backward_cuda_ms/{key}")) == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": ["fit"]}, "each of stages must be 'train', 'validate', 'test' or 'predict', not 'fit'"),
        ({"stages": []}, "at least one stage"),
        ({"stages": None}, "stages must be names"),
        ({"stages": ["test"], "alerts": [Alert(step="wall", above_ms=1)]}, "are for training"),
    ],
)
def test_bad_stages(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ModuleProfiler(**options)


@pytest.mark.parametrize("stages", [("train",), ("train", "test")])
@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_a_callback_may_call_the_trainer_in_mid_fit(tmp_path, capsys, hook, stages):
    class Fed(Evaluated):  # such a call makes Lightning ask for the training data again
        def train_dataloader(self):
            return loader()

    def test_a_copy(trainer, model):
        state = copy.copy(trainer.state)
        trainer.test(Fed(), loader(), verbose=False)
        trainer.strategy.connect(model)
        trainer.state = state

    profiler = ModuleProfiler(stages=stages)
    trainer = new_trainer(tmp_path, LambdaCallback(**{hook: test_a_copy}), profiler, max_epochs=2)
    users = trainer.profiler
    with our_warnings() as warned:
        trainer.fit(Fed())
    result = profiler.last_profile
    assert not warned and trainer.profiler is users
    assert (result.run.epoch, result.budget_steps) == (1, 20)
    assert profiler.state_dict()["logged"] and ("validation", "") in budget(result)
    assert any(name.startswith("test-") for name in windows(tmp_path)) == ("test" in stages)
    assert "training steps" in capsys.readouterr().out


def test_a_sanity_check_in_mid_fit_is_no_training(tmp_path):
    def check(trainer, model):
        trainer.sanity_checking = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True

    result = fit(tmp_path, Evaluated(), loader(), loader(), [At(check, batch=1)])[0].last_profile
    assert result.budget_steps == 10
    assert "aten::cumsum" not in operator_names(result)


def test_a_forked_test_knows_of_the_forked_fit_before_it(tmp_path):
    def in_child(call):
        (child := multiprocessing.get_context("fork").Process(target=call)).start()
        child.join(120)
        assert child.exitcode == 0

    profiler = ModuleProfiler(stages=("train", "test"))
    trained = fit(tmp_path)[0].last_profile
    in_child(lambda: profiler._spawn_result.send(trained))
    in_child(lambda: new_trainer(tmp_path, profiler).test(Evaluated(), loader()))
    assert load(tmp_path, "test") and profiler.last_profile == trained


def test_one_worker_serves_all_stages_and_epochs(tmp_path, monkeypatch):
    launch, launched = worker._launch, []
    monkeypatch.setattr(worker, "_launch", lambda paths: launched.append(paths) or launch(paths))
    with our_warnings() as warned:
        fit(
            tmp_path,
            Evaluated(),
            validation=loader(),
            stages=("train", "validate"),
            trainer={"max_epochs": 3},
        )
    assert not warned
    assert len(list(tmp_path.rglob("*.pt.trace.json.gz"))) == 6
    (leftovers,) = launched
    assert len(set(leftovers)) == 4  # each stage's scratch folder and unfinished file


def test_a_stage_that_fails_leaves_the_worker_to_the_other(tmp_path, monkeypatch):
    monkeypatch.setattr(EvaluationLoop, "end_batch", lambda _: 1 / 0)
    with our_warnings() as warned:
        profiler, _ = fit(
            tmp_path,
            Evaluated(),
            validation=loader(),
            stages=("train", "validate"),
            trainer={"max_epochs": 2},
        )
    assert ["ZeroDivisionError" in text for text in warned] == [True]
    assert profiler.last_profile.run.epoch == 1
    assert len(list(tmp_path.rglob("*.pt.trace.json.gz"))) == 2
