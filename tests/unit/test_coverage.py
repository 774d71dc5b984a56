"""Periodic work and untypical windows: finding them on the clock, and placing windows to cover them."""

import random

import pytest
from built_windows import BASE, at_length, made

from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.schema import Clock, Repeat
from lt_modprof.recording.placement import Placement
from lt_modprof.recording.plan import Plan, UpcomingBatches, plan_window, step_weights
from lt_modprof.recording.timing.rhythm import find_repeat, find_typical_step
from lt_modprof.reporters.text import summary

DEFAULT = Plan(3, 2, 3)
FIFTH = Repeat(period=5, steps=(4,), extra_ms=100)


def timed(count, period, heavy, extra_ms=100, usual_ms=50, noise=0.0, seed=0):
    """An epoch's steps, less the first and those of its window."""
    generator = random.Random(seed)
    return [
        (
            number,
            (usual_ms + extra_ms * (number % period in heavy)) * generator.lognormvariate(0, noise),
            None,
        )
        for number in (1, 2, *range(8, count))
    ]


@pytest.mark.parametrize(
    ("count", "period", "heavy"),
    [(25, 5, (4,)), (20, 2, (0,)), (60, 5, (1, 3)), (60, 5, (0, 1, 2, 3)), (80, 16, (0,))],
)
def test_a_period_is_found(count, period, heavy):
    found = find_repeat(timed(count, period, heavy, noise=0.1))
    assert (found.period, found.steps, found.extra_ms) == (period, heavy, pytest.approx(100, rel=0.15))


def test_the_longest_period():
    assert [getattr(find_repeat(timed(5000, n, (50,), 500)), "period", None) for n in (128, 129)] == [
        128,
        None,
    ]


@pytest.mark.parametrize(
    ("usual_ms", "period", "too_little_ms", "enough_ms"),
    [(50, 5, 12, 13), (5, 5, 4.9, 5.1), (50, 50, 74, 76)],
)
def test_periodic_work_must_matter(usual_ms, period, too_little_ms, enough_ms):
    assert find_repeat(timed(400, period, (4,), too_little_ms, usual_ms)) is None
    assert find_repeat(timed(400, period, (4,), enough_ms, usual_ms)).period == period


@pytest.mark.parametrize(("hiccups", "found"), [(4, True), (5, False)])
def test_a_few_hiccups_do_not_hide_a_period(hiccups, found):
    steps = [
        (n, 150 if n in (10, 21, 32, 43, 55)[:hiccups] else ms, None) for n, ms, _ in timed(100, 5, (4,))
    ]
    assert (find_repeat(steps) is not None) == found


def test_a_period_must_be_unlikely_by_chance():
    assert [find_repeat(timed(count, 5, (4,))) is not None for count in (22, 25)] == [False, True]


def test_lengths_that_vary_have_no_period():
    epochs = [timed(count, 1, (), noise=0.6, seed=seed) for count in (15, 25, 40, 100) for seed in range(100)]
    assert sum(find_repeat(steps) is not None for steps in epochs) <= 2


def covered(plan, repeat, first=0, cycle=1):
    """The weights of the periodic work and of the optimizer in a planned window."""
    numbers = range(first + plan.first_active, first + plan.length)
    stepped = [(number - first + 1) % cycle == 0 for number in numbers]
    weights = step_weights(stepped, cycle, repeat, numbers[0])
    assert sum(weights) == pytest.approx(1)
    flags = ([repeat.comes_in(number) for number in numbers], stepped)
    return [sum(weight * flag for weight, flag in zip(weights, each, strict=True)) for each in flags]


@pytest.mark.parametrize(
    ("period", "cycle", "active"), [(5, 1, 5), (2, 1, 4), (16, 1, 3), (100, 1, 3), (3, 2, 6), (7, 2, 4)]
)
def test_a_window_gives_periodic_work_its_true_share(period, cycle, active):
    repeat = Repeat(period=period, steps=(1,), extra_ms=100)
    plan = plan_window(DEFAULT, UpcomingBatches(left=300, accumulate=cycle), repeat)
    assert (plan.wait >= 3, plan.warmup, plan.active) == (True, 2, active)
    assert covered(plan, repeat, cycle=cycle) == pytest.approx([1 / period, 1 / cycle], rel=1e-3)


