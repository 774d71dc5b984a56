"""The main job: a window in each epoch, metrics, files and the closing table."""

import gzip
import json
import re
import shlex
from typing import get_args

import pytest
import torch
from builder import training_trace
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from recorded import expected, trace_path
from torch import nn
from training import WIDTH, At, Model, Planted, export_instead, fit, loader, our_warnings, rows, scalars

from lt_modprof import Alert, ModuleProfiler, load, profile
from lt_modprof.profiles.schema import BudgetKind
from lt_modprof.recording.plan import Plan, UpcomingBatches, plan_window

STEP_KEYS = ["wall", "forward", "backward", "optimizer", "communication", "data_wait", "other"]


def test_defaults(tmp_path, capsys):
    loggers = [TensorBoardLogger(tmp_path / "my logs"), CSVLogger(tmp_path / "csv")]
    with our_warnings() as warned:
        profiler, trainer = fit(tmp_path, trainer={"logger": loggers, "max_epochs": 2})
    result = profiler.last_profile
    assert not warned
    assert (result.device, result.steps, result.run.epoch, result.run.step) == ("cpu", 3, 1, 15)
    assert (result.clock.steps, result.run.batch_shape) == (4, f"[2,{WIDTH}]")

    logged = scalars(loggers[0].log_dir)
    modules = ["_root", "net", "net.N", "net.N.fc", "net.N.act"]
    wanted = {f"modprof/{kind}cpu_ms/{name}" for kind in ("", "forward_", "backward_") for name in modules}
    wanted |= {f"modprof/step/{name}_ms" for name in STEP_KEYS} | {
        "modprof/step/samples_per_s",
        "modprof/overhead_ms",
        "modprof/max_regression_pct",
    }
    wanted |= {f"modprof/epoch/{kind}_s" for kind in get_args(BudgetKind)}
    parts = ("compute", "data_wait", "preparation", "communication", "unknown")
    wanted |= {"modprof/step/preparation_ms", *(f"modprof/account/{part}_ms" for part in parts)}
    assert set(trainer.callback_metrics) == wanted
    # That one is logged only for a window that could be judged, which depends on the machine's load.
    assert set(logged) - {"epoch", "hp_metric"} | {"modprof/max_regression_pct"} == wanted
    for key, value in result.metrics().items():
        assert [step for step, _ in logged[key]] == [9, 19]
        assert logged[key][-1][1] == pytest.approx(value) == float(trainer.callback_metrics[key])
    assert result.metrics()["modprof/step/wall_ms"] == result.clock.wall_ms

    dirpath = tmp_path / "my logs/lightning_logs/version_0/modprof"
    traces = sorted(dirpath.glob("*/*.pt.trace.json.gz"))
    assert [path.parent.name for path in traces] == [
        "epoch0000-step000005-rank0",
        "epoch0001-step000015-rank0",
    ]
    assert re.fullmatch(r".+_\d+-[0-9a-f]{12}\.\d{19}\.pt\.trace\.json\.gz", traces[0].name)
    assert load(dirpath) == result
    assert load(traces[1]).modules == result.modules
    printed = capsys.readouterr().out
    assert re.search(r"net\.N\.fc +Linear +2 ", printed)
    # Lightning's own moving of the batch is preparation, and has a line if it takes 1%.
    assert re.search(r"optimizer .*\ndata .*\n(preparation .*\n)?remainder .*\ntotal .*100\.0%", printed)
    assert shlex.split(printed.splitlines()[-1], comments=True)[1:] == [
        "tensorboard",
        "--logdir",
        loggers[0].root_dir,
    ]


