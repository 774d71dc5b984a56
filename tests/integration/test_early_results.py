"""A window's metrics reach the trackers even if its epoch never ends."""

import time

import pytest
from internals import pending_windows
from lightning.pytorch.callbacks import LambdaCallback
from training import At, Rows, fit, loader

from lt_modprof.recording import delivery

KEY = "modprof/cpu_ms/net.N.fc"


def await_analysis(trainer, model):
    (window,) = pending_windows(trainer.callbacks[0])
    window.merged.result(120)


def await_early_log(trainer, model):
    await_analysis(trainer, model)
    time.sleep(delivery._EARLY_LOG_AFTER_S)


def fail_at(step, error):
    def fail(trainer, *_):
        if trainer.global_step == step:
            raise error

    return LambdaCallback(on_train_batch_start=fail)


def test_a_result_is_logged_soon_and_again_at_the_epochs_end(tmp_path):
    logger = Rows()
    callbacks = [At(await_early_log, 8)]
    profiler, trainer = fit(tmp_path, data=loader(30), callbacks=callbacks, trainer={"logger": logger})
    final = profiler.last_profile.metrics()
    assert logger.curve(KEY) == [(8, final[KEY]), (29, final[KEY])]
    assert logger.rows[0][1].keys() == {*final, "epoch"}
    assert logger.curve("modprof/step/wall_ms")[1] == (29, final["modprof/step/wall_ms"])
    assert profiler.last_profile.clock.steps == 24
    assert final.keys() <= trainer.callback_metrics.keys()


def test_an_exception_later_in_the_epoch_takes_nothing_back(tmp_path):
    logger = Rows()
    callbacks = [At(await_early_log, 8), fail_at(200, KeyError)]
    with pytest.raises(KeyError):
        fit(tmp_path, data=loader(300), callbacks=callbacks, trainer={"logger": logger})
    assert [step for step, _ in logger.curve(KEY)] == [8]


@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 100}], ids=["by epoch", "by step"])
def test_an_exception_just_after_the_analysis(tmp_path, options):
    logger = Rows()
    callbacks = [At(await_analysis, 8), fail_at(8, KeyError)]
    with pytest.raises(KeyError):
        fit(tmp_path, data=loader(300), callbacks=callbacks, trainer={"logger": logger}, **options)
    ((step, ms),) = logger.curve(KEY)
    assert (step, ms > 0) == (7, True)
