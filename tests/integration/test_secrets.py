"""A secret in `dirpath` or `baseline` is in nothing that a run says or stores."""

import gzip
import re
import traceback

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from secret_urls import SECRET, URLS, mock_filesystem  # noqa: F401
from training import fit, our_warnings

from lt_modprof import ModuleProfiler, load


def leaked(text):
    return [part for part in SECRET.split("/") if part in text]


@pytest.mark.parametrize("url", URLS)
def test_the_summary_the_files_and_the_checkpoint(tmp_path, capfd, url):
    profiler, _ = fit(tmp_path, dirpath=url, with_stack=True)
    said = "".join(capfd.readouterr())
    assert re.search(r"lt-modprof report '\S*mock://\S*\*\*\*\S*'\n", said)
    stored = [
        (gzip.decompress(file.getvalue()) if path.endswith(".gz") else file.getvalue()).decode()
        for path, file in MemoryFileSystem.store.items()
    ]
    assert len(stored) == 3  # the trace, the profile and the status
    assert not leaked("".join([said, *stored, str(profiler.state_dict())]))


@pytest.mark.parametrize("url", URLS)
def test_a_folder_that_refuses(tmp_path, monkeypatch, url):
    def refuse(self, path, *_, **__):
        raise PermissionError(f"{path} refuses the password {SECRET}")

    monkeypatch.setattr(MemoryFileSystem, "makedirs", refuse)
    with our_warnings() as warned:
        fit(tmp_path, dirpath=url)
    assert "refuses the password ***" in "".join(warned)
    with pytest.raises(ValueError, match="baseline") as raised:
        ModuleProfiler(baseline=url)
    assert not leaked("".join([*warned, *traceback.format_exception(raised.value)]))


@pytest.mark.parametrize("url", URLS)
def test_the_files_can_be_read_back(tmp_path, url):
    profiler, _ = fit(tmp_path, dirpath=url)
    assert load(url).modules == profiler.last_profile.modules
