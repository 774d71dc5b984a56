"""Two ranks' pacers on one store, where each question takes 1 ms."""

from types import SimpleNamespace

import pytest

from lt_modprof.recording import pacer
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.pacer import DEFAULT_PACE, Grant, Pacer
from lt_modprof.recording.timing.budget import Budget

pytestmark = pytest.mark.filterwarnings("ignore:lt_modprof. epochs are short")

QUESTION_S, WINDOW_S, STEP_S = 0.001, 0.1, 0.004


class Ranks:
    def __init__(self):
        self.now, self.epoch, self.store, self.unanswered = 1.0, 0, {}, set()
        self.budgets = [Budget(lambda: self.now) for _ in range(2)]
        self.pacers = [
            Pacer(DEFAULT_PACE, budget, Rank(number, 2), self.verdicts(number), batches_left=lambda: None)
            for number, budget in enumerate(self.budgets)
        ]
        self.windows = [[], []]

    def verdicts(self, rank):
        def settle(question, own, wait_s):
            if (rank, self.epoch) in self.unanswered:
                return None
            return self.store.setdefault(question, own)

        return SimpleNamespace(settle=settle)

    def spend(self, seconds):
        self.now += seconds
        for budget in self.budgets:
            budget.profiler.seconds += seconds

    def ask(self, question):
        asked = len(self.store)
        grants = [question(each) for each in self.pacers]
        self.spend(QUESTION_S * (len(self.store) - asked))
        for windows, grant in zip(self.windows, grants, strict=True):
            if grant is not Grant.NONE:
                windows.append(self.epoch)
        if grants[0] is not Grant.NONE:
            self.spend(WINDOW_S)

    def train(self, epochs, batches):
        for _ in range(epochs):
            self.ask(lambda each: each.begin_epoch(has_window=False))
            for _ in range(batches - 1):
                self.now += STEP_S
                self.ask(lambda each: each.end_batch(has_window=False))
            self.now += STEP_S
            self.epoch += 1


@pytest.mark.parametrize("batches", [1, 10])
def test_agreeing_leaves_room_for_windows_within_the_share(batches):
    ranks = Ranks()
    ranks.train(10_000 // batches, batches)
    budget = ranks.budgets[0]
    assert 0.04 < budget.own_seconds / (ranks.now - budget.began) <= DEFAULT_PACE.max_share
    assert len(ranks.windows[0]) > 15
    assert ranks.windows[0] == ranks.windows[1]


def test_a_long_epoch_among_tiny_ones_gets_its_window():
    ranks = Ranks()
    ranks.train(10, batches=1)
    ranks.train(2, batches=2000)
    assert ranks.windows == [[0, 1, 2, 3, 4, 10, 11]] * 2


def test_a_rank_that_missed_a_verdict_falls_in_again():
    ranks = Ranks()
    ranks.unanswered = {(1, epoch) for epoch in range(100)}
    ranks.pacers[1]._rest_after = lambda *_: pacer._Rest(ranks.epoch + 4)
    ranks.train(100, batches=1)
    del ranks.pacers[1]._rest_after
    ranks.train(5000, batches=1)
    assert len(ranks.windows[0]) > 5
    assert ranks.windows[0] == ranks.windows[1]
