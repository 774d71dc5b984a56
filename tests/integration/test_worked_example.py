"""The way from a slow run to its fix that docs/start.md shows."""

import runpy
import sys
from pathlib import Path

from lt_modprof import diff, load
from lt_modprof.cli import main

SCRIPT = Path(__file__).parents[2] / "examples/slow_block.py"


def test_from_a_finding_through_its_fix_to_diff(tmp_path, monkeypatch, capsys):
    """The block is many times as slow as its equals, so that it shows on a busy machine too."""
    monkeypatch.chdir(tmp_path)
    for arguments in ([], ["--fixed"]):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    def outliers(run):
        return [each.module for each in load(run).findings if each.code == "outlier-instance"]

    assert (outliers("runs/slow"), outliers("runs/fixed")) == (["blocks.3"], [])
    assert "* outlier-instance" in capsys.readouterr().out

    def operators(module):
        assert main(["report", "runs/slow", "--module", module]) == 0
        return capsys.readouterr().out

    assert "aten::quantile" in operators("blocks.3")
    assert "aten::quantile" not in operators("blocks.0")

    # On an overloaded machine, diff may doubt even this speed-up. So its verdict is tested the other way.
    largest = diff("runs/slow", "runs/fixed").instances[0]
    assert (largest.name, largest.operators[0].name) == ("blocks.3.linear1", "aten::quantile")
    assert largest.change_ms < 0
    undone = diff("runs/fixed", "runs/slow")
    assert undone.verdict == "slower"
    assert "blocks.3.linear1" in [each.module for each in undone.regressions]
    assert main(["diff", "runs/fixed", "runs/slow", "--fail-above", "10%"]) == 1
