"""A CPU that others use too: no false alarm, and an honest verdict."""

import random

import msgspec
import pytest
from built_windows import BASE, at_length, jittered, load_of, made
from msgspec.structs import replace

from lt_modprof import Alert, diff
from lt_modprof.analysis.findings import with_findings
from lt_modprof.cli import main
from lt_modprof.profiles.schema import StartUp
from lt_modprof.recording.monitor import Monitor
from lt_modprof.reporters.metrics import REGRESSION_KEY

TWO_MODULES = {"head": (4, 8), "mlp": (4, 8)}


def window(waits_ms=0.0, device="cpu", **factors):
    return made([at_length(100, **factors)] * 3, device, loads=[load_of(waits_ms)] * 3)


def reviews(windows, monitor=None, baseline=None):
    monitor = monitor or Monitor(10, (), [Alert("*", increase_pct=20)], baseline)
    return [monitor.review(each) for each in windows]


def logged(found):
    return [each.metrics.get(REGRESSION_KEY) for each in found]


def test_disturbed_windows_raise_no_alert_for_what_their_waits_can_explain():
    found = reviews([*[window()] * 3, *[window(48, head=5)] * 4, window()])
    assert not any(each.events for each in found)
    assert logged(found) == [None, 0, 0, None, None, None, None, 0]
    assert found[6].warning.endswith("The machine is too busy.")


@pytest.mark.parametrize(("before_ms", "after_ms"), [(12, 0), (0, 12), (12, 12), (200, 0)])
def test_a_disturbance_hides_no_change_that_is_far_larger(before_ms, after_ms):
    found = reviews([*[window(before_ms)] * 2, *[window(after_ms, head=10)] * 2])
    events = [(number, event) for number, each in enumerate(found) for _, event in each.events]
    assert [(number, event.module) for number, event in events] == [(3, "head")]
    assert (events[0][1].baseline_ms, events[0][1].value_ms) == pytest.approx((12, 120))
    assert logged(found)[3] == (None if after_ms else pytest.approx(900))


def test_a_parent_is_not_blamed_for_a_child_that_the_waits_excuse():
    """Neither child's increase is beyond the waits, but their sum is."""
    base = BASE | {"pair.a": (5, 0), "pair.b": (5, 0)}
    calm = made([base] * 3, "cpu")
    slow = made([at_length(100, base, a=6, b=6)] * 3, "cpu", loads=[load_of(30)] * 3)
    assert not any(each.events for each in reviews([*[calm] * 3, *[slow] * 3]))


def test_a_module_that_did_not_wait_with_the_others_is_no_slower_once_they_stop():
    busy = window(60, attn=2, mlp=2, embed=2, tiny=2)
    found = reviews([busy, busy, *[window()] * 3])
    assert not any(each.events for each in found)
    assert logged(found) == [None, None, None, 0, 0]


def test_a_busy_baseline_is_not_scaled_down_to_make_an_increase_larger():
    """The head did not wait with the others, and has doubled."""
    busy, later = window(60, attn=2, mlp=2, embed=2, tiny=2), window(head=2)
    (change,) = diff(busy, later).regressions
    assert (change.module, change.before_ms, change.after_ms) == ("head", pytest.approx(12), 24)
    assert logged(reviews([busy, later, later]))[-1] == pytest.approx(100)


@pytest.mark.parametrize(("limit_pct", "is_over"), [(90, True), (110, False)])
def test_waits_put_no_increase_over_a_limit(tmp_path, limit_pct, is_over):
    """The head has doubled to 24 ms, and also holds all 30 ms of waits."""
    calm, later = window(), window(30, head=4.5)
    monitor = Monitor(10, (), [Alert("*", increase_pct=limit_pct, action="stop")], None)
    assert reviews([*[calm] * 3, later, later], monitor)[-1].stop == is_over
    paths = [tmp_path / "before.json", tmp_path / "after.json"]
    for path, profile in zip(paths, (calm, later), strict=True):
        path.write_bytes(msgspec.json.encode(profile))
    assert main(["diff", *map(str, paths), "--fail-above", f"{limit_pct}%"]) == is_over


def test_the_calmest_window_takes_a_disturbed_baselines_place():
    windows = [window(60, head=6), window(7), window(60, head=6), *[window(7, head=3)] * 2]
    assert [len(each.events) for each in reviews(windows)] == [0, 0, 0, 0, 1]


def test_a_disturbed_window_neither_confirms_nor_clears_a_suspect():
    found = reviews([*[window()] * 3, window(head=2), window(20, head=2), window(20), window(head=2)])
    assert [len(each.events) for each in found] == [0, 0, 0, 0, 0, 0, 1]


def test_a_disturbed_baseline_that_was_given_is_not_used():
    with pytest.warns(UserWarning, match="baseline was recorded on a busy machine"):
        found = reviews([window(), window()], baseline=window(20, head=0.3))
    assert logged(found) == [None, 0]


def test_a_disturbed_baseline_from_a_checkpoint_makes_way():
    monitor = Monitor(10, (), [Alert("*", increase_pct=20)], None)
    monitor.review(window())
    state = monitor.state_dict()
    state["baseline"] = [text.replace('"queued_ms":0.0', '"queued_ms":20.0') for text in state["baseline"]]
    monitor.load_state_dict(state)
    assert logged(reviews([window(), window()], monitor)) == [None, 0]


