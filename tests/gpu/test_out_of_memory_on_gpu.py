"""Running out of a GPU's memory, with torch's real allocator."""

import re

import pytest
from gpu import run_script, simulated

from lt_modprof import load

pytestmark = [pytest.mark.gpu, simulated]

# All the runs share one process, since starting it takes most of the time.
SCRIPT = """
    import contextlib, gc, io
    import torch
    from gpt import LanguageModel, tokens
    from gpu import Busy, fit_on_gpu, report, sleep_ms
    from torch import nn
    from training import our_warnings
    from lt_modprof import profile
    from lt_modprof.recording import out_of_memory

    out_of_memory._ALLOWANCE_S = 5  # for a loaded machine

    def failing(run):
        gc.collect()
        torch.cuda.empty_cache()
        before, said = torch.cuda.memory_allocated(), io.StringIO()
        with contextlib.redirect_stderr(said), our_warnings() as warned:
            try:
                run()
            except torch.OutOfMemoryError as error:
                outcome = {"error": str(error), "context": repr(error.__context__)}
                outcome["gpu_was_busy"] = not torch.cuda.current_stream().query()
        gc.collect()
        left = torch.cuda.memory_allocated() - before
        return outcome | {"said": said.getvalue(), "left_mib": left / 2**20, "warned": warned}

    def large_batch(at, folder, **options):
        fit_on_gpu(folder, LanguageModel(), tokens([2] * at + [64, 2, 2, 2]), **options)

    def plain(net, x, optimizer=torch.optim.SGD):
        optimizer = optimizer(net.cuda().parameters())
        with profile(net, "plain"):
            net(x.cuda()).sum().backward()
            optimizer.step()

    def stuck():  # without Lightning, which waits for the GPU to move the model off it
        net, x = nn.Sequential(nn.Linear(8, 8), Busy(5, 10)).cuda(), torch.ones(2, 8).cuda()
        with profile(net, "stuck") as session:
            for _ in range(7):
                net(x).sum().backward()
                session.step()
            try:
                torch.empty(1 << 32, device="cuda")
            finally:  # only now, since the allocator itself waits for the GPU before it gives up
                sleep_ms(8000)

    class Last(nn.Module):
        def forward(self, x):
            return x.expand(1 << 26, 8)[0]

    words = torch.zeros(4, dtype=torch.long)
    runs = {
        "before": lambda: large_batch(1, "before"),
        "inside": lambda: large_batch(7, "inside", profile_memory=True),
        "backward": lambda: plain(nn.Sequential(nn.Embedding(150_000, 1024), nn.Tanh()), words),
        "no parameter": lambda: plain(nn.Sequential(nn.Linear(8, 8), Last()), torch.ones(1, 8)),
        "optimizer": lambda: plain(nn.Sequential(nn.Embedding(80_000, 1024)), words, torch.optim.Adam),
        "stuck": stuck,
    }
    report({name: failing(run) for name, run in runs.items()})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("out_of_memory")


@pytest.fixture(scope="module")
def runs(folder):
    (found,) = run_script(folder, SCRIPT, GPUSIM_MEMORY_MB=1024)
    return found


def mib(text, before):
    number, unit = re.search(rf"{before} +([\d,.]+) ([MG])iB", text).groups()
    return float(number.replace(",", "")) * (1024 if unit == "G" else 1)


def test_the_exception_is_torchs_own_and_no_tensor_stays(runs):
    for name, run in runs.items():
        assert run["error"].startswith("CUDA out of memory. Tried to allocate"), name
        assert run["context"] == "None"
        assert run["said"].count("lt_modprof: out of memory") == 1
        assert run["left_mib"] < 20, name  # cuBLAS keeps a workspace for each thread


def test_before_any_window_at_default_settings(runs):
    said, error = runs["before"]["said"], runs["before"]["error"]
    assert "out of memory, after 1 batch." in said
    assert re.search(r"Running: forward of net\.blocks\.\d\.\w+ \(\w+\), on \[64,512,\d+\]", said)
    assert "Batch: [64,512]" in said
    assert mib(said, "no room for") == mib(error, "Tried to allocate")
    assert mib(said, "GPU 0 had") == pytest.approx(mib(error, "Of the allocated memory"), abs=0.1)
    assert re.search(r"net\.blocks\.N\.up +16\.0 MiB +16\.0 MiB +0 B +32\.0 MiB", said)
    assert mib(said, "activations, and all else") == pytest.approx(mib(said, "GPU 0 had") - 128.2, abs=0.3)


def test_inside_a_window_its_whole_steps_are_kept(runs, folder):
    assert "Kept 2 whole steps of the open window." in runs["inside"]["said"]
    result = load(folder / "inside")
    assert (result.steps, result.run.step, result.device, result.lacks_kernels) == (2, 5, "cuda", False)
    assert result.memory_peak.bytes < 400 << 20  # the failed step is no part of it
    assert {row.calls for row in result.modules if row.type == "Linear"} == {1}


def test_backward_and_the_optimizer(runs):
    assert "Running: backward (EmbeddingBackward0) of 0 (Embedding)." in runs["backward"]["said"]
    assert (
        "Running: backward (SelectBackward0) of an operator in or soon after 0 (Linear)."
        in runs["no parameter"]["said"]
    )
    assert "Running: the optimizer's step." in runs["optimizer"]["said"]
    assert re.search(r"\n0 +312\.5 MiB +312\.5 MiB +312\.5 MiB", runs["optimizer"]["said"])


def test_a_stuck_gpu_is_not_waited_for(runs, folder):
    assert runs["stuck"]["gpu_was_busy"]
    result = load(folder / "stuck")
    (busy,) = (row for row in result.modules if row.name == "1")
    assert (result.steps, busy.cuda.self_ms) == (2, pytest.approx(15, rel=0.01))
    assert not result.totals.no_launch_cuda_ms
