"""Rules, confirmation and the baseline, window by window."""

import json
from pathlib import Path

import pytest
from built_windows import BASE, at_length, load_of, made, steady, with_lengths
from msgspec.structs import replace

from lt_modprof import Alert, diff
from lt_modprof.profiles.schema import Clock, Repeat
from lt_modprof.recording.monitor import Monitor
from lt_modprof.reporters.metrics import REGRESSION_KEY

GOOD, SLOW = steady(), steady(head=1.5)
MESSAGE = "head is up 50% (12 to 18 ms)."


def monitor(*rules, baseline=None):
    return Monitor(10, (), rules or [Alert("*", increase_pct=20)], baseline)


def messages(watching, windows):
    """For each window, its alerts."""
    return [[event.message for _, event in watching.review(each).events] for each in windows]


def logged(watching, windows):
    return [watching.review(each).metrics.get(REGRESSION_KEY) for each in windows]


def baseline_of(watching):
    return [json.loads(text) for text in watching.state_dict()["baseline"]]


@pytest.mark.parametrize(
    ("rule", "fired"),
    [
        ({"module": "*.attn", "increase_pct": 60}, []),
        ({"module": "*.attn", "increase_pct": 20, "phase": "forward"}, []),
        ({"module": "head", "increase_pct": 1}, []),
        ({"module": "layers", "increase_pct": 10}, [("layers", "backward", 42)]),
        ({"step": "backward", "increase_pct": 10}, [(None, "backward", pytest.approx(51.05))]),
        ({"step": "forward", "increase_pct": 1}, []),
        ({"module": "head", "above_ms": 11.9}, [("head", "all", 12)]),
        ({"module": "head", "above_ms": 5, "phase": "forward"}, []),
        ({"module": "layers.N.attn", "above_ms": 21}, [("layers.N.attn", "all", 26)]),
        ({"module": "*", "above_ms": 60}, [("", "all", pytest.approx(70.1)), ("layers", "all", 62)]),
        ({"step": "cuda", "above_ms": 75}, [(None, "cuda", pytest.approx(76.1))]),
    ],
    ids=str,
)
def test_rules(rule, fired):
    slow = made([BASE | {f"layers.{index}.attn": (2, 4.5) for index in range(4)}] * 3)
    watching = monitor(Alert(**rule))
    events = [event for each in (GOOD, slow, slow) for _, event in watching.review(each).events]
    assert [(event.module, event.quantity, round(event.value_ms, 6)) for event in events] == fired


def test_an_alert_needs_two_windows_in_a_row():
    assert messages(monitor(), [GOOD, SLOW, GOOD, SLOW, SLOW, SLOW]) == [[], [], [], [], [MESSAGE], []]


@pytest.mark.parametrize(
    ("first", "second", "fires"),
    [(1.5, 1.22, False), (1.5, 1.23, True), (1.22, 1.5, False), (1.23, 1.5, True)],
)
def test_the_two_windows_must_agree(first, second, fires):
    assert bool(messages(monitor(), [GOOD, steady(head=first), steady(head=second)])[2]) == fires


@pytest.mark.parametrize(("later", "windows"), [(1.21, 5), (1.215, 2), (1.22, 1)])
def test_a_long_plateau_below_the_limit_is_soon_forgotten(later, windows):
    watching = monitor()
    assert not any(messages(watching, [GOOD, *[steady(head=1.183)] * 30]))
    assert [bool(each) for each in messages(watching, [steady(head=later)] * 5)].index(True) == windows - 1


def test_one_window_above_the_limit_does_not_lift_those_below_it():
    near, above = steady(head=1.185), steady(head=1.21)
    told = messages(monitor(), [GOOD, near, near, above, above, above, above])
    assert [bool(each) for each in told] == [0, 0, 0, 0, 0, 0, 1]


def test_a_window_too_weak_to_raise_a_suspicion_does_not_clear_one():
    weak = steady(embed=1.2)
    assert logged(monitor(), [GOOD, weak]) == [None, 0]
    watching = monitor()
    assert logged(watching, [GOOD, steady(embed=1.35), weak])[2] is None
    assert len(baseline_of(watching)) == 1


def test_the_evidence_so_far_is_saved_in_a_checkpoint():
    near, above = steady(head=1.185), steady(head=1.21)
    first, resumed = monitor(), monitor()
    messages(first, [GOOD, near, near])
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert messages(resumed, [above] * 4) == messages(first, [above] * 4) != [[]] * 4


