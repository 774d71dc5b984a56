"""What real trackers stored, read back."""

import csv
import json
import struct

import lightning
import pytest
import torch
from builder import training_trace
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import export_instead, fit, our_warnings, scalars

from lt_modprof import Alert, load, profile
from lt_modprof.integrations import tracker_pages
from lt_modprof.integrations.lightning.trackers import page_of

SLOW = "<b>*模块*</b> with a name that is far too long for the title of an alert"
NAMES = [SLOW, "块模", "Head", "head", "a b", "a_b", "x" * 300 + "1", "x" * 300 + "2"]
MESSAGE = f"{SLOW} backward is up 100% (10 to 20 ms)."


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains for three epochs, and returns {key: [(step, value)]} for the modules' backward times."""

    def run(logger, **options):
        good = {name: (1, 10 + index) for index, name in enumerate(NAMES)}
        traces = [
            training_trace([times] * 3).save(tmp_path / f"{i}.json")
            for i, times in enumerate([good, good | {SLOW: (1, 20)}])
        ]
        export_instead(monkeypatch, *traces)
        with our_warnings() as warned:
            profiler, _ = fit(
                tmp_path,
                trainer={"logger": logger, "max_epochs": 3},
                alerts=[Alert("*", increase_pct=50)],
                **options,
            )
        assert warned == [f"lt_modprof: alert at step 29: {MESSAGE}"]
        last = {
            key: value for key, value in profiler.last_profile.metrics().items() if "backward_cuda" in key
        }
        assert sorted(last.values()) == [11, 12, 13, 14, 15, 16, 17, 20]
        wanted = {
            key: [(9, 10 if value == 20 else value), (19, value), (29, value)] for key, value in last.items()
        }
        return wanted | {"modprof/max_regression_pct": [(29, 100)]}

    return run


def test_tensorboard(tmp_path, train):
    logger = TensorBoardLogger(tmp_path)
    wanted = train(logger)
    assert {key: scalars(logger.log_dir)[key] for key in wanted} == wanted
    (text,) = EventAccumulator(logger.log_dir).Reload().Tensors("modprof/alert/text_summary")
    assert (text.step, text.tensor_proto.string_val[0].decode()) == (29, f"    {MESSAGE}")
    texts = EventAccumulator(logger.log_dir, {"tensors": 0}).Reload().Tensors("modprof/findings/text_summary")
    assert (texts[0].step, texts[-1].step) == (9, 29)
    assert all(line[:4] in ("", "    ") for line in texts[-1].tensor_proto.string_val[0].decode().split("\n"))


def test_csv(tmp_path, train):
    wanted = train(CSVLogger(tmp_path))
    with open(tmp_path / "lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert {
        key: [(int(row["step"]), float(row[key])) for row in rows if row[key]] for key in wanted
    } == wanted
    assert [row["epoch"] for row in rows] == ["0", "0", "1", "1", "2", "2"]  # the window, then the budget


def test_mlflow(tmp_path, train):
    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")
    wanted = train(logger, log_report=True)
    client = logger.experiment
    assert {
        key: [(m.step, m.value) for m in client.get_metric_history(logger.run_id, key)] for key in wanted
    } == wanted
    tags = {key: value for key, value in client.get_run(logger.run_id).data.tags.items() if "modprof" in key}
    assert f"The costliest module is {SLOW}, with 21.000 ms" in " ".join(tags.pop("modprof/findings").split())
    (page,) = tmp_path.glob(f"mlruns/*/{logger.run_id}/artifacts/modprof/report.html")
    assert "epoch 2" in page.read_text()
    assert tags == {"modprof/alert": MESSAGE, "modprof/alert_1": f"step 29: {MESSAGE}"}
    assert len(list(tmp_path.glob(f"mlruns/*/{logger.run_id}/modprof/*/*.pt.trace.json.gz"))) == 3


