"""`ModuleProfilerCallback` on the real Trainer, with a LoRA model."""

import inspect
import json
import pickle
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version

import pytest
import torch
from fake_time import FakeTime
from internals import pending_windows
from lora import BLOCKS, collate, lora_trainer, texts
from processes import script
from spending import Account, budget
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import our_warnings, rows, saved_profiles, scalars
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from lt_modprof import Alert, ModuleProfiler, load
from lt_modprof.huggingface import ModuleProfilerCallback
from lt_modprof.integrations.huggingface import trainer_callback

LORA = f"{BLOCKS}.0.attn.c_attn.lora_A.default"


def ours(trainer, key="modprof/step/wall_ms"):
    return [row for row in trainer.state.log_history if key in row]


def test_the_main_job(tmp_path, capsys):
    class Slow(TrainerCallback):
        def on_step_end(self, *_, **__):
            account.spend(0.03, "callback", "Slow")

        def on_log(self, args, state, control, logs, **_):
            heard.update(logs)

    def train(*callbacks):
        arguments = {
            "num_train_epochs": 2,
            "logging_steps": 4,
            "eval_strategy": "epoch",
            "save_strategy": "epoch",
        }
        trainer = lora_trainer(
            tmp_path, *callbacks, report_to=["tensorboard"] if callbacks else [], **arguments
        )
        attributes, began = {*vars(trainer), *vars(trainer.accelerator)}, time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - began
        assert not {
            name
            for name in {*vars(trainer), *vars(trainer.accelerator)} - attributes
            if hasattr(type(trainer), name)
        }
        return trainer, seconds

    account, heard, profiler = Account(), {}, ModuleProfilerCallback(watch=["*.lora_A.default"])
    alone, _ = train()
    capsys.readouterr()
    with our_warnings() as warned:
        trainer, seconds = train(profiler, Slow())
    result, printed = profiler.last_profile, capsys.readouterr().out
    assert not warned
    for with_us, without in zip(trainer.model.parameters(), alone.model.parameters(), strict=True):
        assert torch.equal(with_us, without)

    assert (result.steps, result.run.epoch, result.run.step) == (3, 1, 17)
    assert rows(result)[LORA].cpu.backward_ms > 0 and rows(result)[LORA].calls == rows(result)[""].calls == 1
    assert min(result.phases.optimizer_ms, result.data_wait_ms) > 0
    assert [row.cpu_ms > 30 for row in result.callbacks if row.name == "Slow"] == [True]
    assert load(tmp_path / "modprof") == result
    assert len(list(tmp_path.glob("modprof/*/*.pt.trace.json.gz"))) == 2

    measured = budget(result)
    assert measured["callback", "Slow"] == pytest.approx(account["callback", "Slow"], rel=0.1)
    assert {("validation", ""), ("checkpoint", ""), ("data", ""), ("logger", "TensorBoardCallback")} <= set(
        measured
    )
    assert trainer.state.log_history[-1]["train_runtime"] * 0.97 < sum(measured.values()) < seconds

    assert (
        [row["step"] for row in ours(trainer)]
        == [row["step"] for row in ours(trainer, "modprof/epoch/train_s")]
        == [12, 24]
    )
    assert ours(trainer)[-1].items() >= result.metrics(watch=["*.lora_A.default"]).items()
    assert (
        ours(trainer)[-1]["modprof/step/tokens_per_s"] > 5 * ours(trainer)[-1]["modprof/step/samples_per_s"]
    )
    assert ours(trainer, "loss") == ours(alone, "loss")
    assert {"modprof/step/wall_ms", "modprof/epoch/train_s"} <= heard.keys()
    (events,) = tmp_path.glob("runs/*/events*")
    for key in ("train/modprof/step/wall_ms", "train/modprof/epoch/train_s"):
        assert [step for step, _ in scalars(events)[key]] == [12, 24]
    assert "modprof/step" not in printed
    assert "The run took" in printed


