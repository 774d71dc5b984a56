"""An operator and a compiled job on two GPUs, whose hosts run far ahead of a collective that hangs."""

import pytest
from gpu import simulated, two_gpus
from steering import check_capture, check_hang, steered_job

pytestmark = [pytest.mark.gpu, simulated, two_gpus]


def test_a_capture_and_a_hang(tmp_path):
    with steered_job(tmp_path) as job:
        assert check_capture(job, "cuda") == pytest.approx(20, rel=0.02)
        check_hang(job, 1)
        first = job.trains_on().ranks[0]
        assert first.step_ms >= 20 and first.gpu_peak_bytes
