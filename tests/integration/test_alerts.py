"""Alerts, through a real Trainer that is fed built traces."""

import itertools

import lightning
import pytest
import torch
from built_windows import window
from internals import pending_windows
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader
from training import WIDTH, Model, export_instead, fit, loader, new_trainer, our_warnings, scalars

from lt_modprof import Alert, ModuleProfiler, load
from lt_modprof.integrations import this_machine

GOOD, SLOW = window(), window(backward={"attn": 1.5})
REGRESSION = "modprof/max_regression_pct"
MESSAGE = "layers.N.attn backward is up 50% (12 to 18 ms)."


def model():
    """With the module names of the built traces."""
    built = Model()
    built.layers = nn.ModuleList(
        nn.ModuleDict({"attn": nn.Identity(), "mlp": nn.Identity()}) for _ in range(4)
    )
    built.head = nn.Identity()
    return built


@pytest.fixture
def train(tmp_path, monkeypatch):
    numbers = itertools.count()

    def run(windows, ckpt_path=None, epochs=None, logger=False, **options):
        export_instead(monkeypatch, *(each.save(tmp_path / f"{next(numbers)}.json") for each in windows))
        profiler = ModuleProfiler(every_n_epochs=1, **options)
        trainer = new_trainer(tmp_path, profiler, max_epochs=epochs or len(windows), logger=logger)
        with our_warnings() as warned:
            trainer.fit(model(), loader(8), ckpt_path=ckpt_path)
        return trainer, warned

    return run


def test_max_regression_needs_no_configuration(train, tmp_path):
    logger = TensorBoardLogger(tmp_path)
    train([GOOD, GOOD, SLOW, SLOW, SLOW, GOOD], logger=logger)
    # The first window has no baseline, and the third awaits its confirmation.
    assert scalars(logger.log_dir)[REGRESSION] == [(15, 0), (31, 50), (39, 50), (47, 0)]


@pytest.mark.parametrize("options", [{"divergence_threshold": 20}, {"stopping_threshold": 20, "mode": "max"}])
@pytest.mark.parametrize("first", ["unjudged", "failed"])
def test_early_stopping_acts_on_judged_windows_only(tmp_path, monkeypatch, options, first):
    traces = [each.save(tmp_path / f"{n}.json") for n, each in enumerate([GOOD, GOOD, SLOW, SLOW])]
    if first == "failed":
        traces[0].write_text("damaged")
    export_instead(monkeypatch, *traces)
    stopper = EarlyStopping(REGRESSION, patience=99, **options)
    with our_warnings():
        _, trainer = fit(tmp_path, model(), loader(8), callbacks=[stopper], trainer={"max_epochs": 9})
    assert trainer.current_epoch == 4


def test_once_per_episode_and_beyond_the_top_k(train):
    _, warned = train(
        [GOOD, SLOW, SLOW, SLOW, GOOD, SLOW, SLOW], top_k=1, alerts=[Alert("*", increase_pct=20)]
    )
    assert warned == [f"lt_modprof: alert at step {step}: {MESSAGE}" for step in (23, 55)]


def test_stop(train):
    trainer, warned = train([GOOD, SLOW], epochs=9, alerts=[Alert("*", increase_pct=20, action="stop")])
    assert trainer.current_epoch == 3
    assert warned == [f"lt_modprof: alert at step 23: {MESSAGE} Stopping training."]


def test_a_failing_action_and_a_rule_that_matches_nothing(train):
    rules = [Alert("head", above_ms=1, action=lambda event: 1 / 0), Alert("decoder.*", above_ms=1)]
    trainer, warned = train([GOOD, GOOD], alerts=rules)
    assert trainer.current_epoch == 2
    assert len(warned) == 2
    assert "'decoder.*' matches no module" in warned[0]
    assert "head takes 12 ms" in warned[1] and "ZeroDivisionError" in warned[1]


def test_a_given_baseline(train, tmp_path):
    baseline = window(batch_shape="[1]").save(tmp_path / "baseline.json")
    _, warned = train([SLOW, SLOW], baseline=baseline, alerts=[Alert("*", increase_pct=20)])
    assert warned == [
        f"lt_modprof: alert at step 15: {MESSAGE} The batch shape differs: [1] before, [2,{WIDTH}] after."
    ]


def test_a_baseline_from_another_device(train, tmp_path):
    trainer, warned = train([SLOW], baseline=window(gpu=False).load(tmp_path))
    assert "cannot be compared" in warned[0]
    assert trainer.callback_metrics["modprof/max_regression_pct"] == 0


def test_the_baseline_and_episodes_survive_a_resume(train, tmp_path):
    rules = [Alert("*", increase_pct=20)]
    train([GOOD], alerts=rules)[0].save_checkpoint(tmp_path / "good.ckpt")
    trainer, warned = train([SLOW], tmp_path / "good.ckpt", epochs=2, alerts=rules)
    assert not warned
    trainer.save_checkpoint(tmp_path / "suspected.ckpt")
    trainer, warned = train([SLOW], tmp_path / "suspected.ckpt", epochs=3, alerts=rules)
    assert [MESSAGE in text for text in warned] == [True]
    trainer.save_checkpoint(tmp_path / "slow.ckpt")
    trainer, warned = train([SLOW], tmp_path / "slow.ckpt", epochs=4, alerts=rules)
    assert (warned, trainer.callback_metrics["modprof/max_regression_pct"]) == ([], 50)


def test_state_from_a_newer_release_costs_a_warning():
    with pytest.warns(UserWarning, match="version 99 is newer"):
        ModuleProfiler().load_state_dict({"version": 99})


