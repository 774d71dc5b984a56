"""How to see the other stages depends on whether they were recorded."""

import pytest
from builder import module_tree, training_trace

from lt_modprof.reporters.sections.stage_notes import stage_notes


@pytest.mark.parametrize(("recorded", "remedy"), [((0,), 'ranks="all"'), (None, "load the folder")])
def test_recording_all_ranks_is_advised_only_where_they_did_not(tmp_path, recorded, remedy):
    trace = training_trace([{"embed": (5, 10)}] * 2)
    run = {"world_size": 2, "pipeline_stages": (0,), "pipeline_length": 2, "expected_ranks": recorded}
    trace.describe(module_tree(["embed"]), **run)
    (note,) = stage_notes(trace.load(tmp_path))
    assert remedy in note
