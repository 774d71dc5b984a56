"""Which window stands for a folder that also holds damaged and stray files."""

import json
import os
import re

import pytest
from builder import training_trace
from built_runs import printed, save_run
from built_windows import steady

from lt_modprof import load
from lt_modprof.cli import main

NEWER = 2 * 10**18


@pytest.fixture
def cut(tmp_path, monkeypatch):
    """The newest window of runs/b. Beside it is a stray trace, and runs/a is an older run."""
    monkeypatch.chdir(tmp_path)
    save_run("runs/a", 0, steady(), steady(), steady(head=3))
    *_, newest = save_run("runs/b", 1, steady(), steady(head=2), steady())
    os.truncate(newest, 100)
    training_trace([{"other": (1, 1)}]).save(tmp_path / f"runs/b/other.{NEWER}.pt.trace.json")
    return newest


def test_load_warns_of_what_it_passes_over(cut):
    with pytest.warns(UserWarning) as caught:
        profile = load("runs")
    assert (profile.run.epoch, profile.phases) == (1, steady(head=2).phases)
    damaged, stray = (str(each.message) for each in caught)
    assert f"{cut}: it is cut off" in damaged
    assert f"other.{NEWER}" in stray


@pytest.mark.parametrize("format", ["text", "json", "markdown", "html"])
@pytest.mark.parametrize("command", [["report"], ["diff", "runs/a"]])
def test_every_format_names_what_is_passed_over(cut, capsys, command, format):
    assert main([*command, "runs/b", "--format", format]) == 0
    out, err = capsys.readouterr()
    said = " ".join((err if format == "json" else out.partition("<details>")[0]).split())
    assert "epoch0002-step000025" in said and "cut off" in said and f"other.{NEWER}" in said


def test_the_page_names_the_files_of_the_run_that_it_fell_back_to(cut, capsys):
    (only,) = save_run("runs/c", 2, steady())
    os.truncate(only, 100)
    page = printed(capsys, "report", "runs", "--format", "html")
    view = json.loads(re.search(r'id="view"[^>]*>(.*?)</script>', page, re.DOTALL)[1])
    (source,) = view["sources"]
    assert (source["run"], source["files"][0].partition("-")[0]) == ("runs/b", "epoch0001")
    assert "3 runs, and this is of the newest that can be read: runs/b." in " ".join(view["notes"])


def test_a_gate_judges_no_older_window(cut, capsys):
    assert main(["diff", "runs/a", "runs/b", "--fail-above", "10%"]) == 2
    assert cut in capsys.readouterr().err


def test_another_tools_damaged_trace_gives_way_to_its_earlier_one(tmp_path):
    for stamp in (1, 2, 3):
        path = training_trace([{"a": (stamp, 0)}]).save(tmp_path / f"host_7.{stamp}.pt.trace.json")
    os.truncate(path, 900)
    with pytest.warns(UserWarning, match=r"host_7\.3\.pt.*cut off"):
        assert load(tmp_path).phases.forward_ms == 2


def test_with_nothing_to_read_the_newest_files_error_is_raised(tmp_path):
    for path in save_run(tmp_path, 0, steady(), steady()):
        os.truncate(path, 100)
    with pytest.raises(ValueError, match=r"epoch0001.*cut off"):
        load(tmp_path)
