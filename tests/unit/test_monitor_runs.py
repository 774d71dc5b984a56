"""Whole runs in which slowdowns meet other changes, with confirming windows as the recorder opens them."""

import json

import pytest
from built_windows import BASE, at_length, load_of, made, steady, with_lengths
from msgspec.structs import replace

from lt_modprof import Alert, diff
from lt_modprof.profiles.schema import Clock
from lt_modprof.recording.monitor import Monitor
from lt_modprof.reporters.metrics import REGRESSION_KEY

GOOD = steady()
WALL = Alert(step="wall", increase_pct=20)


class Run:
    def __init__(self, windows, rule=None):
        self.monitor = Monitor(10, (), [rule or Alert("*", increase_pct=20)], None)
        reviews = [
            self.monitor.review(each, is_confirming=self.monitor.wants_confirmation) for each in windows
        ]
        self.alerts = {
            index: [event for _, event in each.events] for index, each in enumerate(reviews) if each.events
        }
        self.named = {index: [event.module for event in events] for index, events in self.alerts.items()}
        self.logged = [each.metrics.get(REGRESSION_KEY) for each in reviews]
        self.baseline = self.monitor.state_dict()["baseline"]


def of_length(length, **factors):
    return with_lengths(*[length] * 3, **factors)


def clocked(ms, window=GOOD, elements=800):
    blocks = (ms - 1, ms, ms + 1) * 2
    return replace(
        window, clock=Clock(steps=100, wall_ms=ms, wall_by_block_ms=blocks, batch_elements=elements)
    )


def on_a_cpu(queued_ms=0, **factors):
    return made([at_length(100, **factors)] * 9, "cpu", loads=[load_of(queued_ms=queued_ms)] * 9)


@pytest.mark.parametrize(
    ("usual", "drifted", "excused", "rule"),
    [
        (GOOD, steady(head=1.08), of_length(200), None),
        (GOOD, steady(head=1.08), of_length(130), None),
        (on_a_cpu(), on_a_cpu(head=1.15), on_a_cpu(40, head=2), None),
        (clocked(80), clocked(91), clocked(170, of_length(200), 1600), WALL),
        (clocked(80), clocked(91), clocked(110, of_length(120), 960), WALL),
    ],
    ids=[
        "twice the size",
        "a little larger",
        "a busy machine",
        "the clock",
        "the clock, within the sizes seen",
    ],
)
def test_a_confirmed_drift_is_not_lifted_over_the_limit_by_the_conditions(usual, drifted, excused, rule):
    assert not Run([usual] * 3 + [drifted] * 4 + [excused] * 4, rule).alerts


def test_a_confirmed_drift_does_not_keep_new_sizes_out_of_the_baseline():
    run = Run([GOOD] * 3 + [steady(head=1.08)] * 3 + [of_length(200)] * 4 + [of_length(200, mlp=1.5)] * 2)
    assert run.logged[6:10] == [None, None, None, 0]
    assert run.named == {11: ["layers.N.mlp"]}


