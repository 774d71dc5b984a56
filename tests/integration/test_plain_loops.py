"""`profile()` as a full integration."""

import json
import pickle
import sys
from pathlib import Path

import cloudpickle
import pytest
import torch
from built_windows import steady
from fake_time import FakeTime
from launching import finished
from spending import budget
from torch import nn
from training import WIDTH, Stream, blocks, loader, our_warnings, owners_of, rows, saved_profiles

from lt_modprof import Alert, load, profile

WALL = "modprof/step/wall_ms"


def trainer(model, accumulate=1, **optimizer_options):
    """Returns a function that trains on one batch."""
    optimizer, batches = torch.optim.AdamW(model.parameters(), **optimizer_options), []

    def train(batch=None):
        model(torch.ones(2, WIDTH) if batch is None else batch).square().mean().backward()
        batches.append(None)
        if len(batches) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()

    return train


def evaluate(model, switches_mode=True, batches=5):
    if switches_mode:
        model.eval()
    with torch.no_grad():
        for _ in range(batches):
            model(torch.ones(2, WIDTH)).cumsum(0)
    model.train()


def test_epochs_metrics_and_the_budget(tmp_path, monkeypatch, capsys):
    def slow_batches():
        for _ in range(12):
            fake.now += 0.08
            yield torch.ones(4, WIDTH)

    fake, model, logged = FakeTime(monkeypatch), blocks(), []
    train = trainer(model)
    with (
        our_warnings() as warned,
        profile(model, tmp_path, watch="1", log=lambda metrics, step: logged.append((step, metrics))) as p,
    ):
        for _ in range(2):
            for batch in p.batches(slow_batches()):
                train(batch)
                fake.now += 0.02
            model.eval()
            for _ in loader(3):
                fake.now += 1
            model.train()
            torch.save(model, tmp_path / "checkpoint")
    assert not warned and not capsys.readouterr().out
    windows = [(step, metrics) for step, metrics in logged if WALL in metrics]
    assert [step for step, _ in windows] == [12, 24]
    for _, metrics in windows:
        assert (metrics[WALL], metrics["modprof/step/data_wait_ms"]) == pytest.approx((100, 80))
        assert metrics["modprof/step/samples_per_s"] == pytest.approx(40)
        assert "modprof/total_cpu_ms/1" in metrics
    validations = [metrics["modprof/epoch/validation_s"] for _, metrics in logged if WALL not in metrics]
    assert validations == pytest.approx([3, 3])
    result = p.last_profile
    assert (result.run.epoch, result.run.step, result.steps, result.budget_steps) == (1, 17, 3, 24)
    assert sum(budget(result).values()) == pytest.approx(8.4)
    assert load(tmp_path) == result


@pytest.mark.parametrize("source", [lambda: loader(4), lambda: list(loader(4))], ids=["loader", "list"])
def test_the_schedule_shrinks_to_a_short_epoch(tmp_path, source):
    train = trainer(model := blocks())
    with profile(model, tmp_path) as p:
        batches = p.batches(source())
        assert len(batches) == 4
        for batch in batches:
            train(batch)
            p.step()  # which counts no second time
    assert (p.last_profile.run.step, p.last_profile.steps, p.last_profile.budget_steps) == (1, 3, 4)


def test_an_epoch_that_is_left_early_and_a_pass_in_evaluation_mode(tmp_path):
    train = trainer(model := blocks())
    with profile(model, tmp_path) as p:
        for _ in range(2):
            for index, batch in enumerate(p.batches(torch.utils.data.DataLoader(Stream(), 2))):
                model.train()
                train(batch)
                if index == 11:
                    break
            model.eval()
            for batch in p.batches(loader(12)):
                model(batch).cumsum(0)
    found = saved_profiles(tmp_path)
    assert [(each.run.epoch, each.steps, owners_of(each, "aten::cumsum")) for each in found] == [
        (0, 3, set()),
        (1, 3, set()),
    ]
    assert p.last_profile.budget_steps == 24


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("accumulate", [2, 4, 10])
def test_it_learns_accumulation(tmp_path, accumulate, fused):
    train = trainer(model := blocks(), accumulate, fused=fused)
    with profile(model, tmp_path) as p:
        for _ in range(32):
            train()
            p.step()
    steps = p.last_profile.step_rows
    assert sum(step.weight for step in steps if step.phases.optimizer_ms) == pytest.approx(1 / accumulate)


