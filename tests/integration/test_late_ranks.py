"""Stragglers among two real ranks on gloo."""

from launching import seen_on_two_ranks


def test_each_way_of_waiting_shows_the_late_rank(tmp_path):
    seen = seen_on_two_ranks(tmp_path, "late_ranks.py")
    assert seen["named"] == {
        "compiled": [1, "slower"],
        "batch_norm": [1, "loading"],
        "sharded": [1, "slower"],
        "pipeline": None,
        "by_hand": [None, "garbage_collection"],
    }
    assert seen["compilations"] == [1, 1]
    assert seen["is_restored"]
