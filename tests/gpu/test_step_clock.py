"""The every-step clock follows the GPU, and nothing of ours waits for it outside a window."""

import gc
import time
from statistics import mode

import lightning
import pytest
import torch
from gpu import (
    ON_GPU,
    Busy,
    after_a_linear,
    fit_on_gpu,
    gpusim,
    is_launch_probe,
    pinned_loader,
    simulated,
    sleep_ms,
)
from torch import nn
from torch.utils.data import DataLoader
from training import WIDTH, At, loader, new_trainer, our_warnings

from lt_modprof import ModuleProfiler, profile

pytestmark = pytest.mark.gpu


def logged(trainer, name):
    return float(trainer.callback_metrics[f"modprof/step/{name}_ms"])


def test_a_step_lasts_as_long_as_the_gpu_takes_though_the_host_is_far_ahead(tmp_path):
    profiler, trainer = fit_on_gpu(tmp_path, after_a_linear(Busy(20, 30)), pinned_loader(30))
    assert profiler.last_profile.clock.steps >= 2
    assert logged(trainer, "wall") == pytest.approx(50, rel=0.05)
    assert logged(trainer, "data_wait") < 0.5


def test_loading_that_the_gpus_work_hides_is_no_data_wait(tmp_path):
    profiler, trainer = fit_on_gpu(tmp_path, after_a_linear(Busy(40, 60)), pinned_loader(20, load_ms=30))
    assert logged(trainer, "wall") == pytest.approx(100, rel=0.05)
    assert logged(trainer, "data_wait") < 0.5
    assert "input-bound" not in [finding.code for finding in profiler.last_profile.findings]


def test_data_wait_is_the_time_that_the_gpu_lost(tmp_path):
    class Stopwatch(lightning.Callback):
        """The host's own work, which on a busy machine is not small."""

        def on_train_batch_start(self, *_):
            self.began = time.perf_counter()

        def on_train_batch_end(self, *_):
            host_ms.append((time.perf_counter() - self.began) * 1e3)

    host_ms, model = [], after_a_linear(Busy(100, 0))
    _, trainer = fit_on_gpu(tmp_path, model, pinned_loader(20, load_ms=160), callbacks=[Stopwatch()])
    assert logged(trainer, "wall") > 160
    # All that the GPU does not spend on kernels, but for the host's way to the first of them.
    lost = logged(trainer, "wall") - logged(trainer, "cuda")
    assert lost - max(host_ms[8:]) - 2 < logged(trainer, "data_wait") < lost + 2


@pytest.mark.watches_step_time
def test_a_steady_run_raises_no_slowdown_and_a_slow_one_does(tmp_path):
    def warnings_if_kernels_take(later_ms):
        busy = Busy(5, 10)
        # Many launches fill the GPU's queue, and only from then on does the host keep its pace.
        model = after_a_linear(busy, *(nn.Tanh() for _ in range(10)))
        change = At(lambda *_: setattr(busy, "backward_ms", later_ms), 120)
        with our_warnings() as warned:
            fit_on_gpu(tmp_path, model, pinned_loader(260), callbacks=[change], profile_slowdowns=True)
        return [text for text in warned if "steps slowed" in text]

    assert warnings_if_kernels_take(10) == []
    (warning,) = warnings_if_kernels_take(40)
    assert "net.1 backward" in warning


@simulated
@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 20, "profile_slowdowns": True}], ids=str)
def test_outside_a_window_we_add_no_sync_and_no_kernel(tmp_path, options):
    class Tagger(lightning.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            gpusim.set_tag(str(batch_idx))

    def entries(*callbacks):
        gc.collect()  # or a fit's teardown would free what earlier ones left
        torch.cuda.empty_cache()
        with gpusim.record() as ledger, gpusim.tag("start"):
            trainer = new_trainer(
                tmp_path, Tagger(), *callbacks, **ON_GPU, max_epochs=2, val_check_interval=10
            )
            trainer.fit(after_a_linear(Busy(1, 2)), pinned_loader(20), loader(1))
        return [
            (each.tag, each.kind, "empty" if is_launch_probe(each) else each.name) for each in ledger.entries
        ]

    entries()  # the first fit in a process sets up cuBLAS
    plain, profiled = entries(), entries(ModuleProfiler(**options))
    # Empty kernels time a launch as the window opens, after batch 2, and as it closes.
    probes = {each for each in profiled if each[2] == "empty"}
    assert {tag for tag, _, _ in probes} <= {"2", "7"}
    profiled = [each for each in profiled if each not in probes]
    assert [each for each in profiled if each[1] != "sync"] == [each for each in plain if each[1] != "sync"]
    assert [each for each in profiled if each[0] != "7"] == [each for each in plain if each[0] != "7"]
    assert len(profiled) > len(plain)  # the window ends with batch 7, and there we do wait


@simulated
def test_a_step_outside_the_window_queues_one_event_and_waits_for_nothing(tmp_path, monkeypatch):
    class Tagger(lightning.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            events.append(0)
            gpusim.set_tag("later" if 20 <= batch_idx < 99 else "")

    def counting(event, *stream):
        events[-1] += 1
        record(event, *stream)

    events, record = [0], torch.cuda.Event.record
    monkeypatch.setattr(torch.cuda.Event, "record", counting)
    batches = [torch.ones(1 + index % 5, WIDTH).pin_memory() for index in range(100)]
    with gpusim.record() as ledger:
        fit_on_gpu(
            tmp_path, after_a_linear(Busy(3, 5)), DataLoader(batches, batch_size=None), callbacks=[Tagger()]
        )
    assert {each.kind for each in ledger.entries if each.tag == "later"} == {"kernel", "copy"}
    # A hook that a busy machine has held up is given two marks of its own for a few steps.
    assert min(events[21:-1]) == mode(events[21:-1]) == 1


@pytest.mark.parametrize("captured_at", [1, 3, 7, 9])
def test_steps_that_are_only_captured_spoil_nothing(tmp_path, captured_at):
    model, graph, batches = nn.Linear(2, 2).cuda(), torch.cuda.CUDAGraph(), iter(loader(20))
    sleep_ms(1)
    with our_warnings() as warned, profile(model, tmp_path) as session:
        for step in range(14):
            if step == captured_at:
                with torch.cuda.graph(graph):
                    next(batches)
                    sleep_ms(30)
                    session.step()
            graph.replay() if step >= captured_at else sleep_ms(30)
            session.step()
        torch.cuda.synchronize()
    assert not [text for text in warned if "skipped" in text or "stopped" in text]
    assert session.last_profile.totals.cuda_ms == pytest.approx(30, rel=0.05)
    assert session.last_profile.clock.wall_ms == pytest.approx(30, rel=0.05)


@simulated
def test_after_an_exception_we_do_not_wait_for_the_gpu(tmp_path):
    def fail(*_):
        gpusim.set_tag("failed")
        raise ZeroDivisionError

    class Last(lightning.Callback):
        def on_exception(self, *_):
            gpusim.set_tag("Lightning's teardown")

    with gpusim.record() as ledger, gpusim.tag("start"), pytest.raises(ZeroDivisionError):
        fit_on_gpu(tmp_path, after_a_linear(Busy(50, 50)), callbacks=[At(fail), Last()])
    assert "Lightning's teardown" in {each.tag for each in ledger.syncs}
    assert "failed" not in {each.tag for each in ledger.syncs}