def test_an_episode_lasts_while_the_module_is_suspected():
    windows = [GOOD, SLOW, SLOW, steady(head=1.19), steady(head=1.3), GOOD, SLOW, SLOW]
    assert [bool(each) for each in messages(monitor(), windows)] == [0, 0, 1, 0, 0, 0, 0, 1]


def test_what_was_not_judged_is_not_logged_but_stays_visible_to_callbacks():
    cold, huge = made([BASE] * 3, cold=True), with_lengths(300, 300, 300)
    lost = replace(GOOD, totals=replace(GOOD.totals, partial_steps=3.0))
    watching = monitor()
    reviews = [watching.review(each) for each in (cold, GOOD, GOOD, SLOW, SLOW, cold, lost, huge)]
    assert [each.metrics.get(REGRESSION_KEY) for each in reviews] == [
        None,
        None,
        0,
        None,
        50,
        None,
        None,
        None,
    ]
    assert [each.shown[REGRESSION_KEY] for each in reviews] == [0, 0, 0, 0, 50, 50, 50, 50]


def test_time_that_is_all_new():
    more, watching = made([BASE | {"adapter": (1, 2)}] * 3), monitor()
    review = [watching.review(each) for each in (GOOD, more, more)][-1]
    ((_, event),) = review.events
    assert (event.message, event.baseline_ms, event.increase_pct) == ("adapter is new (0 to 3 ms).", 0, None)
    assert review.metrics[REGRESSION_KEY] == 1000


def test_the_message_has_the_logged_figure_and_says_how_the_baseline_was_scaled():
    slow, watching = with_lengths(110, 130, 150, head=1.5), monitor()
    review = [watching.review(each) for each in (with_lengths(60, 100, 150), slow, slow)][-1]
    ((_, event),) = review.events
    assert event.value_ms == pytest.approx(review.metrics["modprof/cuda_ms/head"])
    assert event.increase_pct == pytest.approx(50, abs=2) == review.metrics[REGRESSION_KEY]
    assert event.message.endswith("Earlier times are scaled to batches of 1.26 times the size.")


@pytest.mark.parametrize(
    ("rule", "factor", "wanted"),
    [
        (Alert("*", increase_pct=20), 1.16, True),
        (Alert("*", increase_pct=20), 1.14, False),
        (Alert("layers*", increase_pct=20), 2, False),
        (Alert("*", above_ms=1), 2, False),
    ],
)
def test_only_a_suspect_that_may_fire_a_rule_gets_a_window_of_its_own(rule, factor, wanted):
    watching = monitor(rule)
    watching.review(GOOD)
    assert watching.would_want_confirmation(steady(head=factor)) == wanted
    assert not watching.wants_confirmation
    watching.review(steady(head=factor))
    assert watching.wants_confirmation == wanted


def test_confirming_windows_are_bounded():
    watching, opened = monitor(), []
    watching.review(GOOD)
    for epoch in range(1, 15):
        watching.review(steady(head=1.5) if epoch % 2 else steady(embed=1.5))
        if watching.wants_confirmation:
            opened.append(epoch)
            watching.review(steady(9), is_confirming=True)
    assert opened == [1, 2, 3, 4, 5, 7, 10, 13]


def test_a_lasting_slowdown_costs_one_confirming_window():
    watching, wanted = monitor(), []
    for each in (GOOD, SLOW, SLOW, SLOW, SLOW):
        watching.review(each, is_confirming=watching.wants_confirmation)
        wanted.append(watching.wants_confirmation)
    assert wanted == [False, True, False, False, False]


@pytest.mark.parametrize(("steps", "kept"), [(3, 8), (20, 3)])
def test_the_baseline_is_the_first_windows(steps, kept):
    watching = monitor()
    logged(watching, [made([BASE] * steps, epoch=epoch) for epoch in range(12)])
    assert [each["run"]["epoch"] for each in baseline_of(watching)] == list(range(kept))


def test_a_suspect_joins_the_baseline_only_once_it_is_cleared():
    watching = monitor()
    logged(watching, [GOOD, *[steady(head=1.06)] * 3])
    assert len(baseline_of(watching)) == 1
    logged(watching := monitor(), [GOOD, steady(head=1.06), GOOD])
    assert len(baseline_of(watching)) == 3
    logged(watching := monitor(), [GOOD, SLOW, GOOD])  # it was slower for certain, if not for long
    assert len(baseline_of(watching)) == 2


def on_a_cpu(pace=1.0, **load):
    steps = [{name: (f * pace, b * pace) for name, (f, b) in BASE.items()}] * 3
    return made(steps, "cpu", loads=[load_of(**load)] * 3)


