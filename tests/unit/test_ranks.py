"""The exchange between ranks, with each rank simulated on one store in memory."""

import random
import threading
import time
from collections import Counter

import pytest
from builder import training_trace
from msgspec.structs import replace
from processes import until
from torch.distributed import HashStore

from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.merging import merge
from lt_modprof.profiles.schema import Clock
from lt_modprof.recording.distributed import ranks
from lt_modprof.recording.distributed.agreement import Agreement, Stop
from lt_modprof.recording.distributed.ranks import Channel, Exchange, Rank, Timing
from lt_modprof.recording.pipeline.background import Background, LazyTimer, finishes

LAYERS = {f"layers.{index}.{part}": (1, 2) for index in range(25) for part in ("attn", "mlp")}


class MeteredStore:
    """One rank's connection."""

    def __init__(self, store):
        self.store, self.bytes = store, Counter()

    def __getattr__(self, name):
        return getattr(self.store, name)

    def set(self, key, value):
        self.bytes["sent"] += len(value)
        self.store.set(key, value)

    def get(self, key):
        value = self.store.get(key)
        self.bytes["received"] += len(value)
        return value


@pytest.fixture
def connect():
    background, opened = Background(), []

    def make(world_size, store=None):
        store = store or HashStore()
        for number in range(world_size):
            connection = MeteredStore(store)
            channel = Channel(
                Rank(number, world_size, lambda c=connection: c), "train", f"folder{number}", background
            )
            channel.open()
            assert channel.folder() == "folder0"
            channel.bytes = connection.bytes
            opened.append(channel)
        return opened[-world_size:]

    make.background = background
    yield make
    for channel in opened:
        channel.close()
    background.join(60)


@pytest.fixture
def profile_of(tmp_path):
    usual = training_trace([LAYERS] * 2, communication=40).load(tmp_path)
    late = training_trace([LAYERS | {"layers.7.mlp": (40, 2)}] * 2, communication=1).load(tmp_path)

    def make(rank, world_size, is_late=False):
        profile, generator = late if is_late else usual, random.Random(rank)
        cpu = replace(profile.totals.cpu, **{f"{name}_ms": generator.random() for name in ("other", "data")})
        totals = replace(profile.totals, wall_ms=190 + generator.random(), cpu=cpu)
        return replace(profile, totals=totals, run=replace(profile.run, rank=rank, world_size=world_size))

    return make


def gone():
    """So that no rank waits, and they can run one after another: the highest first."""
    deadline = LazyTimer()
    deadline.cancel()
    return deadline


def exchange(channels, profiles, label="first"):
    recording = list(range(len(channels)))
    for channel in reversed(channels):
        if channel.rank.number in profiles:
            merged = Exchange(channel, recording, 1).merge(label, profiles[channel.rank.number], gone())
    return merged


def test_1024_ranks_send_little_and_rank_0_holds_little(connect, profile_of):
    store = HashStore()
    channels = connect(1024, store)
    merged = exchange(channels, {rank: profile_of(rank, 1024, rank == 777) for rank in range(1024)})
    assert (len(merged.ranks), merged.missing_ranks) == (1024, ())
    assert max(channel.bytes["sent"] for channel in channels) < 100_000
    assert channels[0].bytes["received"] < 150_000
    assert sum(channel.bytes["sent"] for channel in channels) < 1024 * 5_000
    assert store.num_keys() < 5
    (straggler,) = [each for each in with_findings(merged).findings if each.code == "straggler"]
    assert straggler.message.startswith("Rank 777 ")
    assert straggler.module == "layers.N.mlp"
    blamed = [op for op in merged.operators if (op.module, op.phase) == ("layers.7.mlp", "forward")]
    assert [(op.rank, op.cuda_ms) for op in blamed] == [(777, 40)]
    assert Exchange(channels[1000], [0], 1).merge("first", None, gone()) == merged


def test_the_tree_gives_what_merging_the_folders_gives(connect, profile_of):
    profiles = {rank: profile_of(rank, 30, rank % 11 == 5) for rank in range(30)}
    along_tree, in_a_row = exchange(connect(30), profiles), merge(profiles.values())
    assert along_tree.operators == in_a_row.operators
    assert [row.slow_module for row in along_tree.ranks] == [row.slow_module for row in in_a_row.ranks]
    mlp = next(row for row in along_tree.modules if row.name == "layers.7.mlp")
    assert (mlp.cuda.forward_ms, mlp.slowest_rank) == (pytest.approx((27 * 1 + 3 * 40) / 30), 5)
    for one, other in zip(along_tree.modules, in_a_row.modules, strict=True):
        assert one.cuda.self_ms == pytest.approx(other.cuda.self_ms)


def test_ranks_with_no_profile_and_those_below_a_silent_one_are_missing(connect, profile_of):
    profiles = {rank: None if rank in (0, 3) else profile_of(rank, 20) for rank in range(20) if rank != 2}
    assert exchange(connect(20), profiles).missing_ranks == (0, 2, 3, 17, 18, 19)


def test_a_profile_too_large_for_the_store_goes_without_its_operators(connect, profile_of, monkeypatch):
    profiles = {rank: profile_of(rank, 2) for rank in range(2)}
    whole = exchange(channels := connect(2), profiles)
    monkeypatch.setattr(ranks, "_MAX_MESSAGE", len(ranks._pack(whole)) - 1)
    slim = exchange(channels, profiles, "second")
    assert (slim.modules, slim.operators) == (whole.modules, ())


def test_a_long_run_leaves_a_bounded_number_of_keys(connect):
    store = HashStore()
    (channel,) = connect(1, store)
    for window in map(str, range(200)):
        Exchange(channel, [0], 1).announce(window)
        exchange([channel], {0: None}, window)
        Exchange(channel, [0], 1).agree_on_timing(window, Timing(None, 0))
    assert store.num_keys() <= 65


