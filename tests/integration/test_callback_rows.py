"""Callbacks and loggers get their own lines in a window of the real Trainer."""

import time

import lightning
from lightning.pytorch.loggers import CSVLogger
from training import Model, fit, our_warnings, rows

from lt_modprof.reporters.folded_stacks import folded_stacks


class EMA(lightning.Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        time.sleep(0.02)
        model.net[0].fc.weight.detach().clone().lerp_(batch[0], 0.1)
        model.net[1].act(batch)


class SlowLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        time.sleep(0.01)
        super().log_metrics(metrics, step)


class Logging(Model):
    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("loss", loss)
        return loss


def test_a_callback_and_a_logger_are_named_beside_the_simple_profiler(tmp_path, capsys):
    options = {"logger": SlowLogger(tmp_path), "log_every_n_steps": 1, "profiler": "simple"}
    with our_warnings() as warned:
        result = fit(tmp_path, Logging(), callbacks=[EMA()], trainer=options)[0].last_profile
    assert not warned
    found = {(row.kind, row.name): row for row in result.callbacks}
    assert found.keys() == {("callback", "EMA"), ("logger", "SlowLogger")}
    assert found["callback", "EMA"].calls == 1
    assert found["callback", "EMA"].cpu_ms >= 20
    assert found["logger", "SlowLogger"].cpu_ms >= 10
    assert sum(row.cpu_ms for row in result.callbacks) <= result.totals.cpu.other_ms
    assert rows(result)["net.1.act"].calls == 2
    assert "[other];EMA;aten::lerp_ " in folded_stacks(result)
    printed = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["EMA", "callback"] in printed
    assert ["SlowLogger", "logger"] in printed