def test_lengths_that_keep_growing_are_still_judged():
    lengths = [int(100 * 1.3 ** (index // 2)) for index in range(30)]
    run = Run([*map(of_length, lengths), *[of_length(lengths[-1], attn=1.5)] * 2])
    assert run.named == {31: ["layers.N.attn"]}
    assert len(run.baseline) == 12


@pytest.mark.parametrize(
    ("times", "name"), [(at_length(140) | {"extra": (10, 20)}, "extra"), (at_length(140, head=5), "head")]
)
def test_a_slowdown_that_comes_with_new_sizes_is_named_with_the_doubt(times, name):
    run = Run([GOOD] * 3 + [made([times] * 3, lengths=[140] * 3)] * 3)
    assert run.named == {4: [name]}
    assert "sizes lie outside those seen before" in run.alerts[4][0].message


def test_recorded_steps_do_not_clear_what_only_the_clock_saw():
    run = Run([clocked(80)] * 3 + [clocked(160)] * 6, WALL)
    assert [(index, events[0].value_ms) for index, events in run.alerts.items()] == [(5, 160)]
    assert len(run.baseline) == 3


def test_a_window_of_the_schedule_that_also_confirms_has_a_clock_of_its_own():
    monitor = Run([clocked(80)] * 3 + [clocked(160)], WALL).monitor
    assert monitor.wants_confirmation
    assert monitor.review(clocked(160), is_confirming=True, is_scheduled=True).events


@pytest.mark.parametrize("factors", [(1.5, 3, 1.5), (3, 1.5, 3), (1.25, 1.7, 3.2)])
def test_a_large_slowdown_need_not_keep_its_size(factors):
    assert Run([GOOD] * 3 + [steady(head=each) for each in factors]).named == {4: ["head"]}


@pytest.mark.parametrize(("rest", "alerts"), [(1.09, 2), (1.11, 1)])
def test_a_slowdown_is_over_under_half_of_the_limit(rest, alerts):
    windows = [GOOD] * 3 + [steady(head=1.3)] * 2 + [steady(head=rest)] * 4 + [steady(head=10)] * 2
    assert len(Run(windows).alerts) == alerts


def test_another_phase_does_not_keep_a_slowdown_going():
    both, backward = (made([BASE | {"head": times}] * 3) for times in ((8, 16), (4, 16)))
    rule = Alert("head", phase="forward", increase_pct=20)
    assert list(Run([GOOD, both, both, backward, both, both], rule).alerts) == [2, 5]


def test_a_small_slowdown_is_not_logged_as_the_worst_beside_a_large_suspect():
    run = Run([GOOD] * 3 + [steady(mlp=1.08)] * 3 + [steady(mlp=1.08, head=5)] * 2)
    assert run.logged[5:] == [pytest.approx(8), None, pytest.approx(400)]


@pytest.mark.parametrize(
    ("name", "factor", "is_judged"),
    [("head", 5.4, True), ("head", 5.6, False), ("embed", 16, True), ("embed", 17, False)],
)
def test_a_module_that_is_far_slower_in_a_few_steps_is_not_passed_over(name, factor, is_judged):
    run = Run([GOOD] * 3 + [made([at_length(100, **{name: factor})] * 2 + [BASE] * 7)])
    assert (run.logged[3], len(run.baseline)) == ((0, 4) if is_judged else (None, 3))


def test_a_slowdown_that_moves_is_not_blamed_on_the_parent():
    run = Run([GOOD] * 3 + [steady(head=2)] * 2 + [steady(attn=2)] * 2)
    assert run.named == {4: ["head"], 6: ["layers.N.attn"]}


def test_a_slowdown_too_small_to_confirm_is_not_awaited_for_ever():
    run = Run([GOOD, *[steady(head=1.07)] * 7])
    assert run.logged == [None, 0, None, None, None, 0, 0, 0]


def test_a_confirmed_slowdown_goes_on_through_a_window_that_proves_little():
    assert Run([GOOD] * 3 + [steady(embed=1.35)] * 2 + [steady(embed=1.2)]).logged[5] is not None
    run = Run([GOOD] * 3 + [steady(mlp=1.08)] * 2 + [steady(mlp=1.045)])
    assert run.logged[4:] == pytest.approx([8, 4.5])


def test_the_printed_figures_are_above_the_limit_too():
    assert Run([GOOD] * 3 + [steady(head=1.3), steady(head=1.19), steady(head=1.21)]).named == {5: ["head"]}


def test_time_that_is_all_new_is_above_any_usual_limit():
    more = made([BASE | {"adapter": (1, 2)}] * 3)
    assert Run([GOOD, more, more], Alert("*", increase_pct=90_000)).named == {2: ["adapter"]}


def test_a_jump_earns_further_looks():
    monitor = Run([GOOD] * 3 + [steady(head=1.11)] * 8).monitor
    monitor.review(steady(head=1.215))
    assert monitor.wants_confirmation


def test_a_resumed_run_knows_its_last_figure_and_a_good_window():
    state = json.loads(json.dumps(Run([GOOD, steady(head=1.5), steady(head=1.5)]).monitor.state_dict()))
    resumed = Monitor(10, (), [], None)
    resumed.load_state_dict(state)
    assert resumed.review(made([BASE] * 3, cold=True)).shown[REGRESSION_KEY] == pytest.approx(50)
    assert resumed.last_good.totals == GOOD.totals


@pytest.mark.filterwarnings("error")
def test_a_change_too_small_to_test_gives_no_warning():
    assert diff(GOOD, steady(head=1.01)).verdict == "not slower"


@pytest.mark.parametrize(("share", "verdict"), [(0.045, "not slower"), (0.055, "inconclusive")])
def test_waits_for_a_core_are_a_doubt_from_a_twentieth_of_the_step(share, verdict):
    assert diff(on_a_cpu(), on_a_cpu(share * GOOD.totals.wall_ms)).verdict == verdict


def test_small_batches_do_not_hide_a_small_modules_slowdown():
    baseline = [with_lengths(50, 100, 300)] * 3
    assert Run([*baseline, *[of_length(50, head=1.25)] * 2]).named == {4: ["head"]}


@pytest.mark.parametrize(("earlier", "least_pct"), [(1, 49), (2, 22), (3, 10)])
def test_a_cpus_first_windows_may_be_the_odd_ones(earlier, least_pct):
    def fires(pct):
        return Run(
            [on_a_cpu()] * earlier + [on_a_cpu(head=1 + pct / 100)] * 3, Alert("*", increase_pct=5)
        ).alerts

    assert fires(least_pct) and not fires(least_pct - 1)
