import pytest
import torch
from counting_flops import both_counts

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_flops_equal_torchs_count(tmp_path, dtype):
    result, ours, theirs = both_counts(tmp_path, "cuda", dtype)
    assert ours == theirs and theirs["attention"] > 0
    assert result.totals.flops == sum(theirs.values())
    assert all(0 < row.flops_ms <= row.cuda.self_ms + 1e-5 for row in result.modules if row.flops)
