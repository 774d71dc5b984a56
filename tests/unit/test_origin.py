"""Where a profile came from, in repositories made for the test."""

import os
import subprocess
import sys
import sysconfig
import threading
import time
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
from built_windows import steady
from git_repository import GitRepository
from msgspec.structs import replace

from lt_modprof import diff
from lt_modprof.integrations.training_script import training_script
from lt_modprof.profiles.origin import Origin
from lt_modprof.recording.pipeline.origin_reader import OriginReader


@pytest.fixture
def repository(tmp_path):
    made = GitRepository(tmp_path / "code")
    made.commit({"train.py": "pass", "model.py": "pass"})
    return made


def origin_of(path):
    reader = OriginReader("1.0", str(path))
    reader._thread.join(60)
    return reader.origin


def test_the_commit_is_the_scripts_and_not_the_working_directorys(repository, tmp_path, monkeypatch):
    other = GitRepository(tmp_path / "other")
    other.commit({"data": "1"})
    head = repository.head()
    monkeypatch.chdir(other.folder)
    monkeypatch.setenv("GIT_DIR", str(other.folder / ".git"))
    (other.folder / "link.py").symlink_to(repository.folder / "train.py")
    for path in (repository.folder / "train.py", repository.folder, "link.py"):
        origin = origin_of(path)
        assert (origin.commit, origin.dirty, origin.framework_version) == (head, False, "1.0")
    assert abs((datetime.now(timezone.utc) - datetime.fromisoformat(origin.started)).total_seconds()) < 600


def test_what_makes_a_tree_dirty(repository):
    script, index = repository.folder / "train.py", repository.folder / ".git/index"
    (repository.folder / "new.py").write_text("pass")
    os.utime(script, (1e9, 1e9))  # a plain `git status` would lock the index to note that
    before = index.read_bytes()
    assert origin_of(script).dirty is False
    assert origin_of(repository.folder / "new.py").dirty is True
    (repository.folder / "model.py").write_text("changed")
    assert origin_of(script).dirty is True
    assert index.read_bytes() == before


def test_training_may_remove_a_variable_while_git_is_asked(repository, monkeypatch):
    def names_with_a_removed_one(environment):
        yield from names
        if threading.current_thread() is not threading.main_thread():
            yield "REMOVED_MEANWHILE"

    names = list(os.environ)
    with monkeypatch.context() as patched:
        patched.setattr(type(os.environ), "__iter__", names_with_a_removed_one)
        origin = origin_of(repository.folder)
    assert origin.commit == repository.head()


def test_without_a_repository_a_commit_or_git_it_is_unknown(repository, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    origins = [
        origin_of(path) for path in (tmp_path, tmp_path / "gone/x.py", GitRepository(tmp_path / "new").folder)
    ]
    monkeypatch.setenv("PATH", str(tmp_path))
    origins.append(origin_of(repository.folder))
    assert {(each.commit, each.dirty) for each in origins} == {(None, None)}
    assert capfd.readouterr() == ("", "")


def test_a_git_that_hangs_is_not_waited_for_and_is_ended(tmp_path, monkeypatch):
    git, pid_file = tmp_path / "git", tmp_path / "pid"
    hang = f"echo $$ > {pid_file}; exec sleep 600"
    git.write_text(f'#!/bin/sh\ncase "$*" in *rev-parse*) echo {"a" * 40};; *) {hang};; esac\n')
    git.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    reader = OriginReader(None, str(tmp_path))
    while not (pid_file.exists() and pid_file.read_text()):
        time.sleep(0.01)
    assert (reader.origin.commit, reader.origin.dirty) == ("a" * 40, None)
    reader.close()
    reader._thread.join(20)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


def test_python_dash_m_names_the_modules_file(repository, tmp_path):
    code = "from lt_modprof.integrations.training_script import *; print(training_script())"
    repository.commit({"train.py": code})
    path = os.pathsep.join([str(repository.folder), os.environ.get("PYTHONPATH", "")])
    command, environment = [sys.executable, "-m", "train"], os.environ | {"PYTHONPATH": path}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.strip() == str(repository.folder / "train.py")


@pytest.mark.parametrize(
    "file", [None, pytest.__file__, os.__file__, f"{sysconfig.get_path('scripts')}/pytest"]
)
def test_the_working_directory_stands_in_for_a_notebook_or_an_installed_program(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=file))
    assert training_script() == os.getcwd()


def test_diff_lists_what_differs_and_nothing_that_is_unknown():
    def side(commit, dirty, version, **run):
        origin = Origin(started=commit, commit=commit * 40, dirty=dirty, framework_version=version)
        return replace(steady(), origin=origin, run=replace(steady().run, framework="lightning", **run))

    before = side("a", False, "2.5", cuda_version="12.8", precision="float32", torch_version="2.8")
    after = side("b", True, "2.6", cuda_version="13.0", precision="bfloat16")
    assert diff(before, after).caveats == (
        "The commit differs: aaaaaaa before, bbbbbbb-dirty after.",
        "The CUDA version differs: 12.8 before, 13.0 after.",
        "The Lightning version differs: 2.5 before, 2.6 after.",
        "The precision differs: float32 before, bfloat16 after.",
    )
    assert diff(steady(), after).caveats == ()
