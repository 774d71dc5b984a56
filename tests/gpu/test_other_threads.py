"""Modules that are called on other threads than the training loop's."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from gpu import Busy, after_a_linear, fit_on_gpu, two_gpus
from torch import nn
from training import rows

pytestmark = pytest.mark.gpu


def self_times(result, name):
    times = rows(result)[name].cuda
    return pytest.approx((times.self_forward_ms, times.self_backward_ms), rel=0.05)


class SideBySide(nn.ModuleList):
    def forward(self, x):
        with ThreadPoolExecutor(len(self)) as pool:
            return sum(each.result() for each in [pool.submit(module, x) for module in self])


@two_gpus
def test_data_parallel(tmp_path):
    parallel = nn.DataParallel(nn.Sequential(Busy(2, 4), nn.Sequential(Busy(8, 16))), device_ids=[0, 1])
    result = fit_on_gpu(tmp_path, after_a_linear(parallel))[0].last_profile
    assert self_times(result, "net.1.0") == (2 * 2, 2 * 4)  # on each of two GPUs
    assert self_times(result, "net.1.1.0") == (2 * 8, 2 * 16)
    assert rows(result)["net.1"].cuda.total_ms == pytest.approx(60, rel=0.05)
    assert [rows(result)[name].calls for name in ("net.1", "net.1.0")] == [1, 2]
    assert result.phases.attributed_share > 0.99
    assert "net.1 ran on other threads" in str(result)


def test_a_module_on_a_thread_of_the_users(tmp_path):
    result = fit_on_gpu(tmp_path, after_a_linear(SideBySide([Busy(3, 6)]), Busy(1, 2)))[0].last_profile
    assert self_times(result, "net.1.0") == (3, 6)
    assert self_times(result, "net.2") == (1, 2)


def test_backward_is_not_guessed_where_two_modules_could_have_made_it(tmp_path):
    class Meeting(Busy):
        def forward(self, x):
            barrier.wait(60)  # so that each has a thread of its own
            return super().forward(x)

    barrier = Barrier(2)
    result = fit_on_gpu(tmp_path, after_a_linear(SideBySide([Meeting(3, 6), Meeting(5, 10)])))[0].last_profile
    assert (self_times(result, "net.1.0"), self_times(result, "net.1.1")) == ((3, 0), (5, 0))
    assert result.phases.unattributed_backward_ms == pytest.approx(16, rel=0.05)
    assert "their backward is in the remainder" in " ".join(str(result).split())