class FakeTime(lightning.Callback):
    """Drives the step clock: 100 ms a step, and 150 in the slow ones."""

    def __init__(self, monkeypatch, slow):
        self.now, self.slow = 0.0, slow
        monkeypatch.setattr(this_machine, "perf_counter", lambda: self.now)

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.now += 0.15 if batch_idx in self.slow else 0.1
        for ended in pending_windows(trainer.callbacks[0]):
            ended.merged.result(120)  # so that the worker's speed plays no part


@pytest.mark.parametrize(
    ("second", "slow", "message"),
    [
        (SLOW, range(60, 400), f"steps slowed from 100 to 150 ms: {MESSAGE}"),
        (window(data_wait=30), range(60, 400), "step data wait time is up"),
        (window(data_wait=1, communication=30), range(60, 400), "step communication time is up"),
        (SLOW, range(60, 85), None),
    ],
    ids=["module", "data", "communication", "passing"],
)
@pytest.mark.watches_step_time
def test_a_lasting_slowdown_opens_one_extra_window(tmp_path, monkeypatch, second, slow, message):
    first = window(data_wait=1, communication=1)
    export_instead(monkeypatch, first.save(tmp_path / "1.json"), second.save(tmp_path / "2.json"))
    with our_warnings() as warned:
        fit(tmp_path, data=loader(300), callbacks=[FakeTime(monkeypatch, slow)], profile_slowdowns=True)
    assert [message in text for text in warned] == ([True] if message else []), warned
    assert len(list(tmp_path.glob("modprof/*-rank*"))) == (2 if message else 1)


@pytest.mark.watches_step_time
def test_watching_for_slowdowns_does_not_delay_the_clock(tmp_path, monkeypatch):
    class SlowFirstEpoch(FakeTime):
        def on_train_epoch_start(self, trainer, model):
            self.slow = range(20 if trainer.current_epoch == 0 else 0)

    logger, time = TensorBoardLogger(tmp_path), SlowFirstEpoch(monkeypatch, ())
    fit(
        tmp_path,
        data=loader(20),
        callbacks=[time],
        trainer={"max_epochs": 2, "logger": logger},
        profile_slowdowns=True,
    )
    assert scalars(logger.log_dir)["modprof/step/wall_ms"] == [(19, 150), (39, 100)]


def test_a_window_collected_early_is_there_for_a_monitor_at_validation(tmp_path, monkeypatch):
    stopper = EarlyStopping("modprof/step/wall_ms", patience=99)
    callbacks, options = [FakeTime(monkeypatch, ()), stopper], {"val_check_interval": 15}
    fit(tmp_path, None, loader(30), loader(1), callbacks, options, profile_slowdowns=True)
    assert stopper.best_score == pytest.approx(100)


def recorded_windows(folder):
    """Each window's first step."""
    return [int(path.name.split("step")[1].split("-")[0]) for path in sorted(folder.glob("modprof/*-rank*"))]


@pytest.mark.parametrize(("third", "alerted"), [(SLOW, True), (GOOD, False)], ids=["confirmed", "cleared"])
def test_a_suspicion_opens_a_window_in_the_same_epoch(tmp_path, monkeypatch, third, alerted):
    export_instead(
        monkeypatch, *(each.save(tmp_path / f"{n}.json") for n, each in enumerate([GOOD, SLOW, third]))
    )
    logger, rule = TensorBoardLogger(tmp_path), Alert("*", increase_pct=20, action="stop")
    with our_warnings() as warned:
        _, trainer = fit(
            tmp_path,
            model(),
            loader(40),
            callbacks=[FakeTime(monkeypatch, ())],
            trainer={"max_epochs": 2, "logger": logger},
            dirpath=tmp_path / "modprof",
            alerts=[rule],
        )
    assert recorded_windows(tmp_path) == [5, 45, 54]
    assert warned == [f"lt_modprof: alert at step 63: {MESSAGE} Stopping training."] * alerted
    assert trainer.global_step == (64 if alerted else 80)  # nine steps, and one to analyse them
    assert scalars(logger.log_dir)[REGRESSION] == [(63, 50 * alerted)]
    assert [value for _, value in scalars(logger.log_dir)["modprof/step/wall_ms"]] == pytest.approx([100] * 3)


def test_without_a_rule_no_window_is_added(tmp_path, monkeypatch):
    export_instead(monkeypatch, GOOD.save(tmp_path / "good.json"), SLOW.save(tmp_path / "slow.json"))
    fit(tmp_path, model(), loader(30), callbacks=[FakeTime(monkeypatch, ())], trainer={"max_epochs": 2})
    assert recorded_windows(tmp_path) == [5, 35]


def test_windows_move_to_typical_batches(tmp_path):
    batches = [{"tokens": torch.ones(length, WIDTH), "names": ["a"]} for length in range(1, 41)]

    class OnTokens(Model):
        def training_step(self, batch):
            return super().training_step(batch["tokens"])

    fit(tmp_path, OnTokens(), DataLoader(batches, batch_size=None), trainer={"max_epochs": 2})
    first, second = map(load, sorted(tmp_path.glob("modprof/*-rank*")))
    assert [row.batch.elements / WIDTH for row in first.step_rows] == [6, 7, 8]
    assert (
        "0.30 times the size of the mean batch"
        in {f.code: f.message for f in first.findings}["untypical-window"]
    )
    assert [row.batch.samples for row in second.step_rows] == [20, 21, 22]
    assert "untypical-window" not in {finding.code for finding in second.findings}


def test_an_alert_that_is_found_at_a_validation_stops_there(tmp_path):
    rules, options = [Alert(step="wall", above_ms=0, action="stop")], {"val_check_interval": 8}
    with our_warnings():
        _, trainer = fit(
            tmp_path, None, loader(40), loader(1), trainer=options, every_n_train_steps=20, alerts=rules
        )
    assert trainer.global_step == 8
