"""Each module's GPU time in each phase, against what the simulated device says it ran."""

import pytest
import torch
from gpu import fit_on_gpu, pinned_loader, simulated
from gpu_models import Layer, OnSideStream, convolutional, transformer
from ledger import Ledger, module_ms, recorded_batches, within_half_a_percent
from lightning.pytorch.loggers import TensorBoardLogger
from training import our_warnings, rows, scalars

pytestmark = [pytest.mark.gpu, simulated]

SETTINGS = {
    "plain": (transformer, {}),
    "GradScaler": (transformer, {"precision": "16-mixed"}),
    "bfloat16": (transformer, {"precision": "bf16-mixed"}),
    "reentrant checkpointing": (lambda: transformer(Layer(True), Layer(True)), {}),
    "non-reentrant checkpointing": (lambda: transformer(Layer(False), Layer(False)), {}),
    "tied weights": (lambda: transformer(tied=True), {}),
    "convolutions": (convolutional, {}),
    "a side stream": (lambda: transformer(OnSideStream(), Layer()), {}),
    "varying batches": (lambda: transformer(lengths=(16, 200, 64, 120, 40)), {}),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_module_times(tmp_path, setting):
    model, options = SETTINGS[setting]
    ledger = Ledger()
    with our_warnings() as warned:
        result = fit_on_gpu(tmp_path, model(), callbacks=[ledger], trainer=options)[0].last_profile
    batches = recorded_batches(result)
    expected = ledger.module_ms(batches)
    assert len(expected) > 15
    assert any(tag.startswith("recompute") for tag in expected) == ("checkpointing" in setting)
    assert module_ms(result) == within_half_a_percent(expected)
    assert result.totals.cuda_ms == within_half_a_percent(ledger.total_ms(batches))
    assert not warned


@pytest.mark.parametrize("cycle", [2, 3])
def test_accumulation_gives_the_mean_of_a_whole_cycle(tmp_path, cycle):
    ledger = Ledger()
    options = {"accumulate_grad_batches": cycle}
    profiler, _ = fit_on_gpu(tmp_path, transformer(), pinned_loader(18), options, callbacks=[ledger])
    result, one_cycle = profiler.last_profile, range(6, 6 + cycle)
    assert module_ms(result) == within_half_a_percent(ledger.module_ms(one_cycle))
    assert result.totals.cuda_ms == within_half_a_percent(ledger.total_ms(one_cycle))


def test_a_compiled_models_totals(tmp_path):
    model, ledger = transformer(Layer()), Ledger(tags=False)
    model.net[2] = torch.compile(model.net[2], fullgraph=True)
    result = fit_on_gpu(tmp_path, model, callbacks=[ledger])[0].last_profile
    batches = recorded_batches(result)
    assert result.totals.cuda_ms == within_half_a_percent(ledger.total_ms(batches))
    triton_ms = sum(each.ms for each in ledger.work(batches) if each.name.startswith("triton")) / len(batches)
    assert rows(result)["net.2"].cuda.total_ms > triton_ms > 0
    assert (result.totals.lost_launches, result.totals.no_launch_cuda_ms) == (0, 0)


def test_logged_metrics_read_back_from_tensorboard(tmp_path):
    logger, ledger = TensorBoardLogger(tmp_path), Ledger()
    profiler, _ = fit_on_gpu(tmp_path, transformer(), trainer={"logger": logger}, callbacks=[ledger])
    logged = {key: points[-1][1] for key, points in scalars(logger.log_dir).items()}
    batches = recorded_batches(profiler.last_profile)
    times = ledger.module_ms(batches)
    assert logged["modprof/step/cuda_ms"] == within_half_a_percent(ledger.total_ms(batches))
    assert logged["modprof/step/host_syncs"] == 0
    folded = {"net.3": ["net.3"], "net.2.N.mlp.0": ["net.2.0.mlp.0", "net.2.1.mlp.0"]}
    for key, modules in folded.items():
        forward, backward = (sum(times[f"{phase}:{m}"] for m in modules) for phase in ("forward", "backward"))
        assert [logged[f"modprof/{phase}cuda_ms/{key}"] for phase in ("forward_", "backward_", "")] == (
            within_half_a_percent([forward, backward, forward + backward])
        )