@pytest.mark.parametrize("what", ["backward", "inference"])
def test_a_loop_that_updates_nothing_has_the_plain_schedule(tmp_path, what):
    with profile(model := blocks(), tmp_path) as p:
        model.train(what == "backward")
        for _ in range(8):
            with torch.set_grad_enabled(what == "backward"):
                loss = model(torch.ones(WIDTH)).sum()
            if what == "backward":
                loss.backward()
            p.step()
    assert (p.last_profile.run.step, p.last_profile.steps) == (5, 3)


@pytest.mark.parametrize("switches_mode", [True, False])
@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize("evaluated", [5, 6, 7])
def test_an_evaluation_in_the_window_is_left_out(tmp_path, evaluated, comes_first, switches_mode):
    train = trainer(model := blocks())
    with profile(model, tmp_path) as p:
        for step in range(14):
            if step == evaluated and comes_first:
                evaluate(model, switches_mode)
            train()
            if step == evaluated and not comes_first:
                evaluate(model, switches_mode)
            p.step()
    result = p.last_profile
    assert (rows(result)["0.fc"].calls, owners_of(result, "aten::cumsum")) == (1, set())
    assert (result.run.step, result.steps) == {5: (8, 3), 6: (5, 1), 7: (5, 2)}[evaluated]


def test_a_pass_in_evaluation_mode_in_every_step_is_a_part_of_it(tmp_path):
    train = trainer(model := blocks())
    with profile(model, tmp_path) as p:
        for _ in range(12):
            evaluate(model, batches=1)
            train()
            p.step()
    assert (rows(p.last_profile)["0.fc"].calls, p.last_profile.steps) == (2, 3)
    assert ("validation", "") not in budget(p.last_profile)


def test_evaluations_that_leave_no_room_for_the_schedule_still_leave_a_step(tmp_path):
    train = trainer(model := blocks())
    with profile(model, tmp_path) as p:
        for step in range(20):
            if step % 2:
                evaluate(model)
            train()
            p.step()
    assert (rows(p.last_profile)["0.fc"].calls, p.last_profile.steps) == (1, 1)