def test_every_module_slower_on_a_cpu_is_an_alert_in_the_third_window_and_no_baseline():
    watching = monitor()
    assert logged(watching, [on_a_cpu(), *[on_a_cpu(2.5)] * 3]) == [None, None, None, pytest.approx(150)]
    assert len(baseline_of(watching)) == 1


def test_a_spell_that_slows_every_module_for_two_windows_is_no_alert():
    assert not any(messages(monitor(), [on_a_cpu(), on_a_cpu(1.4), on_a_cpu(1.4), on_a_cpu()]))


def test_a_shared_change_that_may_be_real_is_not_judged_and_confirms_nothing():
    watching = monitor()
    assert logged(watching, [on_a_cpu(), on_a_cpu(1.23), on_a_cpu(1.23), on_a_cpu(1.4)]) == [None] * 4
    assert len(baseline_of(watching)) == 1


def test_all_modules_a_little_faster_is_no_doubt():
    result = diff(on_a_cpu(), on_a_cpu(0.85))
    assert result.verdict == "not slower"
    assert any("15% faster alike" in each for each in result.caveats)


def test_a_busy_machine_gives_no_baseline_and_one_warning():
    watching = monitor()
    reviews = [watching.review(on_a_cpu(3, others_queued_ms=150)) for _ in range(6)]
    assert [bool(each.warning) for each in reviews] == [0, 0, 0, 1, 0, 0]
    assert "4 windows in a row could not be judged. The machine is too busy." in reviews[3].warning
    assert logged(watching, [on_a_cpu(), on_a_cpu()]) == [None, 0]


def test_new_batch_sizes_extend_the_baseline_up_to_a_limit():
    watching = monitor()
    logged(watching, [GOOD] * 9)
    slower = with_lengths(200, 200, 200, head=1.5)
    assert logged(watching, [with_lengths(200, 200, 200)] * 2 + [slower] * 2) == [
        None,
        0,
        None,
        pytest.approx(50, abs=1),
    ]
    logged(watching, [GOOD, *(with_lengths(*[300 * 2**power] * 3) for power in range(6))])
    assert len(baseline_of(watching)) == 12


def test_a_window_that_missed_periodic_work_makes_way():
    repeat = Repeat(period=5, steps=(4,), extra_ms=100)
    missed = made([BASE] * 3, step=5, clock=Clock(steps=50, wall_ms=90, repeat=repeat))
    covering = made([BASE] * 4 + [BASE | {"generator": (100, 0)}], step=55, repeat=repeat)
    watching = monitor()
    assert logged(watching, [missed, covering, covering, missed]) == [None, 0, 0, 0]
    assert [each["steps"] for each in baseline_of(watching)] == [5, 5]


def test_the_clock_is_evidence_for_the_step():
    def clocked(ms):
        blocks = (ms - 1, ms, ms + 1)
        return replace(GOOD, clock=Clock(steps=30, wall_ms=ms, wall_by_block_ms=blocks))

    watching = monitor(Alert(step="wall", increase_pct=20))
    assert messages(watching, map(clocked, (80, 80, 120, 120)))[2:] == [
        [],
        ["step wall time is up 50% (80 to 120 ms)."],
    ]
    assert len(baseline_of(watching)) == 2


def test_a_version_1_baseline_judges_and_then_makes_way():
    stored = json.loads((Path(__file__).parents[1] / "formats/callback-state-v1.json").read_text())
    old = json.loads(stored["baseline"][0])
    times = {
        row["name"]: (row["cpu"]["self_forward_ms"], row["cpu"]["self_backward_ms"]) for row in old["modules"]
    }
    same, slow = (made([each] * 3, "cpu") for each in (times, times | {"net.0.fc": (3, 3)}))
    watching = monitor()
    watching.load_state_dict(stored)
    ((message,),) = filter(None, messages(watching, [slow, slow]))
    assert message.startswith("net.0.fc is up 2")
    logged(watching, [same] * 4)
    assert all(each["step_rows"][0]["batch"] for each in baseline_of(watching))


def test_a_given_baseline_of_other_lengths():
    watching = monitor(baseline=with_lengths(50, 100, 200))
    windows = [
        made([at_length(n) for n in lengths], lengths=lengths) for lengths in ((150, 170, 200), (50, 55, 60))
    ]
    assert logged(watching, windows) == [0, 0]


def test_a_slow_creep_is_caught():
    assert logged(monitor(), [steady(head=1.04**epoch) for epoch in range(9)])[-1] > 25


def with_lost_kernels(profile):
    return replace(profile, totals=replace(profile.totals, partial_steps=float(profile.steps)))


