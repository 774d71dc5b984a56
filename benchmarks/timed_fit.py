"""A fit that tells how long it took beyond its own steps.

The machine's noise in a few dozen steps exceeds all that a profiler adds. So the time of each unprofiled
step is taken out as measured, and a profiled step counts with its excess over the steps just before. That
would hide threads that take the GIL from a step, so their CPU time counts in full. The worker process
needs another core, and is shown apart. Whatever else slows the inside of an unprofiled step is not seen.
"""

import contextlib
import io
import resource
import threading
import time
from dataclasses import dataclass
from statistics import median
from unittest import mock

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

_USUAL_STEPS = 3


def transformer(compiled=False):
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(12)]
    return nn.Sequential(*(map(torch.compile, layers) if compiled else layers))


class Encoder(lightning.LightningModule):
    """`is_profiled` takes a batch's index. `pause_s` takes that too, and how long the step has taken."""

    def __init__(self, is_profiled, pause_s, compiled=False):
        super().__init__()
        self.layers = transformer(compiled)
        self.is_profiled, self.pause_s = is_profiled, pause_s
        self.work_s = []
        self.own_s = 0.0  # what its steps would have taken without a profiler
        self.stretch_s = 0.0  # what the profiled ones took beyond that

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def optimizer_step(self, epoch, batch_idx, *args, **kwargs):
        """Lightning runs forward and backward inside it."""
        began = time.perf_counter()
        super().optimizer_step(epoch, batch_idx, *args, **kwargs)
        paused = time.perf_counter()
        work_s = median(self.work_s[-_USUAL_STEPS:]) if self.is_profiled(batch_idx) else paused - began
        self.work_s.append(work_s)
        self.stretch_s += paused - began - work_s
        time.sleep(self.pause_s(batch_idx, work_s))
        self.own_s += work_s + time.perf_counter() - paused


@dataclass
class Fit:
    seconds: float
    own_s: float
    stretch_s: float
    threads_s: float  # CPU time
    children_s: float  # CPU time

    @property
    def excess_s(self):
        """Lightning's own loop is in it too, so subtract that of a fit with no profiler."""
        return self.seconds - self.own_s + self.threads_s


def timed_fit(trainer, model, batches):
    data = DataLoader(torch.randn(batches * 4 * trainer.world_size, 16, 32), batch_size=4)
    with contextlib.redirect_stdout(io.StringIO()), _timed_threads() as threads_s:
        children_s, began = _children_seconds(), time.perf_counter()
        trainer.fit(model, data)
        seconds = time.perf_counter() - began
    return Fit(seconds, model.own_s, model.stretch_s, sum(threads_s), _children_seconds() - children_s)


@contextlib.contextmanager
def _timed_threads():
    """Yields a list that gets each Python thread's CPU time when it ends."""
    seconds, original = [], threading.Thread.run

    def run(thread):
        try:
            original(thread)
        finally:
            seconds.append(time.thread_time())

    with mock.patch.object(threading.Thread, "run", run):
        yield seconds


def _children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
