"""The run's budget, against a job's own account of where it slept."""

import copy
import pickle
import threading
import time
from types import SimpleNamespace
from typing import get_args

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler
from spending import Account, SlowCallback, SlowData, SlowDisk, SlowLogger, SlowModel, budget
from torch.utils.data import DataLoader
from training import WIDTH, At, Model, blocks, fit, loader, new_trainer, our_warnings, profile_steps

from lt_modprof import ModuleProfiler, load
from lt_modprof.profiles.schema import BudgetKind
from lt_modprof.recording.timing.budget import Budget

pytestmark = pytest.mark.xdist_group("budget")


@pytest.fixture(scope="module", params=[None, "simple"])
def job(request, tmp_path_factory):
    folder, account, profiler = tmp_path_factory.mktemp("job"), Account(), ModuleProfiler(every_n_epochs=5)
    logger = SlowLogger(account)
    trainer = new_trainer(
        folder,
        profiler,
        SlowCallback(account),
        logger=logger,
        log_every_n_steps=1,
        max_epochs=2,
        num_sanity_val_steps=1,
        enable_checkpointing=True,
        plugins=[SlowDisk(account)],
        profiler=request.param,
    )
    model, data, began = SlowModel(account), SlowData(account), time.perf_counter()
    trainer.fit(model, datamodule=data)
    seconds = time.perf_counter() - began
    return SimpleNamespace(**locals(), result=profiler.last_profile)


def test_it_adds_up_to_the_wall_time_of_fit(job):
    measured = budget(job.result)
    assert job.seconds * 0.97 < sum(measured.values()) <= job.seconds
    assert measured.get(("other", ""), 0) < 0.03 * job.seconds
    assert job.result.budget_steps == 24  # though the only window was in the first epoch


def test_each_part_is_what_the_job_spent_on_it(job):
    measured = budget(job.result)
    assert len(job.account) == 7
    for part, slept in job.account.items():
        # The parts add up to the whole, so none can be too large by more than the job's unslept time.
        assert measured[part] > slept * (0.85 if part == ("train", "") else 0.999), part
    for part in [("callback", "SlowCallback"), ("logger", "SlowLogger")]:
        assert measured[part] == pytest.approx(job.account[part], rel=0.1)


def test_it_is_logged_for_each_epoch_with_that_epochs_checkpoint(job):
    rows = [(step, row) for step, row in job.logger.rows if "modprof/epoch/train_s" in row]
    assert [(step, row["epoch"]) for step, row in rows] == [(11, 0), (23, 1)]
    for _, row in rows:
        assert set(row) == {"epoch", *(f"modprof/epoch/{kind}_s" for kind in get_args(BudgetKind))}
        assert row["modprof/epoch/checkpoint_s"] > 0.4
    assert rows[0][1]["modprof/epoch/start_up_s"] > 0.5 > rows[1][1]["modprof/epoch/start_up_s"]
    callback_s = sum(row["modprof/epoch/callback_s"] for _, row in rows)
    assert callback_s == pytest.approx(budget(job.result)["callback", "SlowCallback"], abs=1e-4)


def test_the_saved_profile_covers_the_whole_run_and_names_what_is_large(job):
    assert load(job.folder) == job.result
    total = sum(budget(job.result).values())
    named = {each.op for each in job.result.findings if each.code == "outside-model"}
    assert ("SlowCallback" in named) == (budget(job.result)["callback", "SlowCallback"] >= total / 10)
    assert str(job.result).startswith("The run took")


def test_callbacks_and_loggers_have_lines_in_the_window(job):
    lines = {row.name: row.cpu_ms for row in job.result.callbacks}
    assert set(lines) == {"SlowCallback", "SlowLogger", "ModelCheckpoint"}
    assert lines["SlowCallback"] > 40 and lines["SlowLogger"] > 30


