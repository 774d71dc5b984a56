"""On a GPU, a part of the run costs its own kernels and the idle time that it causes."""

import time

import lightning
import pytest
import torch
from gpu import ON_GPU, Busy, after_a_linear, fit_on_gpu, pinned_loader, sleep_ms
from spending import budget
from training import new_trainer, rows

from lt_modprof import ModuleProfiler

pytestmark = pytest.mark.gpu
STEPS = 30


class Doing(lightning.Callback):
    def __init__(self, work):
        self.work = work

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.work(batch_idx)


def seconds_of(folder, work):
    """The callback's, the steps' and the whole run's, where each step has 100 ms of kernels."""
    model = after_a_linear(Busy(40, 60))
    profiler, _ = fit_on_gpu(folder, model, pinned_loader(STEPS), callbacks=[Doing(work)])
    torch.cuda.synchronize()
    measured = budget(profiler.last_profile)
    return measured.get(("callback", "Doing"), 0), measured


@pytest.mark.parametrize("period", [1, 7])
def test_waiting_for_earlier_kernels_is_not_blamed_on_the_callback(tmp_path, period):
    callback, measured = seconds_of(
        tmp_path, lambda index: index % period == period - 1 and torch.cuda.synchronize()
    )
    assert callback < 0.1
    assert measured["train", ""] > STEPS * 0.1 * 0.9


def test_host_work_that_the_gpus_work_hides_costs_nothing(tmp_path):
    assert seconds_of(tmp_path, lambda _: time.sleep(0.03))[0] < 0.1


def test_a_callback_costs_the_idle_time_that_it_causes(tmp_path):
    def work(_):
        torch.cuda.synchronize()
        began = time.perf_counter()
        time.sleep(0.05)
        slept.append(time.perf_counter() - began)

    slept = []
    assert seconds_of(tmp_path, work)[0] == pytest.approx(sum(slept), rel=0.1)


def test_so_does_one_that_is_slow_only_every_few_steps(tmp_path):
    class Waiting(Doing):  # so that the host is not ahead, and quick calls are soon known to be quick
        pass

    callbacks = [Waiting(lambda _: torch.cuda.synchronize()), Doing(lambda i: time.sleep(0.3 * (i % 6 == 5)))]
    profiler, _ = fit_on_gpu(tmp_path, after_a_linear(Busy(4, 6)), pinned_loader(STEPS), callbacks=callbacks)
    assert budget(profiler.last_profile)["callback", "Doing"] > 5 * 0.3 * 0.9


def test_a_quick_callback_costs_the_kernels_that_it_queues(tmp_path):
    callback, measured = seconds_of(tmp_path, lambda _: sleep_ms(20))
    assert callback == pytest.approx(STEPS * 0.02, rel=0.15)
    assert measured["train", ""] > STEPS * 0.1 * 0.9


def test_validation_and_checkpoints_are_not_blamed_for_trainings_backlog(tmp_path):
    model, options = after_a_linear(Busy(20, 80)), {"enable_checkpointing": True, "max_epochs": 2}
    profiler, _ = fit_on_gpu(
        tmp_path, model, pinned_loader(20), validation=pinned_loader(10), trainer=options, every_n_epochs=9
    )
    measured = budget(profiler.last_profile)
    assert 2 * 10 * 0.02 < measured["validation", ""] < 0.9
    assert measured["train", ""] > 40 * 0.1 * 0.95
    assert measured["checkpoint", ""] + measured.get(("other", ""), 0) < 0.5


def test_a_test_loop_under_inference_mode(tmp_path):
    model, profiler = after_a_linear(Busy(30)), ModuleProfiler(stages=["test"])
    model.test_step = model.validation_step
    new_trainer(tmp_path, profiler, **ON_GPU).test(model, pinned_loader(20))
    result = profiler.last_profile
    assert rows(result)["net.1"].cuda.forward_ms == pytest.approx(30, rel=0.05)
    assert result.metrics()["modprof/test/step/samples_per_s"] == pytest.approx(2 / 0.03, rel=0.05)
    assert budget(result)["train", ""] > 20 * 0.03 * 0.9


def test_hugging_faces_trainer(tmp_path):
    from lora import lora_model, lora_trainer

    from lt_modprof.huggingface import ModuleProfilerCallback

    model, profiler = lora_model(), ModuleProfilerCallback()
    inner = model.base_model.model.transformer
    inner.ln_f = torch.nn.Sequential(inner.ln_f, Busy(100, 200))
    trainer = lora_trainer(tmp_path, profiler, model=model, batches=20, gradient_accumulation_steps=2)
    trainer.args._n_gpu = 1  # else it would use DataParallel on a machine with two
    trainer.train()
    busy = rows(profiler.last_profile)["base_model.model.transformer.ln_f.1"].cuda
    assert (busy.forward_ms, busy.backward_ms) == pytest.approx((100, 200), rel=0.02)
    assert budget(profiler.last_profile)["train", ""] > profiler.last_profile.budget_steps * 0.3 * 0.9
    assert "modprof/step/cuda_ms" in str(trainer.state.log_history)