def test_periodic_work_out_of_reach_changes_nothing():
    assert (
        plan_window(DEFAULT, UpcomingBatches(left=40), Repeat(period=50, steps=(1,), extra_ms=9)) == DEFAULT
    )


@pytest.mark.parametrize(("restarts", "hits"), [(True, [0, 1, 1, 1]), (False, [0, 0, 1, 1])])
def test_work_may_follow_the_batch_index_or_the_step(restarts, hits):
    placement, length, found = Placement(), 103, []
    for start in range(0, 4 * length, length):
        true = Repeat(period=16, steps=((start * restarts) % 16,), extra_ms=100)
        plan, _ = placement.plan(DEFAULT, UpcomingBatches(left=length), start, is_extra=False)
        found.append(covered(plan, true, start)[0] == pytest.approx(1 / 16))
        placement.learn(made([BASE] * 3, step=start + 5, clock=Clock(steps=97, wall_ms=80, repeat=true)))
    assert found == hits


def test_periodic_work_that_has_ended_is_forgotten():
    placement, lengths = Placement(), []
    for repeat in (FIFTH, None, FIFTH, None, None):
        placement.learn(made([BASE] * 3, step=5, clock=Clock(steps=50, wall_ms=80, repeat=repeat)))
        lengths.append(placement.plan(DEFAULT, UpcomingBatches(), 0, is_extra=False)[0].active)
    assert lengths == [5, 5, 5, 5, 3]


def test_the_window_moves_to_batches_of_typical_size():
    rising = [(number, 1.0, 8.0 * (20 + number)) for number in range(8, 160)]  # sorted by length
    typical = find_typical_step(rising, 3)
    assert typical == 73  # the first within a tenth of the mean
    clock = Clock(steps=152, wall_ms=80, batch_elements=8 * 103.5, typical_step=typical)
    placement = Placement()
    for reason in ("capture", "schedule"):  # one that was asked for says nothing of the schedule's place
        assert placement.plan(DEFAULT, UpcomingBatches(), 0, is_extra=False)[0] == DEFAULT
        placement.learn(made([at_length(26)] * 3, lengths=[26] * 3, clock=clock, reason=reason))
    assert placement.plan(DEFAULT, UpcomingBatches(), 160, is_extra=False)[0] == Plan(71, 2, 3)
    assert placement.plan(DEFAULT, UpcomingBatches(), 260, is_extra=True)[0] == DEFAULT


def findings(profile):
    return {finding.code: finding.message for finding in with_findings(profile).findings}


def test_a_window_that_misses_periodic_work_says_so():
    clock = Clock(steps=50, wall_ms=90, repeat=FIFTH)
    heavy = BASE | {"head": (304, 8)}
    assert (
        "20% of training and 0% of this window"
        in findings(made([BASE] * 3, step=5, clock=clock))["untypical-window"]
    )
    (told,) = findings(made([heavy, BASE, BASE], step=4, clock=clock)).values()  # and is not cold
    assert told.startswith("1 in 5 steps take 100.0 ms longer") and "33% of this window" in told
    assert "* untypical-window: 1 in 5" in summary(with_findings(made([BASE] * 3, step=5, clock=clock)), 10)
    assert not findings(made([heavy, BASE, BASE], step=4, clock=clock, weights=[0.2, 0.4, 0.4]))


@pytest.mark.parametrize(
    ("clock", "told"),
    [
        ({"wall_ms": 70, "batch_elements": 990}, False),
        ({"wall_ms": 70, "batch_elements": 1010}, True),
        ({"wall_ms": 70, "batch_elements": 630}, True),
        ({"wall_ms": 104}, False),
        ({"wall_ms": 106}, True),
        ({"wall_ms": 106, "data_wait_ms": 5}, False),
    ],
    ids=str,
)
def test_an_untypical_window_says_so(clock, told):
    assert ("untypical-window" in findings(made([BASE] * 3, clock=Clock(steps=50, **clock)))) == told


def test_a_first_step_with_more_to_do_is_not_cold():
    assert "cold-step" in findings(made([BASE | {"head": (304, 8)}, BASE, BASE]))
    assert not findings(made([BASE | {"generator": (300, 0)}, BASE, BASE]))
    assert not findings(made([at_length(n) for n in (400, 100, 90)], lengths=[400, 100, 90]))