@pytest.mark.parametrize(
    ("busy_side", "head", "verdict"),
    [
        ("before", 1, "inconclusive"),
        ("before", 1.6, "inconclusive"),
        ("before", 1.8, "slower"),
        ("after", 1, "inconclusive"),
        ("after", 2.4, "inconclusive"),
        ("after", 2.6, "slower"),
    ],
)
def test_diff_counts_only_what_the_waits_cannot_explain(head, verdict, busy_side):
    """The head takes 12 ms, which a shared core can make 19.2, and 29.2 with the later side's waits."""
    result = diff(window(10 * (busy_side == "before")), window(10 * (busy_side == "after"), head=head))
    assert result.verdict == verdict
    assert result.doubts[0].startswith(f"The machine was busy {busy_side}")


@pytest.mark.parametrize("base", [BASE, TWO_MODULES], ids=["many modules", "two modules"])
def test_a_slow_spell_that_shows_no_waits_raises_no_alert(base):
    """Modules lose unevenly, the typical one a half."""
    for seed in range(6):
        draw = random.Random(seed)
        in_spell = {part: 1.5 ** draw.uniform(0.8, 1.2) for part in ("attn", "mlp", "head", "embed", "tiny")}
        windows = [
            made([jittered(at_length(100, base, **factors), draw, 0.03) for _ in range(9)], "cpu")
            for factors in [{}] * 3 + [in_spell] * 5
        ]
        assert not any(each.events for each in reviews(windows)), seed
        assert diff(windows[0], windows[-1]).verdict == "inconclusive", seed


def in_spell(pace, head, draw):
    """The head takes `head` times as long, and the other modules `pace` times."""
    steps = [jittered(at_length(100, head=head / pace), draw, 0.03, pace) for _ in range(9)]
    return made(steps, "cpu")


@pytest.mark.parametrize(("slowdown", "named"), [(1, []), (1.5, ["head"])])
def test_a_spell_in_the_baseline_says_little_of_the_next(slowdown, named):
    """The head loses less than the others in the first spell, and more in the second."""
    for seed in range(4):
        draw = random.Random(seed)
        baseline = [in_spell(1.6, 1.4, draw), in_spell(1, 1, draw), in_spell(1, 1, draw)]
        later = [in_spell(1.45, 1.7 * slowdown, draw) for _ in range(5)]
        found = reviews([*baseline, *later])
        assert [event.module for each in found for _, event in each.events] == named, seed


@pytest.mark.parametrize("cause", ["first step", "one-off call"])
def test_start_up_work_is_seen_before_there_are_findings(cause):
    usual = window(device="cuda")
    cold = made([BASE | {"head": (400, 8)}, BASE, BASE])
    if cause == "one-off call":
        cold = replace(usual, start_ups=(StartUp(module="head", op="cudaMalloc", duration_ms=100),))
    assert not cold.findings
    assert logged(reviews([cold, usual, cold, usual])) == [None, None, None, 0]


@pytest.mark.parametrize(("waits_ms", "own_ms", "is_found"), [(0, 1, True), (16, 1, False), (16, 20, True)])
def test_a_block_that_always_waited_for_a_core_is_no_outlier(waits_ms, own_ms, is_found):
    """Something adds 4 ms to the first block in every step, and to each of the others in one."""
    steps = [
        {f"layers.{n}": ((own_ms if n == 0 else 1) + (4 if n in (0, step + 1) else 0), 0) for n in range(4)}
        for step in range(3)
    ]
    profile = made(steps, "cpu", loads=[load_of(waits_ms)] * 3)
    profile = replace(profile, modules=tuple(replace(row, parameters=8) for row in profile.modules))
    assert ("outlier-instance" in [each.code for each in with_findings(profile).findings]) == is_found


# The median module loses 8% and the head a third, and no two lose the same.
MILD_SPELL = (1.12, 0.97, 1.2, 1.08, 1.0, 1.18, 1.24, 1.03, 1.33, 1.05, 1.1)
IN_MILD_SPELL = {
    name: (forward * factor, backward * factor)
    for (name, (forward, backward)), factor in zip(BASE.items(), MILD_SPELL, strict=True)
}


def noisy(draw, base=BASE, **factors):
    return made([jittered(at_length(100, base, **factors), draw, 0.03) for _ in range(9)], "cpu")


def named_in(windows):
    """By the number of the window."""
    found = enumerate(reviews(windows))
    return {number: [event.module for _, event in each.events] for number, each in found if each.events}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("slow_windows", "named"), [(2, {}), (4, {6: ["head"]})], ids=["ends", "lasts"])
def test_a_slowdown_of_one_module_counts_once_it_has_lasted(slow_windows, named, seed):
    draw = random.Random(seed)
    heads = [1] * 4 + [1.4] * slow_windows + [1] * 2
    assert named_in([noisy(draw, head=head) for head in heads]) == named


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("slowdown", "named"), [(1, []), (1.4, ["head"])])
def test_a_mild_spell_may_cost_one_module_far_more_than_the_others(slowdown, named, seed):
    draw = random.Random(seed)
    baseline = [noisy(draw) for _ in range(4)]
    later = [noisy(draw, IN_MILD_SPELL, head=slowdown) for _ in range(5)]
    assert [module for modules in named_in([*baseline, *later]).values() for module in modules] == named


def test_modules_that_change_together_do_not_hide_each_other():
    draw = random.Random(0)
    windows = [noisy(draw, attn=factor, head=factor) for factor in [1] * 4 + [1.3] * 3]
    assert sorted(named_in(windows)[6]) == ["head", "layers.N.attn"]
