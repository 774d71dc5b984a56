"""Where the command line writes, and how it fails."""

import gc
import os
import subprocess
import sys

import pytest
from builder import training_trace

from lt_modprof import cli, collector, load
from lt_modprof.analysis import profile_reader
from lt_modprof.cli import main
from lt_modprof.storage import filesystem
from lt_modprof.trace.reader import Trace, read_trace

COMMAND = [sys.executable, "-m", "lt_modprof", "report"]


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return training_trace([{"a\x1b[2J\x9b": (1, 2)}] * 2).save(tmp_path / "one/trace.json")


@pytest.mark.parametrize(
    "source", ["one", "one/trace.json", "file://{}/one/trace.json", "file://{}/one", "link", "~/one"]
)
@pytest.mark.parametrize("target", ["one/trace.json", "file://{}/one/trace.json", "link/trace.json"])
def test_the_input_is_never_replaced(trace, tmp_path, capsys, source, target):
    (tmp_path / "link").symlink_to("one")
    before, source, target = trace.read_bytes(), source.format(tmp_path), target.format(tmp_path)
    assert main(["report", source, "-o", target]) == main(["diff", "elsewhere", source, "-o", target]) == 2
    assert capsys.readouterr().err.count("would replace it") == 2
    assert trace.read_bytes() == before


def test_a_remote_input_is_never_replaced(trace):
    assert main(["report", "one", "--format", "json", "-o", "memory://cli/saved.json"]) == 0
    assert main(["report", "memory:///cli/saved.json", "-o", "memory://cli/saved.json"]) == 2


def test_a_new_result_needs_one_listing_of_the_input(trace, monkeypatch):
    listed, files_under = [], filesystem.files_under
    monkeypatch.setattr(
        filesystem, "files_under", lambda folder: listed.append(folder) or files_under(folder)
    )
    assert main(["report", "one", "-o", "out.txt"]) == 0
    assert listed == ["one"]


def test_a_result_may_replace_an_earlier_one_and_keeps_its_mode(trace, tmp_path):
    for name, form in (("one/out.json", "json"), ("one/out.txt", "text")):
        assert main(["report", "one", "--format", form, "-o", name]) == 0
        os.chmod(name, 0o640)
        assert main(["report", "one", "--format", form, "-o", name]) == 0
        assert os.stat(name).st_mode & 0o777 == 0o640


def test_a_result_replaces_only_its_own_kind(trace, tmp_path):
    commands = [["report", "one", "--module", "*"], ["diff", "one/trace.json", "one"], ["report", "one"]]
    for index, command in enumerate(commands):
        os.utime(trace, (4e9, 4e9))  # so that it stays the newest
        arguments = [*command, "--format", "json", "-o", f"one/{index}.json"]
        assert main(arguments) == main(arguments) == 0
    saved = (tmp_path / "one/2.json").read_bytes()
    assert main(["report", "one", "-o", "one/2.json"]) == 2
    assert main(["diff", "one", "one", "--format", "json", "-o", "one/2.json"]) == 2
    assert (tmp_path / "one/2.json").read_bytes() == saved


def test_a_tilde_is_the_home_folder(trace, tmp_path):
    assert main(["report", "~/one", "--output=~/r.txt"]) == 0
    load("~/one").save("~/saved.json")
    assert sorted(os.listdir(tmp_path)) == ["one", "r.txt", "saved.json"]


def test_a_dash_is_standard_output_and_a_folder_is_no_file(trace, tmp_path, capsys):
    assert main(["report", "one", "-o", "-"]) == 0
    assert "ms per step" in capsys.readouterr().out
    for arguments in (["-o", "new/"], ["-o", "."], ["--format", "tensorboard", "-o", "-"]):
        assert main(["report", "one", *arguments]) == 2
        assert "folder" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["one"]


@pytest.mark.parametrize("target", ["/dev/stdout", "/dev/fd/1"])
def test_a_log_is_appended_to(trace, tmp_path, target):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as appended:
        subprocess.run([*COMMAND, "one", "-o", target], stdout=appended, check=True)
    assert log.read_text().startswith("earlier\n") and "ms per step" in log.read_text()


@pytest.mark.parametrize("redirection", [">&-", ">&- 2>&-", ">/dev/full"])
def test_an_output_that_cannot_be_written_is_no_regression(trace, redirection):
    assert subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "one"]).returncode == 2


@pytest.mark.parametrize(
    ("error", "message"), [(MemoryError, "out of memory"), (KeyError, "a fault of ours")]
)
def test_no_failure_passes_for_a_regression(trace, monkeypatch, capsys, error, message):
    def failing(*_):
        raise error

    monkeypatch.setattr(cli.diff_command, "load_path", failing)
    assert main(["diff", "one", "one"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("form", ["text", "csv", "json", "stacks"])
def test_no_format_passes_terminal_escapes_through(trace, capsys, form):
    assert main(["report", "one", "--format", form]) == 0
    printed = capsys.readouterr().out
    assert "[2J" in printed and not {"\x1b", "\x9b"} & set(printed)


@pytest.mark.parametrize(("is_program", "kept"), [(True, 1), (False, 0)])
def test_only_the_program_keeps_a_trace_and_never_two(trace, monkeypatch, is_program, kept):
    def traces():
        return sum(type(each) is Trace for each in gc.get_objects())

    def read_alone(pieces):
        assert traces() == before
        return read_trace(pieces)

    gc.collect()
    before = traces()
    monkeypatch.setattr(profile_reader, "read_trace", read_alone)
    monkeypatch.setattr(collector, "_kept", None)
    if is_program:
        collector.leave_freeing_to_exit()
    with collector.without_gc():
        load(trace)
        load(trace)
        assert traces() == before + kept