def test_a_window_that_lost_kernels_is_not_judged_and_joins_no_baseline():
    too_low, watching = with_lost_kernels(steady(head=0.5)), monitor()
    windows = [too_low, GOOD, too_low, GOOD, *[with_lost_kernels(SLOW)] * 2, GOOD]
    assert logged(watching, windows) == [None, None, None, 0, None, None, 0]
    assert [each["totals"].get("partial_steps") for each in baseline_of(watching)] == [None] * 3
    assert messages(monitor(), [GOOD, SLOW, too_low, SLOW]) == [[], [], [], [MESSAGE]]  # nor clears a suspect


def test_a_given_baseline_that_lost_kernels_is_set_aside():
    watching = monitor(baseline=with_lost_kernels(steady(head=0.5)))
    with pytest.warns(UserWarning, match="baseline lost some of the GPU's records"):
        assert logged(watching, [GOOD, GOOD, GOOD, SLOW, SLOW]) == [None, 0, 0, None, 50]


@pytest.mark.parametrize("blind", [with_lost_kernels(GOOD), made([BASE] * 3, "cpu", gpu_in_use=True)])
def test_windows_that_keep_losing_kernels_give_a_warning(blind):
    watching = monitor()
    warnings = [watching.review(each).warning for each in (GOOD, *[blind] * 4)]
    assert warnings[:4] == [None] * 4
    assert warnings[4].endswith("GPU records.")


def test_one_block_is_no_news_after_all_of_them():
    def blocks(*factors):
        return made([BASE | {f"layers.{i}.mlp": (3 * each, 6 * each) for i, each in enumerate(factors)}] * 3)

    alike, uneven = blocks(1.25, 1.25, 1.25, 1.25), blocks(1.15, 1.25, 1.15, 1.15)
    told = "layers.N.mlp is up 25% (36 to 45 ms)."
    assert messages(monitor(), [GOOD, alike, alike, uneven, uneven]) == [[], [], [told], [], []]
    assert messages(monitor(), [GOOD, uneven, uneven])[2] == ["layers.1.mlp is up 25% (9 to 11.2 ms)."]


def test_one_window_without_kernels_does_not_blind_a_given_baseline():
    watching = monitor(baseline=GOOD)
    with pytest.warns(UserWarning, match="cannot be compared"):
        watching.review(made([BASE] * 3, "cpu", gpu_in_use=True))
    reviews = [watching.review(GOOD) for _ in range(5)]
    assert [(each.warning, each.metrics[REGRESSION_KEY]) for each in reviews] == [(None, 0)] * 5


def test_a_gpu_run_without_kernels_is_never_judged_on_host_times():
    good, slow = (made([each] * 3, "cpu", gpu_in_use=True) for each in (BASE, BASE | {"head": (9, 20)}))
    watching = monitor()
    reviews = [watching.review(each) for each in (good, good, slow, slow)]
    assert not any(each.events or REGRESSION_KEY in each.metrics for each in reviews)
    assert reviews[3].warning.endswith("They hold no GPU records.")
    assert diff(good, slow).verdict == "inconclusive"


def test_a_limit_in_ms_is_not_held_against_the_host_times_of_a_gpu_run():
    launches = made([BASE] * 3, "cpu", gpu_in_use=True)
    watching = monitor(
        *(Alert(**each, above_ms=1) for each in ({"module": "*"}, {"step": "forward"}, {"step": "wall"}))
    )
    reviews = [watching.review(launches) for _ in range(4)]
    assert [event.quantity for review in reviews for _, event in review.events] == ["wall"]
    assert reviews[3].warning.endswith("They hold no GPU records.")


def test_a_clock_does_not_confirm_itself():
    usual, slow = (
        replace(GOOD, clock=Clock(steps=30, wall_ms=ms, wall_by_block_ms=(ms - 1, ms, ms + 1)))
        for ms in (80, 120)
    )
    watching = monitor(Alert(step="wall", increase_pct=20))
    messages(watching, [usual, usual, slow])
    assert watching.wants_confirmation
    assert not watching.review(slow, is_confirming=True).events


def test_a_suspect_near_the_limit_gets_a_few_more_looks():
    watching, wanted = monitor(), []
    watching.review(GOOD)
    for _ in range(6):
        assert not watching.review(steady(head=1.18)).events
        wanted.append(watching.wants_confirmation)
    assert wanted == [1, 1, 1, 0, 0, 0]


def test_an_outlier_does_not_lift_a_small_slowdown_over_the_limit():
    small = BASE | {"head": (4.4, 8.8)}
    lifted = made([small] * 8 + [BASE | {"head": (9, 18)}])
    assert not any(messages(monitor(), [GOOD, GOOD, lifted, lifted, lifted]))
