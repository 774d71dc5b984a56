"""Which windows are of one run, and where that was resumed, as their files' names tell it."""

import gzip
import re

import pytest
from fake_machine import FakeRun
from simulated import RESUMED_RUN

from lt_modprof import load
from lt_modprof.cli import main
from lt_modprof.profiles.schema import Run
from lt_modprof.reporters import text
from lt_modprof.storage import layout

IDS = {"a": "-" + "a" * 12, "b": "-" + "b" * 12, "-": ""}

# In the order of writing: a window's folder, its process, its run's id and its step.
# Then for each, its run's first folder, its fit and its resumes.
CASES = {
    "a resume repeats steps": ("x1a5 x1a25 x2a25 x2a45", "x00 x00 x01 x01"),
    "a resume from the last step": ("x1a5 x2a25 x3a45", "x00 x01 x02"),
    "a resume in one process": ("x1a5 x1a25 x1a25", "x00 x00 x01"),
    "a resume in the logger's next folder": ("01a5 01a25 12b5 23a25", "000 000 100 001"),
    "another fit": ("x1a5 x2b7 x2b25", "x00 x10 x10"),
    "another fit with the same callback": ("x1a5 x1a25 x1a5", "x00 x00 x10"),
    "two jobs at once": ("x1a5 x2b5 x1a25 x2b25", "x00 x10 x00 x10"),
    "two branches of one checkpoint": ("01a5 12a25 23a25 12a45 23a45", "000 001 200 001 200"),
    "a checkpoint used elsewhere": ("x1a5 y2a25", "x00 y00"),
    "files without ids": ("x1-5 x2-25 x3-5 x3-45", "x00 x00 x10 x10"),
}


@pytest.mark.parametrize("case", CASES)
def test_runs_and_resumes(tmp_path, case):
    written, expected = (each.split() for each in CASES[case])
    for stamp, (folder, process, run_id, *step) in enumerate(written):
        for rank in range(2):
            dirpath = tmp_path / (f"version_{folder}" if folder.isdigit() else folder) / "modprof"
            run = Run(step=int("".join(step)), rank=rank)
            name = f"host_{process}{rank}{IDS[run_id]}.{stamp}{rank}{layout.PROFILE_SUFFIX}"
            path = tmp_path / layout.new_folder(str(dirpath), run) / name
            path.parent.mkdir(parents=True)
            path.touch()
    windows = layout.find_windows(str(tmp_path))
    assert [
        f"{each.run[0].removesuffix('/modprof')[-1]}{each.fit}{each.resumes}" for each in windows
    ] == expected


def test_a_capture_on_another_rank_is_no_resume(tmp_path):
    for step, rank, reason in ((5, 0, "schedule"), (12, 3, "capture"), (25, 0, "schedule")):
        folder = tmp_path / layout.new_folder(str(tmp_path), Run(step=step, rank=rank, reason=reason))
        folder.mkdir()
        (folder / f"host_{rank}{IDS['a']}.{step}{layout.PROFILE_SUFFIX}").touch()
    found = [(each.is_capture, each.fit, each.resumes) for each in layout.find_windows(str(tmp_path))]
    assert found == [(False, 0, 0), (True, 0, 0), (False, 0, 0)]


@pytest.mark.parametrize(("first_step", "subject"), [(0, "The run"), (2, "The 20 steps since the resume")])
def test_a_budget_says_which_part_it_covers(tmp_path, monkeypatch, first_step, subject):
    monkeypatch.setattr(FakeRun, "first_step", first_step)
    FakeRun(tmp_path, [20]).train()
    assert text.report(load(tmp_path)).startswith(f"{subject} took")


@pytest.mark.parametrize(
    "flags", [["--depth", "0"], ["--by-type", "--depth", "1"], ["--by-type", "--format", "csv"]]
)
def test_sums_that_make_no_sense_are_refused(flags, capsys):
    try:
        status = main(["report", str(RESUMED_RUN), *flags])
    except SystemExit as stop:
        status = stop.code
    assert (status, flags[0] in capsys.readouterr().err) == (2, True)


def test_the_recorded_run_names_no_machine():
    files = [path for path in RESUMED_RUN.rglob("*") if path.is_file()]
    contents = [
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files
    ]
    assert len(files) > 14
    assert not [
        found for each in contents for found in re.findall(rb"/(?:home|root|tmp|work)/[\w/.-]*", each)
    ]
