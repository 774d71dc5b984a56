"""CUPTI loses records when its buffers fill up, and all of them where it may not run."""

import pytest
from gpu import run_script, simulated

pytestmark = [pytest.mark.gpu, simulated]

# A step has about 190 kernels, 20 ms of them in `net.1`, and makes about 700 of CUPTI's records.
SCRIPT = """
    from gpu import Busy, after_a_linear, fit_on_gpu, report
    from torch import nn
    from training import our_warnings

    class ManyKernels(nn.Module):
        def __init__(self):
            super().__init__()
            self.one = Busy(0.125)

        def forward(self, x):
            for _ in range(160):
                x = self.one.forward(x)
            return x

    with our_warnings() as warned:
        profiler, trainer = fit_on_gpu(".", after_a_linear(ManyKernels()), warmup=0)
    result = profiler.last_profile
    report({
        "warned": warned,
        "logged": {key: float(value) for key, value in trainer.callback_metrics.items()},
        "steps": result.steps,
        "findings": [f.message for f in result.findings if f.code == "incomplete-trace"],
    })
"""


def train(folder, **settings):
    (result,) = run_script(folder, SCRIPT, **settings)
    (message,) = result["findings"]
    assert [text for text in result["warned"] if message in text]
    return result


@pytest.mark.parametrize("setting", [{"GPUSIM_CUPTI_MAX_RECORDS": 1100}, {"GPUSIM_CUPTI_DROP_EVERY": 300}])
def test_only_whole_steps_count(tmp_path, setting):
    result = train(tmp_path, **setting)
    assert result["steps"] < 3
    assert result["logged"]["modprof/cuda_ms/net.1"] == pytest.approx(20, rel=0.001)


@pytest.mark.parametrize("setting", [{"GPUSIM_CUPTI_MAX_RECORDS": 300}, {"GPUSIM_CUPTI_DROP_EVERY": 100}])
def test_without_a_whole_step_no_gpu_time_is_logged(tmp_path, setting):
    logged = train(tmp_path, **setting)["logged"]
    assert "modprof/step/wall_ms" in logged
    assert not [key for key in logged if any(word in key for word in ("cuda", "cpu", "forward", "backward"))]


def test_without_cupti_cpu_times_are_logged_as_such(tmp_path):
    result = train(tmp_path, GPUSIM_CUPTI_UNAVAILABLE=1)
    assert "CUPTI" in result["findings"][0]
    assert "modprof/cpu_ms/net.1" in result["logged"]
    assert not [key for key in result["logged"] if "cuda" in key]