def test_a_recorded_cuda_trace_becomes_cuda_metrics(tmp_path, monkeypatch):
    export_instead(monkeypatch, trace_path("h100_vgg13"))
    logger = TensorBoardLogger(tmp_path)
    fit(tmp_path, trainer={"logger": logger}, top_k=3)
    logged = {key: values[0][1] for key, values in scalars(logger.log_dir).items()}
    wanted = expected("h100_vgg13")
    for name in ("Conv2d_1", "Conv2d_3", "Conv2d_5"):
        times = wanted["modules"][name]
        assert logged[f"modprof/cuda_ms/{name}"] == pytest.approx(times["forward"] + times["backward"])
        assert logged[f"modprof/forward_cuda_ms/{name}"] == pytest.approx(times["forward"])
        assert logged[f"modprof/backward_cuda_ms/{name}"] == pytest.approx(times["backward"])
    assert sum(key.startswith("modprof/cuda_ms/") for key in logged) == 3
    assert logged["modprof/step/cuda_ms"] == pytest.approx(wanted["gpu_ms"])
    assert logged["modprof/step/host_syncs"] == 0
    assert not [key for key in logged if "cpu" in key]


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize(
    ("batches", "plan"), [(100, (3, 2, 3)), (8, (3, 2, 3)), (6, (1, 2, 3)), (4, (0, 1, 3)), (2, (0, 0, 2))]
)
def test_a_short_epoch_shrinks_wait_then_warmup_then_active(batches, plan):
    assert plan_window(Plan(3, 2, 3), UpcomingBatches(left=batches, epoch_length=batches)) == Plan(*plan)


@pytest.mark.parametrize(("batches", "steps", "cold"), [(1, 1, True), (3, 3, True), (4, 3, False)])
def test_a_short_epoch_gives_a_profile(tmp_path, capsys, batches, steps, cold):
    with our_warnings() as warned:
        result = fit(tmp_path, data=loader(batches))[0].last_profile
    assert (result.steps, rows(result)["net"].calls) == (steps, 1)
    assert ("first step had to be measured" in capsys.readouterr().out) == bool(warned) == cold


def test_module_ranges_exist_only_inside_the_window(tmp_path):
    ranged = []
    probes = [
        type(f"At{batch}", (At,), {})(
            lambda *_: ranged.append(vars(nn.Module)["__call__"] is not nn.Module.__call__), batch
        )
        for batch in range(10)
    ]
    fit(tmp_path, callbacks=probes)
    assert ranged == [False] * 3 + [True] * 5 + [False] * 2


def test_the_window_holds_whole_steps(tmp_path):
    fit(tmp_path)
    (path,) = tmp_path.glob("modprof/*/*.pt.trace.json.gz")
    events = sorted(
        (e for e in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if e["ph"] == "X"),
        key=lambda e: e["ts"],
    )
    parts = ["modprof::fetch", "modprof::transfer", "modprof::module ", "modprof::backward", "aten::addcdiv_"]
    order = [e["name"] for e in events if e["name"] in parts or e["name"].startswith("ProfilerStep")]
    whole = [*parts, *[parts[-1]] * 3]  # four parameters
    assert order == ["ProfilerStep#5", *whole, "ProfilerStep#6", *whole, "ProfilerStep#7", *whole]


def test_every_n_epochs(tmp_path):
    fit(tmp_path, trainer={"max_epochs": 5}, every_n_epochs=2)
    assert sorted(path.name[:9] for path in tmp_path.glob("modprof/*-rank*")) == [
        "epoch0000",
        "epoch0002",
        "epoch0004",
    ]


def test_watch_logs_time_with_children(tmp_path):
    with pytest.warns(UserWarning, match="watch pattern 'decoder' matches no module"):
        profiler, trainer = fit(tmp_path, watch=["net.?", "net.N.fc", "decoder"], top_k=1)
    totals = {
        key.split("/")[-1]: float(v) for key, v in trainer.callback_metrics.items() if "total_cpu_ms" in key
    }
    assert set(totals) == {"net.0", "net.1", "net.N.fc"}
    assert totals["net.0"] == pytest.approx(rows(profiler.last_profile)["net.0"].cpu.total_ms)


