"""Stragglers among two GPUs, with the hosts far ahead."""

import pytest
from gpu import simulated
from launching import seen_on_two_ranks

pytestmark = [pytest.mark.gpu, simulated]


def test_the_late_rank_is_found_with_no_sync_and_no_recompile(tmp_path):
    seen = seen_on_two_ranks(tmp_path, "late_ranks.py", GPUSIM_DEVICES=2)
    assert seen["named"] == {
        "compiled": [1, "slower"],
        "batch_norm": [1, "loading"],
        "sharded": [1, "slower"],
        "pipeline": None,
        "by_hand": [None, "garbage_collection"],
    }
    # These two are late in their kernels, whose times are exact.
    assert [seen["cost_ms"][job] for job in ("compiled", "sharded")] == pytest.approx([60, 60], rel=0.15)
    assert set(seen["syncs"].values()) == {0}
    assert seen["compilations"] == [1, 1]
    assert seen["is_restored"]