def test_the_users_profiler_and_logger_are_as_they_were(job):
    assert not {"log_metrics", "save"} & vars(job.logger).keys()
    if job.request.param:
        assert type(job.trainer.profiler) is SimpleProfiler
        calls = job.trainer.profiler.recorded_durations
        assert (
            len(calls["[Callback]SlowCallback.on_train_batch_end"]) == len(calls["run_training_batch"]) == 24
        )


def test_a_logger_that_is_copied_in_mid_run_takes_nothing_of_ours_along(tmp_path):
    def make_copies(trainer, model):
        copies.extend([copy.deepcopy(trainer.logger), pickle.loads(dumped := pickle.dumps(trainer.logger))])
        assert b"lt_modprof" not in dumped

    copies = []
    _, trainer = fit(tmp_path, callbacks=[At(make_copies)], trainer={"logger": CSVLogger(tmp_path)})
    for each in copies:
        each.log_metrics({"mine": 1.0}, 0)
        assert each.experiment.metrics[-1]["mine"] == 1.0
    assert "mine" not in str(trainer.logger.experiment.metrics)


def slow_start(worker):
    time.sleep(0.4)


@pytest.mark.parametrize(("persistent", "starts"), [(False, 2), (True, 1)])
def test_starting_workers_is_start_up_and_no_data_wait(tmp_path, persistent, starts):
    logger = SlowLogger(Account())
    data = loader(num_workers=1, worker_init_fn=slow_start, persistent_workers=persistent)
    profiler, _ = fit(tmp_path, data=data, every_n_epochs=5, trainer={"max_epochs": 2, "logger": logger})
    by_epoch = [row["modprof/epoch/start_up_s"] for _, row in logger.rows if "modprof/epoch/data_s" in row]
    assert sum(seconds > 0.4 for seconds in by_epoch) == starts
    assert ("start_up", "worker start") in budget(profiler.last_profile)


def test_compilation_is_start_up_in_whichever_step(tmp_path):
    def slow_backend(graph, inputs):
        account.spend(0.3, "compiling")
        return graph.forward

    torch.compiler.reset()
    account, model = Account(), Model()
    model.net = torch.compile(model.net, backend=slow_backend)
    data = [torch.ones(2 + (index > 8), WIDTH) for index in range(12)]
    measured = budget(fit(tmp_path, model, DataLoader(data, batch_size=None))[0].last_profile)
    assert measured["start_up", "compilation"] > account["compiling", ""] > 0.6
    assert measured["train", ""] < measured["start_up", "compilation"]
    torch.compiler.reset()


def test_the_models_own_hooks_count_like_a_callback(tmp_path):
    class Hooked(Model):
        def on_train_epoch_end(self):
            time.sleep(0.2)

    assert budget(fit(tmp_path, Hooked())[0].last_profile)["callback", "Hooked"] > 0.2


