"""Only CUDA's and ROCm's kernels are recorded. The meta device stands in for MPS and XPU."""

import pytest
import torch
from training import WIDTH, blocks, our_warnings, profile_steps

from lt_modprof.reporters.text import summary


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_host_times_are_called_host_times(tmp_path, device):
    model, batch = blocks().to(device), torch.ones(2, WIDTH, device=device)
    with our_warnings() as warned:
        result = profile_steps(tmp_path, model, lambda: model(batch).sum().backward())
    said = [
        any(f.code == "incomplete-trace" and "runs on meta" in f.message for f in result.findings),
        "work on meta is not recorded" in summary(result, 5),
        any("runs on meta" in text for text in warned),
    ]
    assert said == [device == "meta"] * 3
