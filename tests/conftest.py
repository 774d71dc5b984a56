import os
import sys
import threading

import pytest
from hypothesis import HealthCheck, settings
from processes import worker_processes

from lt_modprof.recording.pipeline import window_files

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
def cupti_stays_attached(request, monkeypatch):
    """Detaching follows a timed probe and lasts for the process, so its tests start their own."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("lt_modprof.capture.cupti_cost._TOLERATED_SHARE", float("inf"))


@pytest.fixture(autouse=True)
def the_machines_load_opens_no_window(request, monkeypatch):
    """A test that starts beside this one really does slow its steps. Unit tests have a clock of their own."""
    if request.path.parent.name != "unit" and not request.node.get_closest_marker("watches_step_time"):
        monkeypatch.setattr("lt_modprof.regression.step_time_watch.LEAST_MS", float("inf"))


@pytest.fixture(autouse=True)
def nothing_left_behind(tmp_path_factory, monkeypatch):
    """Fails any test that leaves a profiler, patch, thread, worker process or temporary file of ours."""
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(window_files, "gettempdir", lambda: str(scratch))
    yield
    assert not list(scratch.glob("lt_modprof-*"))
    assert not [thread for thread in threading.enumerate() if thread.name == "lt_modprof"]
    assert not worker_processes(scratch)
    if torch := sys.modules.get("torch"):
        assert not torch.autograd._profiler_enabled()
        assert vars(torch.nn.Module)["__call__"] is torch.nn.Module._wrapped_call_impl
        assert "__getattribute__" not in vars(torch.nn.Module)
        loaders = torch.utils.data.dataloader
        for method in (
            torch.autograd.profiler.profile._prepare_trace,
            loaders.DataLoader.__iter__,
            loaders._BaseDataLoaderIter.__next__,
        ):
            assert "lt_modprof" not in method.__code__.co_filename
