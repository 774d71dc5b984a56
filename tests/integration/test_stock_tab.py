"""torch-tb-profiler, in a real TensorBoard, shows what we prepare for it."""

import gzip
import json
import shutil
import time

import pytest
from recorded import FOLDER, TRACES, expected, recorded_profile, trace_path
from simulated import ledger_of, simulated_path
from tensorboard_server import tensorboard, wait_for
from training import fit

from lt_modprof import load
from lt_modprof.cli import main

PLUGIN = "data/plugin/pytorch_profiler"


def convert(source, folder):
    assert main(["report", str(source), "--format", "tensorboard", "-o", str(folder)]) == 0
    (path,) = folder.glob("*.pt.trace.json.gz")
    return path


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    for trace in ("h100_vgg13", "mi300_resnet_ckpt", "a100_ddp", "rocm_vllm") if FOLDER.is_dir() else ():
        convert(trace_path(trace), logdir / trace)
    (logdir / "simulated").mkdir()  # as the callback wrote it
    shutil.copy(simulated_path("mixed_precision"), logdir / "simulated/worker.1.pt.trace.json.gz")
    with tensorboard(logdir) as server:
        server.logdir = logdir
        yield server


def view(board, run, route, **query):
    wait_for(lambda: run in board.json(f"{PLUGIN}/runs")["runs"])
    (worker,) = board.json(f"{PLUGIN}/workers", run=run, view="Overview")
    span = board.json(f"{PLUGIN}/spans", run=run, worker=worker)
    return board.json(
        f"{PLUGIN}/{route}", run=run, worker=worker, **({"span": span[0]} if span else {}), **query
    )


def module_rows(board, run):
    rows, pending = {}, [(None, row) for row in view(board, run, "module")["data"]]
    while pending:
        parent, row = pending.pop()
        assert row["name"] not in rows
        rows[row["name"]] = row | {"parent": parent}
        pending += [(row["name"], child) for child in row["children"]]
    return rows


@pytest.mark.xdist_group("board")
@pytest.mark.parametrize("trace", ["h100_vgg13", "mi300_resnet_ckpt", "a100_ddp", "rocm_vllm"])
def test_operator_device_times(board, trace):
    wanted = expected(trace)
    operators = view(board, trace, "operation/table", group_by="Operation")["data"]
    total_ms = sum(row["device_self_duration"] for row in operators) / 1000
    # The plugin books some collectives under no operator.
    assert wanted["gpu_ms"] - wanted["communication_ms"] <= total_ms * 1.005
    assert total_ms <= wanted["gpu_ms"] * 1.005


@pytest.mark.xdist_group("board")
@pytest.mark.parametrize(
    ("trace", "module"), [("h100_vgg13", "Conv2d_1"), ("mi300_resnet_ckpt", "BatchNorm2d_0")]
)
def test_module_view_has_forward_and_backward_device_times(board, trace, module):
    wanted, rows = expected(trace)["modules"][module], module_rows(board, trace)
    assert rows[module]["device_duration"] / 1000 == pytest.approx(wanted["forward"], rel=0.01)
    assert rows[f"{module} [backward]"]["device_duration"] / 1000 == pytest.approx(
        wanted["backward"], rel=0.01
    )


@pytest.mark.xdist_group("board")
def test_steps_are_counted_once(board):
    steps = recorded_profile("mi300_resnet_ckpt").steps
    assert len(view(board, "mi300_resnet_ckpt", "overview")["steps"]["rows"]) == steps == 3


@pytest.mark.xdist_group("board")
def test_the_callbacks_own_trace_from_the_simulated_gpu(board):
    wanted, rows = ledger_of("mixed_precision"), module_rows(board, "simulated")
    steps = len(view(board, "simulated", "overview")["steps"]["rows"])
    operators = view(board, "simulated", "operation/table", group_by="Operation")["data"]
    shown = [
        sum(row["device_self_duration"] for row in operators),
        rows["net.4"]["device_duration"],
        rows["net.4 [backward]"]["device_duration"],
    ]
    assert [us / 1000 / steps for us in shown] == pytest.approx(
        [wanted["cuda_ms"], wanted["modules"]["forward:net.4"], wanted["modules"]["backward:net.4"]],
        rel=0.005,
    )


@pytest.mark.xdist_group("board")
def test_windows_written_after_tensorboard_started(board):
    wait_for(lambda: board.json(f"{PLUGIN}/runs")["runs"])
    fit(board.logdir, trainer={"max_epochs": 2}, with_stack=True)
    for run in ("modprof/epoch0000-step000005-rank0", "modprof/epoch0001-step000015-rank0"):
        rows = module_rows(board, run)
        assert (rows["net.0.fc"]["parent"], rows["net.0.fc"]["occurences"]) == ("net.0", 3)
        assert rows["net.0.fc [backward]"]["parent"] == "net.0 [backward]"
        assert rows["net [backward]"]["host_duration"] > rows["net.0.fc [backward]"]["host_duration"] > 0
        costs = {
            each["name"]: each["value"] for each in view(board, run, "overview")["performance"][0]["children"]
        }
        assert costs["DataLoader"] > 0
        operators = view(board, run, "operation/table", group_by="Operation")["data"]
        assert not [row for row in operators if "modprof" in row["name"]]


@pytest.mark.xdist_group("board")
def test_the_distributed_view_shows_a_runs_ranks_together(board, tmp_path):
    for rank in (0, 1):  # as two hosts of one name would write them
        trace = json.loads(gzip.decompress(simulated_path("ddp").read_bytes()))
        trace["distributedInfo"]["rank"] = trace["modprof"]["run"]["rank"] = rank
        (folder := tmp_path / f"epoch0000-step000005-rank{rank}").mkdir()
        (folder / f"host_1.{time.time_ns()}.pt.trace.json.gz").write_bytes(
            gzip.compress(json.dumps(trace).encode())
        )
    assert main(["report", str(tmp_path), "--format", "tensorboard", "-o", str(tmp_path / "both")]) == 0
    (tmp_path / "both").rename(board.logdir / "both")
    wait_for(lambda: "both" in board.json(f"{PLUGIN}/runs")["runs"])
    assert "Distributed" in board.json(f"{PLUGIN}/views", run="both")
    span = board.json(f"{PLUGIN}/spans", run="both", worker="All")[0]
    steps = board.json(f"{PLUGIN}/distributed/overlap", run="both", worker="All", span=span)["data"]
    assert len(steps["all"]) == 2
    assert all(overlapping + alone > 0 for _, overlapping, alone, _ in steps["all"].values())


@pytest.mark.parametrize("trace", [name for name in TRACES if name != "v100_memory"])
def test_a_converted_trace_reads_back_with_nothing_counted_twice(tmp_path, trace):
    once = convert(trace_path(trace), tmp_path / "once")
    assert load(once) == recorded_profile(trace)
    if trace in ("h100_vgg13", "mi250_toy"):
        twice = convert(once, tmp_path / "twice")
        first, second = (
            json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] for path in (once, twice)
        )
        assert len(first) == len(second)


def test_converting_never_overwrites_the_original(tmp_path, capsys):
    path = convert(trace_path("mi250_toy"), tmp_path)
    assert main(["report", str(path), "--format", "tensorboard", "-o", str(tmp_path)]) == 2
    assert "would replace it" in capsys.readouterr().err
