"""The GPU time of the user's ranges, against the simulated device's ledger."""

import pytest
import torch
from gpu import Busy, after_a_linear, fit_on_gpu, simulated
from gpu_models import Layer, transformer
from ledger import Ledger, recorded_batches, within_half_a_percent
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint
from training import rows

pytestmark = [pytest.mark.gpu, simulated]


class Mixer(nn.Module):
    """Only `inner` runs in the range."""

    def __init__(self, checkpointed):
        super().__init__()
        self.inner, self.outer = nn.Sequential(Busy(3, 7), nn.Tanh()), Busy(5, 11)
        self.checkpointed = checkpointed

    def body(self, x):
        with record_function("mix"):
            x = self.inner(x)
        return self.outer(x).sin()

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_ranges_kernels(tmp_path, checkpointed):
    ledger = Ledger()
    result = fit_on_gpu(tmp_path, after_a_linear(Mixer(checkpointed)), callbacks=[ledger])[0].last_profile
    inner = {tag: ms for tag, ms in ledger.module_ms(recorded_batches(result)).items() if ".inner" in tag}
    (row,) = result.ranges
    assert (row.name, row.module, row.calls) == ("mix", "net.1", 1)
    assert row.cuda_ms == within_half_a_percent(sum(inner.values()))
    assert row.cuda_ms == pytest.approx(10 + 3 * checkpointed, abs=0.2)
    later = sum(ms for tag, ms in inner.items() if not tag.startswith("forward"))
    assert row.backward_cuda_ms == within_half_a_percent(later)


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with record_function("around"):
            return self.inner(x)


def test_a_range_around_compiled_code_with_batches_of_varying_size(tmp_path):
    model = transformer(Layer(), lengths=(16, 200, 64, 120, 40))
    model.net[2] = Around(torch.compile(model.net[2], backend="aot_eager", dynamic=True))
    result = fit_on_gpu(tmp_path, model)[0].last_profile
    (row,) = result.ranges  # and none of the compiler's own
    times = rows(result)["net.2"].cuda
    assert times.backward_ms > 0
    assert [row.cuda_ms, row.backward_cuda_ms] == within_half_a_percent([times.total_ms, times.backward_ms])