def test_an_mlflow_alert_outlasts_a_metric_that_is_half_written(tmp_path, monkeypatch):
    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")
    logger.log_metrics({"loss": 1.0}, 0)
    (file,) = tmp_path.glob("mlruns/*/*/metrics/loss")
    line = file.read_text()
    file.write_text("")
    monkeypatch.setattr(tracker_pages, "sleep", lambda _: file.write_text(line))
    page_of(logger).add_alert("slow", 3)
    assert logger.experiment.get_run(logger.run_id).data.tags["modprof/alert_1"] == "step 3: slow"


def wandb_records(path):
    """An offline run is a LevelDB log of protobuf records, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        left_in_block = 32768 - position % 32768
        if left_in_block < 7:
            position += left_in_block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    import wandb

    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    return wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_weights_and_biases(tmp_path, train, settings):
    import wandb

    twins = [f"{'encoder.' * 9}{name} is up 50% (2 to 3 ms)." for name in ("query", "value")]
    try:
        logger = WandbLogger(save_dir=tmp_path, offline=True, settings=settings)
        wanted = train(logger, log_report=True)
        for message in twins:
            page_of(logger).add_alert(message, 0)
    finally:
        wandb.finish()
        wandb.teardown()
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.history.item
    ]
    assert {
        key: [(row["trainer/global_step"], row[key]) for row in rows if key in row] for key in wanted
    } == wanted
    alerts = [record.alert for record in records if record.HasField("alert")]
    assert [alert.text for alert in alerts] == [MESSAGE, *twins]
    assert alerts[0].title.startswith("step 29: ")
    assert [len(title) for title in {alert.title for alert in alerts}] == [63] * 3  # repeats would be dropped
    texts = [values(record.summary.update).get("modprof/findings", "") for record in records]
    assert any("The costliest module" in " ".join(text.split()) for text in texts)
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/html/modprof/report_*.html"))) == 1


def train_plainly(folder, **options):
    model = torch.nn.Linear(2, 2)
    with our_warnings() as warned, profile(model, folder, **options) as profiler:
        for batch in profiler.batches([torch.ones(2)] * 10):
            model(batch).sum().backward()
    return warned


def test_a_plain_loop_finds_the_open_runs_and_leaves_the_users_steps_alone(tmp_path, settings):
    import mlflow
    import wandb

    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())
    try:
        wandb.init(dir=tmp_path, mode="offline", settings=settings)
        with mlflow.start_run() as run:
            assert not train_plainly(tmp_path / "modprof", log_report=True)
        wandb.log({"loss": 1}, step=0)
        tags = mlflow.get_run(run.info.run_id).data.tags
    finally:
        mlflow.set_tracking_uri(None)
        wandb.finish()
        wandb.teardown()
    assert "The costliest module is (root)" in " ".join(tags["modprof/findings"].split())
    (page,) = tmp_path.glob("mlruns/*/*/artifacts/modprof/report.html")
    (panel,) = tmp_path.glob("wandb/offline-run-*/files/media/html/modprof/report_*.html")
    assert panel.read_text() == page.read_text()
    records = list(wandb_records(next(tmp_path.glob("wandb/offline-run-*/*.wandb"))))
    (row,) = [values(record.history.item) for record in records if record.history.item]
    assert (row["_step"], row["loss"], row["modprof/report/_type"]) == (0, 1, "html-file")
    assert {"modprof/findings": tags["modprof/findings"]} in [values(each.summary.update) for each in records]


def test_a_profile_knows_its_precision_and_its_framework(tmp_path):
    profiler, _ = fit(tmp_path, trainer={"precision": "bf16-mixed"})
    saved = load(tmp_path)
    assert (saved.run.precision, saved.run.cuda_version) == ("float32 with bfloat16 autocast", None)
    assert saved.origin == profiler.last_profile.origin
    assert saved.origin.framework_version == lightning.__version__


def test_a_report_with_nowhere_to_go_is_a_warning(tmp_path):
    (warning,) = train_plainly(tmp_path, log_report=True)
    assert "log_report found no open run of W&B or MLflow" in warning
