"""Two real gloo ranks on loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from training import fit, owners_of, rows

from lt_modprof import load
from lt_modprof.capture import distributed

LINEARS = {"net.0.fc", "net.1.fc"}


def run(scenario, folder):
    """The merged profile, what rank 0 saw, and the output, having checked that both ranks agree."""
    command = [sys.executable, Path(__file__).parents[1] / "support/two_ranks.py", scenario, folder]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    seen = [json.loads((folder / f"seen{rank}").read_text()) for rank in (0, 1)]
    assert seen[0] == seen[1]
    assert load(folder / "profile0") == load(folder / "profile1")
    assert output.count("Traces:  tensorboard") == 1
    return load(folder / "profile0"), seen[0], output


def test_ddp(tmp_path):
    result, seen, _ = run("ddp", tmp_path)
    assert seen["epochs"] == 2  # EarlyStopping ended it
    assert list(tmp_path.glob("best/*.ckpt"))
    assert owners_of(result, "AddmmBackward0") == LINEARS
    planted = rows(result)["net.2"]
    assert planted.slowest_rank == 1
    assert planted.slowest_rank_ms > 200 > planted.cpu.self_ms > 100
    assert [finding.module for finding in result.findings if finding.code == "straggler"] == ["net.2"]
    waiting = result.ranks[0].totals
    assert waiting.communication_ms >= waiting.exposed_communication_ms > waiting.cpu.backward_ms
    assert seen["metrics"]["modprof/step/communication_ms"] > 0
    assert load(tmp_path / "host1").missing_ranks == (0,)


def test_ddp_spawn_with_rank_0_recording_and_an_alert_that_stops_both(tmp_path):
    result, seen, output = run("ddp_spawn", tmp_path)
    assert seen["epochs"] == 1
    assert output.count("Stopping training") == 1
    assert (result.ranks, result.missing_ranks) == ((), ())
    assert load(tmp_path / "lightning_logs/version_0/modprof").modules == result.modules


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 itself fails on a CPU in torch 2.6")
def test_fsdp2(tmp_path):
    result, _, _ = run("fsdp2", tmp_path)
    assert owners_of(result, "AddmmBackward0") == LINEARS
    assert owners_of(result, "AddBackward0") == {"net.0", "net.1"}
    assert (rows(result)["net.0"].type, rows(result)["net.0"].group) == ("Block", "net.N")
    assert result.phases.communication_ms > 0
    assert not [op for op in result.operators if op.module is not None and "c10d" in repr(op)]
    assert load(tmp_path / "modprof").modules == result.modules


def test_one_ranks_failure_hangs_no_one(tmp_path):
    result, seen, output = run("broken", tmp_path)
    assert "ZeroDivisionError" in output
    assert (seen["epochs"], result.run.rank, result.missing_ranks) == (2, 1, (0,))


def test_ranks_open_an_extra_window_together(tmp_path):
    result, _, output = run("slowdown", tmp_path)
    assert len(result.ranks) == 2
    assert "steps slowed from" in output
    assert "Rank 1 holds the others up" in output
    assert "more in net.2" in output


def test_a_trainer_of_its_own_never_uses_a_process_group_that_happens_to_exist(tmp_path, monkeypatch):
    # It has no collectives, so any use of one would fail.
    group = SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 2
    )
    monkeypatch.setattr(distributed, "dist", group)
    run_alone = fit(tmp_path)[0].last_profile.run
    assert (run_alone.rank, run_alone.world_size) == (0, 1)
