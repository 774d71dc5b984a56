"""A clock for the schedule, the budget and the step times, which moves only when it is told to."""

import lightning
import torch

from lt_modprof.integrations import this_machine


class FakeTime:
    """Exporting a window takes `window_s`."""

    def __init__(self, monkeypatch, window_s=0.0):
        self.now = 1.0
        export = torch.profiler.profile.export_chrome_trace

        def costly_export(profiler, path):
            self.now += window_s
            export(profiler, path)

        monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", costly_export)
        monkeypatch.setattr(this_machine, "perf_counter", lambda: self.now)

    def steps(self, seconds):
        """A callback by which a training step takes `seconds(epoch)`."""
        return _Steps(self, seconds)


class _Steps(lightning.Callback):
    def __init__(self, time, seconds):
        self.time, self.seconds = time, seconds

    def on_train_batch_start(self, trainer, *_):
        self.time.now += self.seconds(trainer.current_epoch)


def fail_exports(monkeypatch, *numbers):
    """These windows fail, counted from 0."""
    export, calls = torch.profiler.profile.export_chrome_trace, []

    def failing(profiler, path):
        calls.append(path)
        if len(calls) - 1 in numbers:
            raise OSError("planted")
        export(profiler, path)

    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", failing)