def test_an_exception_in_a_callback_goes_on_unchanged(tmp_path):
    class Raising(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 7:
                raise KeyError("mine")

    with our_warnings() as warned, pytest.raises(KeyError, match="mine"):
        fit(tmp_path, callbacks=[Raising()])
    assert not warned


def test_a_plain_loop_has_one_too(tmp_path):
    model = blocks()
    result = profile_steps(tmp_path, model, lambda: model(torch.ones(WIDTH)))
    assert (result.budget_steps, budget(result)["profiler", ""] > 0) == (2, True)


def test_throughput_follows_batches_of_varying_size(tmp_path):
    class Reader(Model):
        def training_step(self, batch):
            return self.net(batch["input_ids"].float()).sum()

    data = [
        {"weights": torch.ones(7), "input_ids": torch.ones(2 + index % 2 * 4, WIDTH)} for index in range(22)
    ]
    profiler, trainer = fit(tmp_path, Reader(), DataLoader(data, batch_size=None))
    logged = {
        key.removeprefix("modprof/step/"): float(value) for key, value in trainer.callback_metrics.items()
    }
    assert profiler.last_profile.clock.steps == 16  # half of them have 2 samples, and half 6
    assert logged["samples_per_s"] == pytest.approx(4 / logged["wall_ms"] * 1e3)
    assert logged["tokens_per_s"] == pytest.approx(logged["samples_per_s"] * WIDTH)
    assert "tokens/s." in str(profiler.last_profile)


def test_a_compiled_step_may_use_the_trainers_profiler_and_none_of_our_code_is_compiled(tmp_path):
    class Manual(Model):
        def training_step(self, batch):
            with self.trainer.profiler.profile("mine"):
                loss = self.net(batch).square().mean()
            self.manual_backward(loss)
            self.optimizers().step()

    torch.compiler.reset()
    torch._dynamo.utils.clear_compilation_metrics()
    model = Manual()
    model.automatic_optimization = False
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters())
    new_trainer(tmp_path, profiler := ModuleProfiler()).fit(torch.compile(model, backend="eager"), loader())
    result = profiler.last_profile
    files = {each.co_filename for each in torch._dynamo.utils.get_compilation_metrics()}
    torch.compiler.reset()
    assert __file__ in files and not [file for file in files if file and "/lt_modprof/" in file]
    assert result.phases.backward_ms > 0 < result.phases.optimizer_ms


def test_a_checkpoint_in_the_background_is_no_part_of_the_run(tmp_path):
    def save(trainer, model):
        (thread := threading.Thread(target=trainer.save_checkpoint, args=[tmp_path / "saved"])).start()
        thread.join()

    measured = budget(fit(tmp_path, callbacks=[At(save)])[0].last_profile)
    assert (tmp_path / "saved").exists() and ("callback", "At") in measured
    assert ("checkpoint", "") not in measured


@pytest.mark.parametrize("failing", ["mark", "query"])
def test_hooks_still_run_once_every_cuda_call_fails(failing):
    def call(name):
        if name == failing:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return SimpleNamespace(query=lambda: call("query"))

    spent, ran = Budget(time.perf_counter), []
    spent.clock.gpu = SimpleNamespace(is_capturing=bool, mark=lambda: call("mark"))
    with spent.activity("callback", "Notifier"):
        ran.append("on_exception")
    assert ran


@pytest.mark.parametrize("validates", [False, True])
def test_monitors_see_each_epochs_own_budget_from_the_first_on(tmp_path, validates):
    key, pauses = "modprof/epoch/callback_s", iter([0.05, 0.6, 0, 0, 0])
    best = ModelCheckpoint(tmp_path, "{epoch}", monitor=key, mode="max")
    stopper = EarlyStopping(key, mode="max", patience=1)
    _, trainer = fit(
        tmp_path,
        validation=loader(1) if validates else None,
        callbacks=[At(lambda *_: time.sleep(next(pauses)), 8), stopper, best],
        trainer={"max_epochs": 5, "enable_checkpointing": True},
        every_n_epochs=9,
    )
    assert best.best_model_path.endswith("epoch=1.ckpt")
    assert float(best.best_model_score) > 0.6
    assert trainer.current_epoch == 3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"devices": 2, "strategy": "ddp"}, "on several ranks"),
        ({"val_check_interval": 0.25}, "with val_check_interval"),
        ({"val_check_interval": 1}, "with val_check_interval"),
        pytest.param(
            {"val_check_interval": {"seconds": 9}},
            "with val_check_interval",
            marks=pytest.mark.skipif(lightning.__version__ < "2.6", reason="Lightning has it since 2.6"),
        ),
    ],
)
def test_monitoring_a_budget_that_is_not_known_in_time_is_refused(tmp_path, options, reason):
    profiler = ModuleProfiler()
    trainer = new_trainer(tmp_path, profiler, EarlyStopping("modprof/epoch/data_s"), **options)
    with pytest.raises(ValueError, match=f"modprof/epoch/data_s cannot be monitored {reason}"):
        profiler.setup(trainer, Model(), "fit")