def test_a_logged_module_stays_logged_up_to_three_times_top_k(tmp_path, monkeypatch):
    windows = [
        {"a": (9, 0)},
        {"a": (1, 0), "b": (9, 0)},
        {"b": (2, 0), "c": (9, 0)},
        {"b": (2, 0), "c": (3, 0), "d": (9, 0)},
    ]
    export_instead(
        monkeypatch, *(training_trace([each]).save(tmp_path / f"{i}.json") for i, each in enumerate(windows))
    )
    logger = TensorBoardLogger(tmp_path)
    _, trainer = fit(tmp_path, trainer={"logger": logger, "max_epochs": 4}, top_k=1)
    curves = {
        key[-1]: [v for _, v in values]
        for key, values in scalars(logger.log_dir).items()
        if "/cuda_ms/" in key
    }
    assert curves == {"a": [9, 1, 0], "b": [9, 2, 2], "c": [9, 3], "d": [9]}
    assert {key[-1] for key in trainer.callback_metrics if "/cuda_ms/" in key} == set("bcd")


def test_the_clock_reports_unprofiled_steps(tmp_path):
    class SlowWhenProfiled(Planted):
        def forward(self, x):
            self.seconds["forward"] = 0.3 if torch.autograd._profiler_enabled() else 0.0
            return super().forward(x)

    slow = SlowWhenProfiled()
    result = fit(tmp_path, Model(nn.Sequential(nn.Linear(WIDTH, WIDTH), slow)), loader(30))[0].last_profile
    assert result.totals.wall_ms > 300 > result.clock.wall_ms == result.metrics()["modprof/step/wall_ms"]
    assert 0 < result.clock.data_wait_ms == result.metrics()["modprof/step/data_wait_ms"]
    assert result.overhead_ms > sum(slow.took["forward"][5:8]) - 5 * result.clock.wall_ms
    assert f"{result.totals.wall_ms / result.clock.wall_ms:.2f} times as long" in " ".join(
        str(result).split()
    )


@pytest.mark.parametrize(
    "bad",
    [
        {"wait": -1},
        {"warmup": 1.5},
        {"active": 0},
        {"active": True},
        {"top_k": 0},
        {"top_k": "3"},
        {"every_n_epochs": 0},
        {"every_n_train_steps": 0},
        {"every_n_train_steps": 10, "every_n_epochs": 2},
        {"watch": [3]},
        {"watch": 3},
        {"ranks": "some"},
        {"ranks": 0},
        {"ranks": []},
        {"ranks": [-1]},
        {"keep_last": -1},
        {"with_stack": "no"},
        {"profile_slowdowns": 1},
        {"dirpath": 3},
        {"dirpath": ""},
        {"alerts": ["slow"]},
        {"baseline": "no/such/file"},
        {"baseline": 3},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        ModuleProfiler(**bad)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"above_ms": 1}, "module"),
        ({"module": "a", "step": "wall", "above_ms": 1}, "step"),
        ({"module": "a"}, "above_ms"),
        ({"module": "a", "above_ms": 1, "increase_pct": 1}, "increase_pct"),
        ({"module": "a", "increase_pct": "10%"}, "increase_pct"),
        ({"module": "a", "above_ms": float("nan")}, "above_ms"),
        ({"step": "speed", "above_ms": 1}, "step"),
        ({"step": "wall", "above_ms": 1, "phase": "forward"}, "phase"),
        ({"module": "a", "above_ms": 1, "action": "explode"}, "action"),
    ],
)
def test_a_bad_alert_is_named(bad, named):
    with pytest.raises((TypeError, ValueError), match=named):
        Alert(**bad)


def test_ranks_that_do_not_exist_and_a_model_that_is_none(tmp_path):
    with pytest.raises(ValueError, match=r"ranks=\(1,\)"):
        fit(tmp_path, ranks=[1])
    with pytest.raises(TypeError, match="model"):
        profile(print, tmp_path)


def test_the_printed_command_leads_to_the_windows_if_the_curves_are_elsewhere(tmp_path, capsys):
    fit(tmp_path, dirpath=tmp_path / "traces", trainer={"logger": TensorBoardLogger(tmp_path / "curves")})
    assert f"--logdir {tmp_path}/traces " in capsys.readouterr().out
