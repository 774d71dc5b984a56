"""From built histories to a straggler."""

import numpy as np
import pytest

from lt_modprof.analysis.ranks.history_format import HEADER, pack_row
from lt_modprof.analysis.ranks.stragglers import describe_straggler, find_straggler
from lt_modprof.profiles.late_rank import Straggler

CAUSES = ["loading", "larger_batches", "garbage_collection", "slower"]
EXCHANGE_MS = 5.0


class Job:
    """A step computes for 90 ms, in a table of ranks by cycles. Add to `ms` for a cause."""

    def __init__(self, ranks=4, cycles=64, seed=0, noise_ms=0.5, accumulate=1):
        self.random = np.random.default_rng(seed)
        self.shape, self.accumulate = (ranks, cycles), accumulate
        self.ms = {cause: np.zeros(self.shape) for cause in CAUSES}
        self.ms["larger_batches"] += 90 * accumulate
        self.ms["slower"] += self.random.normal(0, noise_ms, self.shape)
        self.hidden_collection_ms = np.zeros(self.shape)
        self.knows_sizes = np.ones(self.shape, bool)

    def on_any_rank(self, cause, ms, every=1):
        ranks, cycles = self.shape
        late = self.random.integers(ranks, size=cycles)
        self.ms[cause][late[::every], np.arange(cycles)[::every]] += ms

    @property
    def step_ms(self):
        return (sum(self.ms.values()).max(axis=0).mean() + EXCHANGE_MS) / self.accumulate

    def histories(self, kept=lambda rank: slice(None), first_step=0):
        own = sum(self.ms.values())
        wall = np.broadcast_to(own.max(axis=0) + EXCHANGE_MS, self.shape)
        collection = self.ms["garbage_collection"] + self.hidden_collection_ms
        times = np.stack([wall, self.ms["loading"], collection, wall - own, *[0 * own] * 3], axis=-1) / 1e3
        elements = np.where(self.knows_sizes, self.ms["larger_batches"] * 100, np.nan)
        return {
            rank: pack(self.shape[0], elements[rank], times[rank], self.accumulate, kept(rank), first_step)
            for rank in range(self.shape[0])
        }


def pack(ranks, elements, times, steps=1, kept=slice(None), first_step=0):
    rows = [
        pack_row(first_step + (cycle + 1) * steps - 1, steps, cycle, elements[cycle], times[cycle].tolist())
        for cycle in range(len(times))[kept]
    ]
    return HEADER.pack(ranks) + b"".join(rows)


def named(histories):
    found = find_straggler(histories)
    return found and (found.rank, found.cause)


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize(("ranks", "cycles", "accumulate"), [(2, 20, 1), (4, 64, 1), (64, 16, 8)])
def test_a_fixed_rank_is_named_with_its_cause_and_cost(cause, ranks, cycles, accumulate):
    job = Job(ranks, cycles, accumulate=accumulate)
    healthy_ms = job.step_ms
    job.ms[cause][1] += 11 * accumulate
    found = find_straggler(job.histories())
    assert (found.rank, found.cause, found.other_ranks, found.missing_ranks) == (1, cause, (), 0)
    assert found.cost_ms == pytest.approx(job.step_ms - healthy_ms, rel=0.05)
    assert found.step_ms == pytest.approx(job.step_ms, rel=0.01)
    assert found.steps == (0, cycles * accumulate - 1)


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("ranks", [2, 8, 128])
def test_a_rotating_one_is_said_to_rotate(cause, ranks):
    job = Job(ranks)
    healthy_ms = job.step_ms
    job.on_any_rank(cause, 22, every=1 if cause == "larger_batches" else 2)
    if cause == "larger_batches":  # evened out, the work is still done
        healthy_ms += 22 / ranks
    found = find_straggler(job.histories())
    assert (found.rank, found.cause) == (None, cause)
    assert found.cost_ms == pytest.approx(job.step_ms - healthy_ms, rel=0.05)


@pytest.mark.parametrize("cause", CAUSES)
def test_one_rank_that_is_late_in_bursts_is_named(cause):
    job = Job()
    job.ms[cause][2, ::8] += 90
    found = find_straggler(job.histories())
    assert (found.rank, found.cause) == (2, cause)
    assert found.cost_ms == pytest.approx(90 / 8, rel=0.05)


def test_a_few_stalls_name_a_rank_only_if_no_other_had_any():
    job = Job(2, cycles=24)
    job.ms["loading"][1, 0:20:5] += 90
    assert named(job.histories()) == (1, "loading")
    job.ms["loading"][0, 22] += 90
    assert named(job.histories()) == (None, "loading")


def test_one_slow_node_of_two_is_named_after_a_short_run():
    job = Job(16, cycles=8)
    job.ms["slower"][8:] += 11
    found = find_straggler(job.histories())
    assert sorted([found.rank, *found.other_ranks]) == list(range(8, 16))


def test_the_noise_of_a_thousand_ranks_is_none_but_a_slow_node_is_one():
    job = Job(1024, 32, noise_ms=2)
    assert job.step_ms > 95 * 1.05  # the latest of so many is always late
    assert find_straggler(job.histories()) is None
    healthy_ms = job.step_ms
    job.ms["slower"][40:48] += 15
    found = find_straggler(job.histories())
    assert sorted([found.rank, *found.other_ranks]) == list(range(40, 48))
    assert found.cost_ms == pytest.approx(job.step_ms - healthy_ms, rel=0.1)
    assert describe_straggler(found).startswith("Ranks 40-47 hold the others up by")


