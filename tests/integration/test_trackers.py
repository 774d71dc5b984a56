"""What real trackers stored, read back."""

import csv
import json
import struct

import pytest
from builder import training_trace
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import export_instead, fit, our_warnings, scalars

from lt_modprof import Alert
from lt_modprof.integrations.lightning.trackers import notify
from lt_modprof.regression.alerts import AlertEvent

SLOW = "<b>*模块*</b> with a name that is far too long for the title of an alert"
NAMES = [SLOW, "块模", "Head", "head", "a b", "a_b", "x" * 300 + "1", "x" * 300 + "2"]
MESSAGE = f"{SLOW} backward is up 100% (10 to 20 ms)."


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains for three epochs, and returns {key: [(step, value)]} for the modules' backward times."""

    def run(logger):
        good = {name: (1, 10 + index) for index, name in enumerate(NAMES)}
        traces = [
            training_trace([times] * 3).save(tmp_path / f"{i}.json")
            for i, times in enumerate([good, good | {SLOW: (1, 20)}])
        ]
        export_instead(monkeypatch, *traces)
        with our_warnings() as warned:
            profiler, _ = fit(
                tmp_path, trainer={"logger": logger, "max_epochs": 3}, alerts=[Alert("*", increase_pct=50)]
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
    wanted = train(logger)
    client = logger.experiment
    assert {
        key: [(m.step, m.value) for m in client.get_metric_history(logger.run_id, key)] for key in wanted
    } == wanted
    tags = {key: value for key, value in client.get_run(logger.run_id).data.tags.items() if "modprof" in key}
    assert tags == {"modprof/alert": MESSAGE, "modprof/alert_1": f"step 29: {MESSAGE}"}
    assert len(list(tmp_path.glob(f"mlruns/*/{logger.run_id}/modprof/*/*.pt.trace.json.gz"))) == 3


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


def test_weights_and_biases(tmp_path, train, monkeypatch):
    import wandb

    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    twins = [f"{'encoder.' * 9}{name} is up 50% (2 to 3 ms)." for name in ("query", "value")]
    try:
        wanted = train(logger := WandbLogger(save_dir=tmp_path, offline=True, settings=settings))
        for message in twins:
            notify(logger, AlertEvent(message, "", "all", 3, 2, 50, 0, 0), 0)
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
