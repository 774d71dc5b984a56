"""What the simulated GPU itself says ran in each batch. It owes nothing to torch.profiler."""

import time
from collections import Counter
from contextlib import ExitStack

import lightning
import pytest
from gpu import gpusim

PHASES = ("forward", "backward", "recompute")


class Ledger(lightning.Callback):
    """With `tags`, it puts hooks on the modules, so that each kernel is tagged with its own."""

    def __init__(self, tags=True):
        self.tags, self.ends = tags, []

    def on_train_start(self, trainer, model):
        self.stack = ExitStack()
        self.ledger = self.stack.enter_context(gpusim.record())
        if self.tags:
            self.stack.enter_context(gpusim.tag_modules(model))

    def on_train_batch_end(self, *_):
        self.ends.append(time.monotonic_ns())

    def on_train_end(self, *_):
        self.stack.close()

    def work(self, batches):
        """Of a range of batches that does not hold the first."""
        begin, end = self.ends[batches.start - 1], self.ends[batches.stop - 1]
        return [entry for entry in self.ledger.work if begin <= entry.queued_ns < end]

    def total_ms(self, batches):
        return sum(entry.ms for entry in self.work(batches)) / len(batches)

    def module_ms(self, batches):
        """Mean ms a batch by `phase:module`, without the root: Lightning calls it past its hooks."""
        times = Counter()
        for entry in self.work(batches):
            if ":net" in entry.tag:
                times[entry.tag] += entry.ms / len(batches)
        return dict(times)


def recorded_batches(result):
    return range(result.run.step, result.run.step + result.steps)


def module_ms(result):
    """A profile's self times, in the form of `Ledger.module_ms`."""
    return {
        f"{phase}:{row.name}": ms
        for row in result.modules
        for phase in PHASES
        if row.name and (ms := getattr(row.cuda, f"self_{phase}_ms"))
    }


def within_half_a_percent(expected):
    return pytest.approx(expected, rel=0.005)
