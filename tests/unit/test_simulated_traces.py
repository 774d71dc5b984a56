"""The CUDA analysis on our own callback's traces from the simulated GPU, against its ledger."""

import csv
import gzip
import io
import json
import re

import pytest
from simulated import SIMULATED, ledger_of, simulated_path, simulated_profile

from lt_modprof import load
from lt_modprof.cli import main

each_trace = pytest.mark.parametrize("name", SIMULATED)


def close_to(value):
    return pytest.approx(value, rel=0.005)


@each_trace
def test_it_says_that_it_is_simulated_and_names_no_machine(name):
    text = gzip.decompress(simulated_path(name).read_bytes()).decode()
    assert "Simulated" in simulated_profile(name).run.gpu
    assert json.loads(text)["host_name"] == "simulated"
    assert not re.search(r'"/\w+/', text)


@each_trace
def test_totals(name):
    profile, wanted = simulated_profile(name), ledger_of(name)
    assert profile.totals.cuda_ms == close_to(wanted["cuda_ms"])
    assert profile.totals.communication_cuda_ms == close_to(wanted["communication_ms"])
    assert all(row.wall_ms >= row.phases.total_ms - row.phases.communication_ms for row in profile.step_rows)


@each_trace
def test_modules(name):
    measured = {
        f"{phase}:{row.name}": ms
        for row in simulated_profile(name).modules
        for phase in ("forward", "backward", "recompute")
        if row.name and (ms := getattr(row.cuda, f"self_{phase}_ms"))
    }
    assert measured == close_to(ledger_of(name)["modules"])


@each_trace
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_parts_add_up(name, device):
    profile = simulated_profile(name)
    phases = getattr(profile.totals, device)
    modules = sum(getattr(row, device).self_ms for row in profile.modules)
    named = phases.optimizer_ms + phases.communication_ms + phases.data_ms + phases.remainder_ms
    assert modules + named == pytest.approx(phases.total_ms, abs=0.001)
    assert sum(op.cuda_ms for op in profile.operators) == pytest.approx(profile.totals.cuda_ms, abs=0.001)


@pytest.mark.parametrize(
    ("name", "code"),
    [("item", "host-sync"), ("input_bound", "input-bound"), ("full_buffer", "incomplete-trace")],
)
def test_each_fault_is_found_where_it_was_planted_and_nowhere_else(name, code):
    assert [each for each in SIMULATED if code in {f.code for f in simulated_profile(each).findings}] == [
        name
    ]


def test_a_sync_costs_idle_time_and_not_the_time_blocked():
    profile = simulated_profile("item")
    (finding,), (sync,) = profile.findings, profile.syncs
    assert (finding.module, finding.op, finding.count) == ("net.2", "aten::item", 1)
    assert 0 < finding.cost_ms <= profile.totals.gpu_idle.total_ms < sync.blocked_ms / 10


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        ("mixed_precision", {"GradScaler's overflow check"}),
        ("ddp", {"Lightning's SIGTERM check", "DDP's statistics"}),
        ("fsdp", {"Lightning's SIGTERM check", "FSDP"}),
    ],
)
def test_the_libraries_own_syncs_are_named(name, sources):
    assert {(sync.source, sync.in_library) for sync in simulated_profile(name).syncs} == {
        (source, True) for source in sources
    }


def test_loading_hides_all_the_kernels():
    totals = simulated_profile("input_bound").totals
    assert totals.wall_ms == pytest.approx(totals.cpu.total_ms, abs=2)


def test_a_full_buffer_leaves_the_whole_step():
    profile = simulated_profile("full_buffer")
    assert (profile.steps, profile.totals.skipped_steps) == (1, 2)


def test_a_replayed_step_has_no_phase():
    profile = simulated_profile("graph")
    assert (profile.totals.graph_cuda_ms, profile.phases.forward_ms) == (close_to(10), 0)
    assert re.search(r"graph \(phase unknown\) +10\.000 +100\.0%", str(profile))


@each_trace
def test_reports(tmp_path, capsys, name):
    def report(*arguments):
        assert main(["report", str(simulated_path(name)), *map(str, arguments)]) == 0
        return capsys.readouterr().out

    profile, wanted = simulated_profile(name), ledger_of(name)
    (total,) = re.findall(r"^total .* ([\d.]+) +100\.0%", report(), re.MULTILINE)
    assert float(total) == close_to(wanted["cuda_ms"])
    stacks_us = sum(int(line.rpartition(" ")[2]) for line in report("--format", "stacks").splitlines())
    assert stacks_us / 1000 == close_to(wanted["cuda_ms"])
    for row in csv.DictReader(io.StringIO(report("--format", "csv"))):
        if row["name"]:
            backward = wanted["modules"].get(f"backward:{row['name']}", 0)
            assert float(row["cuda_self_backward_ms"]) == close_to(backward)
    assert "Simulated A100" in report("--format", "html")
    report("--format", "json", "-o", tmp_path / "saved.json")
    assert load(tmp_path / "saved.json") == profile