def test_a_later_run_on_the_same_store_reads_nothing_of_an_earlier_one(connect, profile_of):
    store = HashStore()
    exchange(connect(2, store), {0: profile_of(0, 2), 1: None})
    assert Exchange(connect(2, store)[1], [0], 1).merge("first", None, gone()) is None


@pytest.mark.parametrize("restarts", ["00", "01", "10", "11"])
@pytest.mark.parametrize("had_joined", [True, False])
def test_ranks_find_each_other_after_a_restart(connect, monkeypatch, restarts, had_joined):
    """Each node counts its own restarts, and the store still holds what the dead processes wrote."""
    store = HashStore()

    def restart(number, folder):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts[number])
        channel = Channel(Rank(number, 2, lambda: store), "train", folder, connect.background)
        channel.open()
        return channel

    dead = [restart(number, "old") for number in range(1 + had_joined)]
    for channel in reversed(dead):
        finishes(channel._store, 2)
        channel.close()
    connect.background.join(60)
    monkeypatch.setattr(ranks, "_joined_runs", set())

    second = restart(1, "its own")
    finishes(second._store, 0.1)  # time enough to fall for the old greeting
    first = restart(0, "new")
    try:
        assert second.folder() == "new"
        first.put("profile")
        assert second.has("profile")
    finally:
        first.close()
        second.close()


def test_a_rank_that_comes_late_takes_the_timing_that_the_others_agreed_on(connect, monkeypatch):
    first, second, late = (Exchange(channel, [0], 1) for channel in connect(3))
    monkeypatch.setattr(ranks, "_CLOCK_WAIT_S", 600)
    waiting = connect.background.start(
        "", lambda: first.agree_on_timing("w", Timing(Clock(steps=5, wall_ms=10.0), 7))
    )
    while not first._channel.has("timed/w"):
        time.sleep(0.001)
    monkeypatch.setattr(ranks, "_CLOCK_WAIT_S", 0)
    agreed = second.agree_on_timing("w", Timing(Clock(steps=5, wall_ms=20.0), 3))
    assert agreed == waiting.result() == late.agree_on_timing("w", Timing(None, 99))
    assert agreed.overhead_ms == 7
    assert agreed.clock.wall_ms in (10, 15)  # by who settled first


class Stepping(Agreement):
    """Counts its steps, and looks only when it must, as a recorder does."""

    def __init__(self, channel, background):
        self.step = 0
        super().__init__(channel, background, lambda: self.step)

    def reach(self, step):
        self.step = step
        return [] if self.is_idle else super().reach(step)


@pytest.mark.parametrize("seed", range(4))
def test_all_ranks_stop_at_one_step_or_none_does(connect, seed):
    generator = random.Random(seed)
    agreements = [Stepping(channel, connect.background) for channel in connect(4)]
    together, stopped = threading.Barrier(4), []

    def train(agreement, pace_s):
        for step in range(1, 100_000):
            time.sleep(pace_s)
            if agreement.reach(step):
                stopped.append(step)
                return
            if step % 7 == 0:  # as under gradient accumulation, they drift apart in between
                together.wait(60)

    # The first attempts allow too few steps for the others to hear of it.
    agreements[0].propose(Stop(), step_ms=40)
    threads = [
        threading.Thread(target=train, args=(each, generator.uniform(0.001, 0.006))) for each in agreements
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    agreements[0].close()
    assert stopped == stopped[:1] * 4 != []


def test_nobody_stops_if_one_rank_does_not_answer(connect):
    channels = connect(3)
    agreements = [Stepping(channel, connect.background) for channel in channels[:2]]
    agreements[0].propose(Stop(), step_ms=1000)
    step = 0
    while not connect.background._problems:
        step += 1
        assert [each.reach(step) for each in agreements] == [[], []]
        time.sleep(0.001)
    agreements[0].close()
    with pytest.warns(UserWarning, match="could not stop training, since not all ranks answered"):
        connect.background.tell_problems()


def test_a_rank_that_closes_takes_back_its_vote(connect):
    channels = connect(3)
    leader, closing = (Stepping(channel, connect.background) for channel in channels[:2])
    leader.propose(Stop(), step_ms=1000)
    until(lambda: closing._voted)
    closing.close()
    until(lambda: channels[0].has("outcome/0"))
    last = Stepping(channels[2], connect.background)
    until(lambda: last._voted)
    assert [each.reach(2) for each in (leader, last)] == [[], []]
    leader.close()


def test_a_waiting_rank_starts_the_roots_clock_for_a_rank_that_is_behind(connect, profile_of, monkeypatch):
    """Rank 0 trains on, rank 2 waits at its epoch's end, and rank 1 cannot go on until rank 2 does."""
    monkeypatch.setattr(ranks, "SHORT_WAIT_S", 0.01)
    root, _, waiting = (Exchange(channel, [0, 1], 600) for channel in connect(3))
    root.announce("w")
    merged = connect.background.start("", lambda: root.merge("w", profile_of(0, 2), LazyTimer()))
    assert not finishes(merged, 0.5)
    assert waiting.ask_for("w") > 600
    assert merged.result(60).missing_ranks == (1,)


def test_a_rank_never_joins_the_last_run_again(connect):
    store = HashStore()
    first = connect(2, store)[1]
    again = Channel(first.rank, "train", "mine", connect.background)
    again.open()
    assert not finishes(again._store, 0.2)
    Channel(Rank(0, 2, lambda: store), "train", "the new run's", connect.background)
    assert again.folder() == "the new run's"