class Critic(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (lambda g, d: {"generator": g, "train": d}, {"generator.0.fc", "generator.1.fc", "train"}),
        (lambda g, d: [g, d], {"Sequential.0.fc", "Sequential.1.fc", "Critic"}),
    ],
)
def test_several_models(tmp_path, given, names):
    generator, critic = blocks(), Critic(WIDTH, 1)
    with profile(given(generator, critic), tmp_path) as p:
        for _ in range(8):
            critic(generator(torch.ones(2, WIDTH))).sum().backward()
            p.step()
    assert owners_of(p.last_profile, "AddmmBackward0") == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": []}, "not an empty list"),
        ({"model": {"a": 1}}, "each model must be"),
        ({"model": {"a.b": blocks()}}, "without a dot"),
        ({"model": blocks(), "log": "wandb"}, "log must be a function"),
        ({"model": blocks(), "baseline": "/nowhere/at/all"}, "baseline: "),
    ],
)
def test_mistakes_get_a_clear_message(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        profile(**arguments)


def test_an_alert_ends_the_batches_and_a_failing_log_does_not(tmp_path):
    train, count = trainer(model := blocks()), 0
    alerts = [Alert(step="wall", above_ms=0, action="stop")]
    with our_warnings() as warned, profile(model, tmp_path, alerts=alerts, log=lambda *_: 1 / 0) as p:
        for _ in range(3):
            for batch in p.batches(loader(10)):
                train(batch)
                count += 1
    assert (count, p.should_stop) == (10, True)
    assert any("Stopping training" in text for text in warned)
    assert any("could not log the metrics (ZeroDivisionError" in text for text in warned)


def test_it_takes_a_baseline(tmp_path):
    train = trainer(model := blocks())
    with (
        pytest.warns(UserWarning, match="baseline holds CUDA time"),
        profile(model, tmp_path, baseline=steady()) as p,
    ):
        for batch in p.batches(loader()):
            train(batch)


def test_an_exception_inside_the_batches_leaves_nothing_open(tmp_path):
    train = trainer(model := blocks())
    with pytest.raises(KeyError), profile(model, tmp_path) as p:
        for index, batch in enumerate(p.batches(loader(10))):
            train(batch)
            if index == 6:
                raise KeyError
    assert "train" not in vars(type(model)) and "lt_modprof" not in torch.save.__code__.co_filename


def test_a_range_around_the_whole_iteration_does_not_outlive_its_window(tmp_path):
    program = """if True:
        import sys, torch, lt_modprof
        model = torch.nn.Linear(8, 8)
        with lt_modprof.profile(model, sys.argv[1], wait=1, warmup=1, active=2, every_n_train_steps=1) as p:
            for _ in range(20):
                with torch.profiler.record_function("iteration"):
                    model(torch.ones(8)).sum().backward()
                    p.step()
    """
    freed_memory_shows = {"MALLOC_PERTURB_": "165", "MALLOC_MMAP_THRESHOLD_": "4096"}  # with glibc
    result = finished([sys.executable, "-c", program, tmp_path], tmp_path, **freed_memory_shows)
    assert (result.returncode, "could not" in result.stderr) == (0, False)


def test_a_step_that_fetches_twice_has_the_samples_of_both(tmp_path):
    train = trainer(model := blocks())
    with profile(model, tmp_path) as p:
        for labelled, unlabelled in zip(loader(12), loader(12), strict=True):
            train(torch.cat([labelled, unlabelled]))
            p.step()
    assert p.last_profile.clock.batch_samples == p.last_profile.step_rows[0].batch.samples == 4


def test_unseen_loading_is_in_no_metric(tmp_path):
    train, logged = trainer(model := blocks()), {}
    with profile(model, tmp_path, log=lambda metrics, _: logged.update(metrics)) as p:
        for _ in range(12):
            train()
            p.step()
    assert {WALL, "modprof/epoch/train_s"} <= logged.keys()
    assert not [key for key in logged if "/data" in key]


def test_the_model_and_torchs_save_can_be_pickled_meanwhile(tmp_path):
    class Local(nn.Linear):  # cloudpickle saves such a class whole
        pass

    with profile(model := Local(2, 2), tmp_path), our_warnings():
        assert b"lt_modprof" not in (pickled := cloudpickle.dumps(model))
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    assert not pickle.loads(pickled).eval().training


def test_a_batch_counts_though_an_evaluation_follows_it_before_any_update(tmp_path):
    train = trainer(model := blocks(), accumulate=4)
    with profile(model, tmp_path) as p:
        for step in range(24):
            model.train()
            train()
            if step in (13, 18):
                model.eval()
            p.step()
    assert p.last_profile.budget_steps == 24


def test_an_evaluation_of_a_copy_is_no_step_and_ends_with_its_loader(tmp_path, monkeypatch):
    fake, train = FakeTime(monkeypatch), trainer(model := blocks())
    with profile(model, tmp_path) as p:
        for _ in range(4):
            for batch in loader(12):
                train(batch)
                fake.now += 0.01
                p.step()
            with torch.no_grad():
                for _ in loader(2):
                    fake.now += 1
        fake.now += 5
    measured = budget(p.last_profile)
    assert p.last_profile.wall_ms == pytest.approx(10)
    assert (measured["validation", ""], measured["other", ""]) == pytest.approx((8, 5))


def test_a_pass_without_grad_in_every_second_step_is_a_part_of_training(tmp_path):
    train = trainer(model := blocks())
    with profile(model, tmp_path) as p:
        for step in range(12):
            train()
            if step % 2 == 0:
                evaluate(model, switches_mode=False, batches=1)
            p.step()
    assert (p.last_profile.run.step, p.last_profile.steps) == (5, 3)


def test_two_ranks(tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    script = Path(__file__).parents[1] / "support/plain_ranks.py"
    result = finished([*torchrun, "--nproc-per-node=2", script], tmp_path)
    assert result.returncode == 0, result.stderr
    first, second = (json.loads((tmp_path / f"seen{rank}").read_text()) for rank in (0, 1))
    assert first["merged"] == {"ranks": [0, 1], "logs": True, "batches": 10}
    assert second["merged"] == first["merged"] | {"logs": False}
    assert first["evaluating"] == second["evaluating"] == {"steps": 1, "missing": [1]}
    assert second["alone"] == 35
