"""Alerts and periodic work, with the host far ahead of the GPU."""

import lightning
import pytest
from gpu import ON_GPU, Busy, after_a_linear, fit_on_gpu, pinned_loader, run_script, two_gpus
from training import Model, blocks, fit, rows

from lt_modprof import Alert, load

pytestmark = pytest.mark.gpu


class Gan(Model):
    def __init__(self, period):
        super().__init__(blocks(8))  # with few kernels, the host would be a whole epoch ahead
        self.critic, self.generator, self.period = Busy(10, 20), Busy(40, 60), period

    def training_step(self, batch, batch_idx):
        x = self.critic(self.net(batch))
        return (self.generator(x) if batch_idx % self.period == self.period - 1 else x).mean()


@pytest.mark.parametrize(("period", "batches"), [(5, 43), (12, 74)])
def test_periodic_work_is_covered_from_the_second_window(tmp_path, period, batches):
    events = []
    rule = Alert("*", increase_pct=10, action=events.append)
    fit_on_gpu(tmp_path, Gan(period), pinned_loader(batches), {"max_epochs": 3}, alerts=[rule])
    first, *later = map(load, sorted(tmp_path.glob("modprof/*-rank*")))
    assert "generator" not in rows(first)
    assert "untypical-window" in {finding.code for finding in first.findings}
    assert [rows(each)["generator"].cuda.total_ms for each in later] == pytest.approx(
        [100 / period] * 2, rel=0.02
    )
    assert not {"untypical-window", "cold-step"} & {f.code for each in later for f in each.findings}
    assert not events


def test_a_slower_module_is_confirmed_and_named(tmp_path):
    model, events = after_a_linear(Busy(8, 16), Busy(1, 1)), []

    class SlowDown(lightning.Callback):
        def on_train_epoch_start(self, trainer, model):
            model.net[2].backward_ms = 1 if trainer.current_epoch < 2 else 1.5

    rule = Alert("*", increase_pct=20, action=events.append)
    options = {**ON_GPU, "max_epochs": 4}
    fit(tmp_path, model, pinned_loader(30), callbacks=[SlowDown()], trainer=options, alerts=[rule])
    assert [(event.module, event.quantity) for event in events] == [("net.2", "backward")]
    assert events[0].increase_pct == pytest.approx(50, abs=3)


@two_gpus
def test_ranks_with_batches_of_their_own_confirm_and_stop_together(tmp_path):
    source = """
        import random, lightning, torch
        from gpu import Busy, after_a_linear, report
        from torch.utils.data import DataLoader, IterableDataset
        from training import WIDTH, fit
        from lt_modprof import Alert

        class Lengths(IterableDataset):
            def __iter__(self):
                generator = random.Random(torch.distributed.get_rank())
                while True:
                    yield torch.ones(2, round(100 * generator.lognormvariate(0, 0.3)), WIDTH)

        class Work(lightning.Callback):
            def on_train_batch_start(self, trainer, model, batch, batch_idx):
                length = batch.size(1) / 100
                model.net[1].forward_ms = 20 * length
                model.net[2].forward_ms = 5 * length**2 * (2 if trainer.current_epoch >= 3 else 1)

        events = []
        rules = [Alert("*", increase_pct=30, action=action) for action in (events.append, "stop")]
        options = dict(accelerator="gpu", devices=2, strategy="ddp", max_epochs=7, limit_train_batches=30)
        model, data = after_a_linear(Busy(), Busy()), DataLoader(Lengths(), batch_size=None, pin_memory=True)
        _, trainer = fit(".", model, data, callbacks=[Work()], trainer=options, alerts=rules, ranks="all")
        report([trainer.global_step, [(event.module, round(event.increase_pct)) for event in events]])
    """
    (step, events), (other_step, _) = run_script(tmp_path, source)
    assert 90 < step == other_step <= 150
    assert events == [["net.2", pytest.approx(100, abs=8)]]
