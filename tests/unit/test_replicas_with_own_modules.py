"""Ranks that differ in some modules, and are no pipeline."""

import pytest
from builder import module_tree, training_trace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.merging import merge
from lt_modprof.reporters.text import report


def rank(folder, number, times, wait=0.0, **run):
    trace = training_trace([times] * 2, communication=wait)
    trace.describe(module_tree(list(times)), rank=number, world_size=2, **run)
    return trace.load(folder)


@pytest.mark.parametrize(
    ("first", "second", "lead"),
    [({"slow": (60, 0)}, {}, 60), ({"slow": (20, 20)}, {"quick": (5, 5)}, 30)],
    ids=["on the first rank only", "an expert on each"],
)
def test_a_rank_with_a_slow_module_of_its_own_is_a_straggler(tmp_path, first, second, lead):
    common = {"net": (4, 6)}
    ranks = [rank(tmp_path, 0, common | first, wait=1), rank(tmp_path, 1, common | second, wait=1 + lead)]
    merged = with_findings(merge(ranks))
    (finding,) = [each for each in merged.findings if each.code == "straggler"]
    assert (finding.module, finding.cost_ms) == ("slow", pytest.approx(lead, abs=0.1))
    assert "pipeline" not in report(merged).lower()
