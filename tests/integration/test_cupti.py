"""When CUPTI may be detached, and what it costs where it stays. The GPU tests really detach it."""

import sys

import pytest
import torch
from msgspec.structs import replace
from recorded import recorded_profile

from lt_modprof.capture import cupti
from lt_modprof.capture.cupti_cost import CuptiCost, cost_per_step_ms


@pytest.fixture(autouse=True)
def attached(monkeypatch):
    """Returns a list that gets an entry whenever CUPTI would be detached."""
    detachings, state = [], cupti._Attachment(gpu=torch.device("cuda", 0), added_launch_ms=1.0)

    def detach():
        state.was_detached = True
        detachings.append(True)

    monkeypatch.setattr(cupti, "_state", state)
    monkeypatch.setattr(cupti, "detach", detach)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    return detachings


@pytest.fixture
def profile():
    return recorded_profile("h100_vgg13")


class HostBound(CuptiCost):
    def weigh(self, profile):
        return super().weigh(profile, step_ms=1000.0)  # the trace's GPU is busy for 346 ms


@pytest.mark.parametrize(("idle_ms", "share_paid"), [(-5, 0), (0, 0), (0.25, 0.25), (1, 1), (50, 1)])
def test_launches_cost_only_as_much_as_the_gpu_idles(profile, idle_ms, share_paid):
    totals = profile.totals
    step_ms = totals.wall_ms - totals.gpu_idle.total_ms + idle_ms
    alone = replace(profile, batches_from_workers=False)
    assert cost_per_step_ms(alone, step_ms, 1 / totals.launches) == pytest.approx(share_paid)


def test_they_hide_behind_a_slower_worker(profile):
    totals = replace(profile.totals, data_wait_ms=50.0)
    step_ms = totals.wall_ms - totals.gpu_idle.total_ms + 50.5
    waiting = replace(profile, totals=totals, batches_from_workers=True)
    assert cost_per_step_ms(waiting, step_ms, 1.0) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: patch.setenv("TEARDOWN_CUPTI", "0"), "TEARDOWN_CUPTI is set"),
        (lambda patch: patch.setattr(torch.version, "cuda", "12.4"), "needs CUDA 12.6"),
        (lambda patch: patch.setenv("CUDA_INJECTION64_PATH", "libToolsInjection64.so"), "another tool"),
        (lambda patch: patch.setenv("KINETO_USE_DAEMON", "1"), "another tool"),
        (lambda patch: patch.setitem(sys.modules, "triton.profiler", sys), "another tool"),
    ],
)
def test_what_keeps_it_attached(monkeypatch, profile, attached, change, reason):
    change(monkeypatch)
    with pytest.warns(UserWarning, match=reason):
        HostBound().weigh(profile)
    assert not attached


def test_so_does_a_graph_that_only_the_trace_shows(profile, attached):
    with pytest.warns(UserWarning, match="CUDA graphs"):
        HostBound().weigh(replace(profile, totals=replace(profile.totals, graph_cuda_ms=1)))
    assert not attached


def test_a_window_without_kernels_ends_the_detaching(profile, attached):
    cost = HostBound()
    cost.weigh(profile)
    cost.weigh(None)
    assert len(attached) == 2
    cost.weigh(replace(profile, device="cpu", run=replace(profile.run, gpu_in_use=True)))
    with pytest.warns(UserWarning, match="a window had no kernels"):
        cost.weigh(profile)
    assert len(attached) == 2


def test_never_beside_the_users_profiler(profile, attached):
    with torch.profiler.profile():
        HostBound().weigh(profile)
    assert not attached
