"""`overhead_ms` holds our own cost, and no stall that only fell into a window."""

import time

import pytest
import torch
from fake_time import FakeTime
from training import At, blocks, fit, loader

from lt_modprof import profile
from lt_modprof.integrations import this_machine
from lt_modprof.recording.pipeline import window_pipeline, worker
from lt_modprof.recording.timing import overhead

STALL_S = 1000


@pytest.mark.parametrize(
    ("profiled_ms", "recorded", "stretch"),
    [
        ([11, 11, 15, 15, 15], 3, 17),
        ([9000, 11, 15, 15, 15], 3, 21),
        ([11, 11, 15, 9000, 15], 3, 17),
        ([11, 11, 9000, 9000, 15], 3, 47),
        ([9000, 15], 2, 10),
        ([15], 1, 5),
        ([9000], 1, 30),
        ([], 0, 0),
    ],
)
def test_steps_count_as_far_as_all_recorded_ones_were_slowed(profiled_ms, recorded, stretch):
    assert overhead.stretch_ms(profiled_ms, recorded, usual_ms=10, own_ms=30) == stretch


@pytest.mark.parametrize(("batch", "active"), [(3, 3), (6, 3), (5, 1)], ids=["warm-up", "recorded", "alone"])
def test_a_stall_in_a_step(tmp_path, monkeypatch, batch, active):
    fake = FakeTime(monkeypatch, window_s=0.05)
    stall = At(lambda *_: setattr(fake, "now", fake.now + STALL_S), batch)
    profiler, _ = fit(tmp_path, callbacks=[fake.steps(lambda _: 0.01), stall], active=active)
    # A lone recorded step has none to be compared with, and counts for as much as the export.
    assert profiler.last_profile.overhead_ms == pytest.approx(100 if active == 1 else 50, abs=1)


@pytest.mark.parametrize("place", ["export", "wait for the analysis"])
def test_a_process_that_is_stopped_inside_our_own_call(tmp_path, monkeypatch, place):
    """Time passes, and the process uses no CPU."""
    owner, name = (
        (torch.profiler.profile, "export_chrome_trace")
        if place == "export"
        else (window_pipeline, "finishes")
    )
    original, stalls = getattr(owner, name), []

    def stalling(*arguments):
        stalls.append(STALL_S)
        return original(*arguments)

    monkeypatch.setattr(owner, name, stalling)
    monkeypatch.setattr(this_machine, "perf_counter", lambda: time.perf_counter() + sum(stalls))
    model = blocks()
    with profile(model, tmp_path) as session:
        for batch in loader(8):
            model(batch)
            session.step()
    assert stalls
    assert 0 < session.last_profile.overhead_ms < 100 * STALL_S


def test_a_slow_export_and_a_slow_analysis_are_ours(tmp_path, monkeypatch):
    export, decode = torch.profiler.profile.export_chrome_trace, worker.decode_profile

    def busy_export(profiler, path):
        until = time.thread_time() + 1.2
        while time.thread_time() < until:
            pass
        export(profiler, path)

    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", busy_export)
    monkeypatch.setattr(worker, "decode_profile", lambda text: time.sleep(1.3) or decode(text))
    assert fit(tmp_path, data=loader(8))[0].last_profile.overhead_ms > 2400


def test_quick_profiled_steps_do_not_cancel_our_own_cost():
    assert overhead.stretch_ms([10.0] * 5, 3, usual_ms=50, own_ms=30) == 0
