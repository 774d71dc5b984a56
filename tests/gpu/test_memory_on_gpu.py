"""Memory on a GPU, against the allocator's own counters. The simulator runs torch's real allocator."""

import gc

import lightning
import pytest
import torch
from gpt import LanguageModel, tokens
from gpu import ON_GPU, fit_on_gpu, pinned_loader
from saved_tensors import saved_by_hooks
from training import Model, new_trainer, rows

from lt_modprof import ModuleProfiler

pytestmark = pytest.mark.gpu
KEY, MIB = "modprof/step/peak_memory_mib", 1 << 20
SHORT = {"wait": 1, "warmup": 1, "active": 2}


class WithAdam(LanguageModel):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(folder, sizes=(4,) * 4, checkpointed=(), **options):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = WithAdam(layers=3, checkpointed=checkpointed)
    profiler, trainer = fit_on_gpu(folder, model, tokens(sizes), **SHORT, **options)
    return profiler.last_profile, float(trainer.callback_metrics.get(KEY, "nan"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    result, _ = train(tmp_path_factory.mktemp("plain"), profile_memory=True)
    return result, torch.cuda.max_memory_allocated()


def test_saved_bytes_are_those_that_torchs_hooks_see(plain):
    model, batch = WithAdam(layers=3).cuda(), next(iter(tokens([4]))).cuda()
    expected = saved_by_hooks(model, lambda: model.training_step(batch), [batch])
    for name, row in rows(plain[0]).items():
        if name not in ("", "net.blocks"):  # they are not called
            assert row.saved_bytes == pytest.approx(expected[name], rel=0.01, abs=1024), name
    assert expected["net.blocks.0"] > 50 * MIB


def test_the_peak_is_the_allocators_and_its_parts_are_the_models(plain):
    result, allocators = plain
    parts, root = {part.kind: part.bytes for part in result.memory_peak.parts}, rows(result)[""]
    assert result.memory_peak.bytes == sum(parts.values()) == pytest.approx(allocators, rel=0.01)
    assert parts["parameters"] == root.parameter_bytes == root.gradient_bytes
    assert parts["optimizer"] == 2 * root.parameter_bytes
    assert parts["activations"] == pytest.approx(root.saved_bytes, rel=0.01)
    # Lightning clears the gradients only after forward.
    assert parts.get("gradients", 0) == pytest.approx(
        root.gradient_bytes * (result.memory_peak.phase == "forward"), rel=0.02
    )


def test_the_advice_comes_true(tmp_path, plain):
    result, allocators = plain
    best = result.memory_peak.checkpointing[0]
    after, _ = train(tmp_path, checkpointed=range(3))
    assert best.modules == ("net.blocks.N",)
    assert best.peak_saving_bytes == pytest.approx(allocators - torch.cuda.max_memory_allocated(), rel=0.1)
    assert best.added_ms == pytest.approx(after.totals.cuda_ms - result.totals.cuda_ms, rel=0.25)


def test_the_default_metric_covers_batches_outside_the_window(tmp_path, plain):
    result, logged = train(tmp_path, sizes=(4, 4, 4, 4, 8))
    assert logged == pytest.approx(torch.cuda.max_memory_allocated() / MIB)
    assert logged > 1.2 * plain[1] / MIB
    assert (result.memory_peak, rows(result)[""].parameter_bytes) == (None, None)


def test_a_peak_from_before_the_run_stays_in_the_counter_and_is_not_logged(tmp_path):
    torch.cuda.reset_peak_memory_stats()
    torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    before = torch.cuda.max_memory_allocated()
    _, trainer = fit_on_gpu(tmp_path, **SHORT)
    assert torch.cuda.max_memory_allocated() == before
    assert KEY not in trainer.callback_metrics


def test_a_counter_that_was_just_reset_is_not_taken_for_the_peak(tmp_path):
    class Resets(lightning.Callback):
        def on_train_batch_end(self, *_):
            torch.cuda.reset_peak_memory_stats()

    trainer = new_trainer(tmp_path, Resets(), ModuleProfiler(**SHORT), **ON_GPU)
    trainer.fit(Model(), pinned_loader(5))
    assert "modprof/step/wall_ms" in trainer.callback_metrics
    assert KEY not in trainer.callback_metrics