@pytest.mark.parametrize(
    ("arguments", "sixth"), [({}, (33, 3)), ({"eval_strategy": "epoch"}, (28, 1))], ids=["spans", "evaluates"]
)
def test_epochs_of_one_batch(tmp_path, monkeypatch, arguments, sixth):
    class OneSecond(TrainerCallback):
        def on_step_begin(self, *_, **__):
            fake.now += 1

    fake = FakeTime(monkeypatch, window_s=0.25)
    trainer = lora_trainer(
        tmp_path, ModuleProfilerCallback(), OneSecond(), batches=1, num_train_epochs=36, **arguments
    )
    trainer.eval_dataset = texts(2)
    with our_warnings() as warned:
        trainer.train()
    windows = [(each.run.step, each.steps) for each in saved_profiles(tmp_path)]
    assert windows[:6] == [(0, 1), (1, 1), (2, 1), (3, 1), (4, 1), sixth]
    assert len(ours(trainer)) == len(windows) < 8
    assert len([text for text in warned if "windows are skipped" in text]) == 1


@pytest.mark.parametrize("failing_step", [8, 10])
def test_an_exception_after_the_window_does_not_cost_its_metrics(tmp_path, failing_step):
    class Failing(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == 8:
                pending_windows(profiler)[0].merged.result(120)
                time.sleep(1)
            if state.global_step == failing_step:
                raise KeyError

        def on_log(self, args, state, control, logs, **_):
            if "modprof/step/forward_ms" in logs:
                heard.append(state.global_step)

    heard, profiler = [], ModuleProfilerCallback()
    with pytest.raises(KeyError):
        lora_trainer(tmp_path, profiler, Failing()).train()
    assert heard == [min(failing_step, 9)]


def test_accumulation(tmp_path):
    profiler = ModuleProfilerCallback(every_n_train_steps=40)
    lora_trainer(tmp_path, profiler, batches=40, gradient_accumulation_steps=10).train()
    result = profiler.last_profile
    assert [step.phases.optimizer_ms > 0 for step in result.step_rows] == [False, False, True]
    assert [step.weight for step in result.step_rows] == pytest.approx([0.45, 0.45, 0.1])
    assert result.budget_steps == 40


def test_the_window_avoids_evaluations_and_checkpoints(tmp_path):
    profiler = ModuleProfilerCallback()
    lora_trainer(
        tmp_path, profiler, eval_strategy="steps", eval_steps=6, save_strategy="steps", save_steps=6
    ).train()
    assert (profiler.last_profile.steps, profiler.last_profile.run.step) == (3, 6)


def test_an_alert_stops_training_and_reaches_the_tracker(tmp_path):
    profiler = ModuleProfilerCallback(alerts=[Alert(step="wall", above_ms=0, action="stop")])
    trainer = lora_trainer(tmp_path, profiler, num_train_epochs=5, report_to=["tensorboard"])
    with pytest.warns(UserWarning, match="Stopping training"):
        trainer.train()
    assert trainer.state.global_step == 12
    (events,) = tmp_path.glob("runs/*/events*")
    assert EventAccumulator(str(events)).Reload().Tensors("modprof/alert/text_summary")


def test_mlflow_gets_metrics_and_alerts_in_one_run(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlruns").as_uri())
    profiler = ModuleProfilerCallback(alerts=[Alert(step="wall", above_ms=0)], log_report=True)
    with pytest.warns(UserWarning, match="alert at step 12: "):
        lora_trainer(tmp_path, profiler, report_to=["mlflow"]).train()
    (run,) = mlflow.MlflowClient(uri).search_runs(["0"])
    mlflow.set_tracking_uri(None)
    assert {"modprof/step/wall_ms", "modprof/epoch/train_s"} <= run.data.metrics.keys()
    assert {"modprof/alert", "modprof/findings"} <= run.data.tags.keys()
    assert list(tmp_path.glob("mlruns/0/*/artifacts/modprof/report.html"))
    assert profiler.last_profile.origin.framework_version == version("transformers")
    assert run.data.tags["modprof/alert_1"].startswith("step 12: ")


def test_a_resumed_run_keeps_its_place_and_its_state(tmp_path):
    arguments = {"num_train_epochs": 2, "batches": 24, "save_strategy": "steps", "save_steps": 30}
    lora_trainer(tmp_path, ModuleProfilerCallback(), **arguments).train()
    stored = json.loads((path := tmp_path / "checkpoint-30/modprof_state.json").read_text())
    assert stored["logged"] and "baseline" in stored
    path.write_text(json.dumps(stored | {"logged": ["from_the_checkpoint"]}))
    resumed = ModuleProfilerCallback(tmp_path / "again")
    with our_warnings() as warned:
        lora_trainer(tmp_path, resumed, **arguments).train(str(tmp_path / "checkpoint-30"))
    assert not warned
    assert (resumed.last_profile.run.epoch, resumed.last_profile.run.step) == (1, 35)
    assert "from_the_checkpoint" in resumed._state.state_dict()["logged"]


def test_evaluation_inside_training_and_alone(tmp_path):
    profiler = ModuleProfilerCallback(stages=("train", "validate", "predict"))
    trainer = lora_trainer(tmp_path, profiler, eval_strategy="epoch")
    with our_warnings() as warned:
        trainer.train()
        inside = load(tmp_path, "validate")
        metrics, predicted = trainer.evaluate(), trainer.predict(texts(24))
    assert not warned
    assert not [
        key for key in [*metrics, *predicted.metrics, *trainer.state.log_history[-1]] if "modprof" in key
    ]
    assert len(ours(trainer, "modprof/validate/step/wall_ms")) == 2
    assert load(tmp_path, "validate") != inside
    for result in (inside, load(tmp_path, "validate"), load(tmp_path, "predict")):
        assert (result.steps, rows(result)[LORA].calls, rows(result)[""].calls) == (3, 1, 1)
        assert result.phases.backward_ms == 0 < result.data_wait_ms
    assert profiler.last_profile.run.stage == "train"


def test_an_evaluation_that_is_not_profiled_says_how_once(tmp_path):
    trainer = lora_trainer(tmp_path, ModuleProfilerCallback)
    with our_warnings() as warned:
        trainer.evaluate()
        trainer.evaluate()
    assert len(warned) == 1 and "stages=('train', 'validate')" in warned[0]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_in_the_window_leaves_nothing_behind(tmp_path, error):
    class Raising(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == 6:
                assert torch.autograd._profiler_enabled()
                raise error

    trainer = lora_trainer(tmp_path, ModuleProfilerCallback(), raising := Raising())
    with pytest.raises(error):
        trainer.train()
    assert "training_step" not in vars(trainer) and not vars(raising)


def test_a_compiled_model(tmp_path):
    class Small(torch.nn.Module):  # GPT-2 would take far longer to compile
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(64, 4)

        def forward(self, input_ids, labels):
            return {"loss": self.embed(input_ids).square().mean()}

    def frames(*callbacks):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        lora_trainer(tmp_path, *callbacks, model=Small(), torch_compile_backend="aot_eager").train()
        return torch._dynamo.utils.counters["frames"]["total"]

    assert frames(profiler := ModuleProfilerCallback()) == frames() > 0
    assert rows(profiler.last_profile)[""].cpu.backward_ms > 0
    assert ("start_up", "compilation") in budget(profiler.last_profile)
    torch.compiler.reset()


def test_two_ranks(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(script("lora.py", tmp_path, RANK=rank, LOCAL_RANK=rank, **group))
            for rank in (0, 1)
        ]
        for process in ranks:
            output, _ = process.communicate(timeout=600)
            assert process.returncode == 0, output
    first, second = (json.loads((tmp_path / f"seen{rank}").read_text()) for rank in (0, 1))
    assert first == second
    assert first["with"]["collectives"] == first["without"]["collectives"] > 8
    assert (len(first["with"]["ours"]), first["stopped"]["steps"] < 400) == (1, True)
    assert len(load(tmp_path / "with1.json").ranks) == len(load(tmp_path / "with", "validate").ranks) == 2


def test_mistakes_get_a_clear_message(tmp_path):
    with pytest.raises(TypeError, match=r"lt_modprof\.huggingface\.ModuleProfilerCallback"):
        lora_trainer(tmp_path, ModuleProfiler())
    (trainer := lora_trainer(tmp_path)).add_callback(ModuleProfiler())
    with pytest.raises(TypeError, match="is for Lightning's Trainer"):
        trainer.train()
    with pytest.raises(ValueError, match="has no test loop"):
        lora_trainer(tmp_path, ModuleProfilerCallback(stages=["test"]))
    with pytest.raises(ValueError, match="only one"):
        lora_trainer(tmp_path, ModuleProfilerCallback(), ModuleProfilerCallback()).train()
    assert inspect.signature(ModuleProfilerCallback) == inspect.signature(ModuleProfiler)


def test_transformers_is_optional():
    program = "import sys; sys.modules['transformers'] = None; import lt_modprof.cli, lt_modprof.huggingface"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "lt_modprof.huggingface needs the package transformers" in result.stderr


def test_a_callback_may_save_all_its_attributes_as_its_state(tmp_path):
    class Counting(TrainerCallback, ExportableState):
        steps = 0

        def on_step_end(self, *_, **__):
            self.steps += 1

        def state(self):
            return {"args": {}, "attributes": vars(self)}

    class Doubling(Counting):
        def on_step_end(self, *_, **__):
            super().on_step_end()
            super().on_step_end()

    before, profiler = dict(vars(Counting)), ModuleProfilerCallback()
    lora_trainer(tmp_path, profiler, Counting(), Doubling(), save_strategy="epoch").train()
    saved = json.loads((tmp_path / "checkpoint-12/trainer_state.json").read_text())["stateful_callbacks"]
    assert [saved[name]["attributes"] for name in ("Counting", "Doubling")] == [{"steps": 12}, {"steps": 24}]
    assert {("callback", "Counting"), ("callback", "Doubling")} <= budget(profiler.last_profile).keys()
    assert vars(Counting) == before


@pytest.mark.parametrize("place", ["data_collator", "compute_metrics"])
def test_an_exception_in_a_lone_evaluation_leaves_nothing_behind(tmp_path, place):
    def failing(*given):
        calls.append(torch.autograd._profiler_enabled())
        if place == "compute_metrics" or len(calls) == 9:
            raise KeyError(place)
        return collate(*given)

    calls, trainer = [], lora_trainer(tmp_path, ModuleProfilerCallback(stages="validate"))
    trainer.preprocess_logits_for_metrics = lambda logits, labels: labels
    setattr(trainer, place, failing)
    with pytest.raises(KeyError):
        trainer.evaluate()
    assert calls[-1] == (place == "data_collator")
    assert not torch.autograd._profiler_enabled() and "prediction_step" not in vars(trainer)


def test_a_loop_that_ends_with_no_hook_does_not_swallow_the_next(tmp_path):
    trainer = lora_trainer(tmp_path, ModuleProfilerCallback(stages=("validate", "predict")))
    trainer.evaluation_loop(trainer.get_eval_dataloader(), "mine", prediction_loss_only=True)
    trainer.predict(texts(24))
    assert load(tmp_path, "validate").steps == load(tmp_path, "predict").steps == 3


@pytest.mark.parametrize("place", ["optimizer", "lr_scheduler"])
def test_an_exception_in_a_step_that_no_method_lies_around(tmp_path, place):
    def fail_in_the_window(*_):
        if torch.autograd._profiler_enabled():
            raise KeyError(place)
        return 1.0

    trainer = lora_trainer(tmp_path, ModuleProfilerCallback())
    optimizer = trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    if place == "optimizer":
        optimizer.register_step_post_hook(fail_in_the_window)
    else:
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, fail_in_the_window)
    with pytest.raises(KeyError, match=place):
        trainer.train()
    assert not torch.autograd._profiler_enabled() and "training_step" not in vars(trainer)
    assert "step" not in vars(type(trainer.lr_scheduler))


def test_a_lone_evaluation_of_one_batch_says_why_nothing_was_recorded(tmp_path):
    profiler = ModuleProfilerCallback(stages="validate")
    trainer = lora_trainer(tmp_path, profiler)
    with our_warnings() as warned:
        trainer.evaluate(texts(2))
    assert ["only after its first batch" in text for text in warned] == [True]
    assert profiler.last_profile is None
    with our_warnings() as warned:
        trainer.evaluate(texts(4))
    assert not warned and not profiler.last_profile.run.cold
    assert profiler.last_profile.steps == 1


def test_resuming_from_the_newest_checkpoint_restores_the_state(tmp_path):
    arguments = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 20}
    lora_trainer(tmp_path, ModuleProfilerCallback(), **arguments).train()
    path = max(tmp_path.glob("checkpoint-*/modprof_state.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"logged": ["from_the_checkpoint"]}))
    resumed = ModuleProfilerCallback(tmp_path / "again")
    with our_warnings():
        lora_trainer(tmp_path, resumed, **arguments).train(resume_from_checkpoint=True)
    assert "from_the_checkpoint" in resumed._state.state_dict()["logged"]


def test_a_subclasss_own_predict_is_a_prediction(tmp_path):
    trainer = lora_trainer(tmp_path, ModuleProfilerCallback(stages=("validate", "predict")))
    trainer.evaluation_loop(trainer.get_test_dataloader(texts(24)), description="Prediction")
    assert load(tmp_path).run.stage == "predict"
    assert "prediction_step" not in vars(trainer)


def test_a_training_that_bypasses_train_goes_on_with_a_warning(tmp_path):
    trainer = lora_trainer(tmp_path, profiler := ModuleProfilerCallback())
    with our_warnings() as warned:
        inspect.unwrap(type(trainer).train)(trainer)
    assert ["did not begin in transformers' Trainer.train()" in text for text in warned] == [True]
    assert (trainer.state.global_step, profiler.last_profile) == (12, None)


def test_a_hook_may_evaluate_with_another_trainer(tmp_path):
    class Judging(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 2:
                judge.evaluate()

    judge = lora_trainer(tmp_path / "judge", ModuleProfilerCallback(stages="validate"))
    with our_warnings() as warned:
        lora_trainer(tmp_path / "main", ModuleProfilerCallback(), Judging()).train()
    assert not warned
    assert [load(tmp_path / name).run.stage for name in ("main", "judge")] == ["train", "validate"]


@pytest.mark.parametrize("place", ["forward", "optimizer"])
def test_a_search_for_the_batch_size_begins_again_after_running_out_of_memory(tmp_path, capsys, place):
    def fail_once(*_):
        if torch.autograd._profiler_enabled() and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    failed, profiler = [], ModuleProfilerCallback()
    trainer = lora_trainer(tmp_path, profiler, auto_find_batch_size=True)
    if place == "forward":
        trainer.model.register_forward_hook(fail_once)
    else:
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
        trainer.optimizer.register_step_pre_hook(fail_once)
    trainer.train()
    assert failed and "lt_modprof: out of memory" in capsys.readouterr().err
    assert profiler.last_profile.steps == 3


def test_a_callback_that_is_unpickled_in_a_new_process_follows_the_trainer(monkeypatch):
    pickled, followed = pickle.dumps(ModuleProfilerCallback()), []
    monkeypatch.setattr(trainer_callback, "follow_calls", followed.append)
    pickle.loads(pickled)
    assert followed == [trainer_callback.Trainer]