@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_healthy_jobs_have_none(ranks):
    for seed in range(30):
        job = Job(ranks, cycles=8 + 2 * seed, seed=seed, noise_ms=3)
        job.ms["slower"] += job.random.exponential(1, job.shape)
        job.ms["loading"] += job.random.exponential(0.5, job.shape)
        job.ms["larger_batches"] *= job.random.uniform(0.5, 1.5, job.shape[1])  # alike on all ranks
        job.ms["garbage_collection"][:, ::5] += 80  # and so are these
        assert find_straggler(job.histories()) is None, seed


def test_a_checkpoint_and_a_hang_make_none_and_add_to_no_cost():
    job = Job()
    job.ms["slower"][0, 10] += 3000
    job.ms["loading"][3, 40] += 20_000
    assert find_straggler(job.histories()) is None
    job.ms["slower"][0] += 11
    assert find_straggler(job.histories()).cost_ms == pytest.approx(11, rel=0.1)


def test_a_slower_rank_is_told_from_sizes_that_vary():
    job = Job()
    job.ms["larger_batches"] *= job.random.uniform(0.92, 1.08, job.shape)
    healthy_ms = job.step_ms
    job.ms["slower"][3] += 0.2 * job.ms["larger_batches"][3]
    found = find_straggler(job.histories())
    assert (found.rank, found.cause) == (3, "slower")
    assert found.cost_ms == pytest.approx(job.step_ms - healthy_ms, rel=0.1)


def test_batches_that_are_a_little_larger_do_not_explain_much():
    job = Job()
    job.ms["larger_batches"][3] += 1
    job.ms["slower"][3] += 11
    assert named(job.histories()) == (3, "slower")


def test_collections_that_the_gpus_queue_hides_cost_nothing():
    job = Job()
    job.hidden_collection_ms[0, ::2] = 50
    assert find_straggler(job.histories()) is None
    job.ms["slower"][1] += 11
    assert named(job.histories()) == (1, "slower")


def test_a_collection_inside_a_fetch_is_not_called_loading():
    job = Job()
    job.on_any_rank("loading", 40, every=3)
    job.hidden_collection_ms = 0.95 * job.ms["loading"]
    assert named(job.histories()) == (None, "garbage_collection")


def test_ranks_that_meet_after_each_batch_of_a_cycle_lose_more_than_its_sums_show():
    """As under Lightning, which broadcasts before every batch."""
    batch_ms = np.random.default_rng(0).uniform(60, 120, (8, 64, 4))
    longest = batch_ms.max(axis=0)
    wall = np.broadcast_to(longest.sum(axis=-1), (8, 64))[..., None]
    times = np.concatenate([wall, 0 * wall, 0 * wall, longest - batch_ms], axis=-1) / 1e3
    found = find_straggler({rank: pack(8, batch_ms[rank].sum(axis=-1), times[rank], 4) for rank in range(8)})
    assert (found.rank, found.cause) == (None, "larger_batches")
    assert found.cost_ms == pytest.approx(longest.mean() - batch_ms.mean(), rel=0.05)


def test_histories_may_overlap_in_part_and_be_missing_stale_or_damaged():
    job = Job(16, cycles=120)
    job.ms["loading"][5] += 11
    histories = job.histories(
        kept=lambda rank: slice(0, 10) if rank == 7 else slice(20 + 2 * rank, 84 + 2 * rank)
    )
    histories[8], histories[9] = b"", histories[9][:-3]
    del histories[10]
    found = find_straggler(histories)
    assert (found.rank, found.cause, found.missing_ranks, found.steps) == (5, "loading", 4, (50, 83))
    assert found.cost_ms == pytest.approx(11, rel=0.1)
    assert "not compared (4) may be later still" in describe_straggler(found)


def test_too_little_in_common_gives_none():
    job = Job(2)
    job.ms["slower"][1] += 50
    whole = job.histories()
    assert named(whole) == (1, "slower")
    assert find_straggler({}) is None
    assert find_straggler({0: whole[0], 1: HEADER.pack(2)}) is None
    assert find_straggler(job.histories(kept=lambda rank: slice(7))) is None
    # One rank numbers its steps differently, so equal numbers are not the same collective.
    assert find_straggler({0: whole[0], 1: job.histories(first_step=1)[1]}) is None


def test_only_the_present_pace_counts():
    came, went = Job(), Job()
    came.ms["slower"][1, 48:] += 11
    went.ms["slower"][1, :48] += 30
    found = find_straggler(came.histories())
    assert (found.rank, found.steps) == (1, (48, 63))
    assert found.cost_ms == pytest.approx(11, rel=0.1)
    assert find_straggler(went.histories()) is None


def test_unseen_batches_are_not_called_equal():
    job = Job()
    job.ms["larger_batches"][1] += 11
    job.knows_sizes[:, ::2] = False
    assert named(job.histories()) == (1, "larger_batches")
    job.knows_sizes[:] = False
    text = describe_straggler(find_straggler(job.histories()))
    assert "its batches were not seen" in text and "equal work" not in text


def test_the_words():
    rotating = Straggler(rank=None, cause="garbage_collection", cost_ms=12.34, step_ms=100)
    assert describe_straggler(rotating) == (
        "A rank that changes from step to step holds the others up by 12.3 ms a step (12%), through Python's "
        "garbage collection. Call gc.disable(), and gc.collect() on all ranks at the same step."
    )
    many = Straggler(rank=3, other_ranks=(1, 2, 5, 7, 9, 11, 12), cause="loading", cost_ms=5)
    assert describe_straggler(many).startswith(
        "Ranks 1-3, 5, 7, 9 and 2 more hold the others up by 5 ms a step,"
    )
