"""What a rank keeps of its steps, with a real clock on a made-up time."""

import numpy as np
import pytest
from fake_machine import FakeWaits, FakeWaitTimer

from lt_modprof.analysis.ranks.history_format import CYCLES, HEADER, ROW_FIELDS, last_step_and_steps
from lt_modprof.profiles.schema import BatchSize
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.recording.timing.rank_history import BURST, FIRST_BURST, RankHistory


class Rank:
    def __init__(self, step_s=0.1, accumulate=1, waits=(0.02,)):
        self.now, self.number = 0.0, 0
        self.step_s, self.accumulate, self.waits = step_s, accumulate, waits
        self.clock, self.timer = StepClock(lambda: self.now), FakeWaitTimer()
        self.history = RankHistory(self.clock, self.timer, world_size=8)
        self.timed = []
        self.clock.start()

    def run(self, steps, profiled_ms=None, **changes):
        for _ in range(steps):
            self.clock.begin_fetch()
            self.now += self.step_s / 10
            self.clock.end_fetch()
            self.clock.note_batch(BatchSize(1.0, 50.0, 1.0))
            self.now += self.step_s * 0.9
            updates = (self.number + 1) % self.accumulate == 0
            self.timer.step = FakeWaits(self.waits if updates else ())
            vars(self.timer.step).update({"aligns_ranks": updates, "collection_s": 0.001} | changes)
            if self.timer.is_on:
                self.timed.append(self.number)
            self.clock.lap(self.number, profiled_ms)
            self.history.step_ended(self.number)
            self.number += 1
        return self

    @property
    def rows(self):
        return np.frombuffer(self.history.packed()[HEADER.size :], np.dtype(ROW_FIELDS))

    @property
    def kept(self):
        return [last_step_and_steps(int(key))[0] for key in self.rows["key"]]


def test_a_row_adds_up_the_batches_of_one_optimizer_step():
    rank = Rank(accumulate=3, waits=(0.01, 0.02, 0.03, 0.04, 0.05)).run(13)
    assert rank.kept == [5, 8, 11]
    row = rank.rows[-1]
    assert last_step_and_steps(int(row["key"])) == (11, 3)
    assert [row[name] for name in ("elements", "wall", "loading", "collection")] == pytest.approx(
        [150, 0.3, 0.03, 0.003], rel=1e-3
    )
    assert row["waits"].tolist() == pytest.approx([0.06, 0.02, 0.03, 0.04], rel=1e-3)


def test_steps_that_may_mislead_are_left_out_with_the_one_that_follows():
    rank = Rank().run(4).run(3, profiled_ms=[]).run(3)
    assert rank.kept == [2, 3, 8, 9]  # in step 7 the others wait for the export
    rank.history.interrupt()
    rank.run(3).run(1, is_comparable=False).run(2).run(1, has_ended=False).run(2)
    assert rank.kept[4:] == [12, 15, 18]


@pytest.mark.parametrize("accumulate", [1, 5, 32])
def test_a_long_run_is_timed_in_bursts(accumulate):
    rank = Rank(accumulate=accumulate).run(FIRST_BURST * accumulate)
    assert len(rank.timed) == rank.number - 1
    rank.timed.clear()
    rank.run(2048 * accumulate)
    assert 0.04 < len(rank.timed) / (2048 * accumulate) < 0.1
    assert len(rank.rows) == CYCLES
    assert rank.kept[0] > rank.number - 100 * BURST * accumulate
    assert len(rank.history.packed()) < 1700


def test_bursts_do_not_keep_time_with_the_loops_own_periods():
    rank = Rank().run(10_000)
    assert {each % 32 for each in rank.timed if each > 1000} == set(range(32))


def test_a_window_is_followed_by_a_burst():
    rank = Rank().run(200)
    rank.history.window_ended()
    assert rank.run(30).kept[-BURST - 1 :] == [FIRST_BURST + 1, *range(202, 202 + BURST)]


def test_bursts_are_rarer_where_they_cost_more():
    rank = Rank(waits=[0.001] * 100).run(4096)
    assert len([each for each in rank.timed if each > 512]) < 4096 / 50


def test_histories_of_quick_steps_overlap_though_taken_seconds_apart():
    """These two also choose different periods."""
    one, other = Rank(step_s=0.00275).run(30_000), Rank(step_s=0.00277).run(28_500)
    assert len(set(one.kept) & set(other.kept)) >= BURST


def test_ranks_that_never_meet_stop_being_timed():
    rank = Rank().run(20_000, aligns_ranks=False)
    assert not rank.kept
    assert len(rank.timed) < 1000
