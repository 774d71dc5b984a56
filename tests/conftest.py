import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ |= {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def nothing_left_behind(tmp_path_factory, monkeypatch):
    """Fails any test that leaves a profiler, patch, thread, helper process or temporary file of ours."""
    scratch = tmp_path_factory.mktemp("scratch")
    make_folder = tempfile.mkdtemp

    def ours_in_scratch(suffix=None, prefix=None, dir=None):
        return make_folder(suffix, prefix, scratch if prefix == "lt_modprof-" else dir)

    monkeypatch.setattr(tempfile, "mkdtemp", ours_in_scratch)
    yield
    assert not list(scratch.iterdir())
    assert not [thread for thread in threading.enumerate() if thread.name == "lt_modprof"]
    assert not helper_processes(scratch)
    if torch := sys.modules.get("torch"):
        assert not torch.autograd._profiler_enabled()
        loaders = torch.utils.data.dataloader
        for method in (
            torch.autograd.profiler.profile._prepare_trace,
            loaders.DataLoader.__iter__,
            loaders._BaseDataLoaderIter.__next__,
        ):
            assert "lt_modprof" not in method.__code__.co_filename


def helper_processes(scratch):
    def command(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if bytes(scratch) + b"/" in command(path)]
