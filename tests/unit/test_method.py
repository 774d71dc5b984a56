"""Pins the statistics. The figures here follow from its constants: after changing one, measure the error
rates again (`make bench-alerts`) before changing these."""

import random

import numpy as np
import pytest
from built_windows import BASE, at_length, jittered, made
from scipy import stats

from lt_modprof import Alert
from lt_modprof.profiles.schema import Clock
from lt_modprof.recording.monitor import Monitor
from lt_modprof.regression import ancova
from lt_modprof.regression.ancova import Design, Fit, Noise
from lt_modprof.regression.comparison import Comparison
from lt_modprof.regression.evidence import Evidence


def test_without_floors_it_is_students_t_test(monkeypatch):
    monkeypatch.setattr(ancova, "SHARED_FREEDOM", 0)
    logs = np.random.default_rng(0).normal([0] * 5 + [0.05] * 7, 0.04)
    fit = Fit(np.exp(logs)[None], Design(np.repeat([0, 1], [5, 7]), np.ones(12), Noise(0, 0, 0)))
    assert fit.p_values()[0] == pytest.approx(
        stats.ttest_ind(logs[5:], logs[:5], alternative="greater").pvalue
    )


@pytest.mark.parametrize(
    ("slow", "left_out"),
    [([0.42], 0), ([0.47], 1), ([-0.42], 0), ([-5.0], 1), ([1.0] * 5, 4)],
    ids=["within three deviations", "beyond them", "a little quick", "nearly no time", "one step in four"],
)
def test_outliers_are_left_out_of_the_test(slow, left_out):
    usual = [-0.1, 0.1] * 20 + [0.0]
    later = [*slow, *[0.0] * (16 - len(slow))]
    design = Design(np.repeat([0, 1], [len(usual), 16]), np.ones(len(usual) + 16), Noise(0.01, 0, 0))
    shift = Fit(np.exp([usual + later]), design).shift[0]
    assert shift == pytest.approx(np.mean(later[left_out:]), abs=1e-6)


@pytest.mark.parametrize(("steps", "is_new"), [(5, False), (6, True)])
def test_new_time_must_come_in_most_steps(steps, is_new):
    after = made([BASE | {"adapter": (2, 4)}] * steps + [BASE] * (8 - steps))
    slower = Comparison([made([BASE] * 8)], after).changes["slower"]
    assert any(change.module == "adapter" for change in slower) == is_new


@pytest.mark.parametrize(("steps", "wall_ms"), [(5, 70.1), (6, 80)])
def test_a_clock_of_few_steps_is_no_evidence(steps, wall_ms):
    profile = made([BASE] * 3, clock=Clock(steps=steps, wall_ms=80))
    assert Comparison([profile], profile).step[0].after_ms == pytest.approx(wall_ms)


def windows(
    factor,
    seed=0,
    device="cuda",
    earlier=1,
    steps=3,
    noise=0.0,
    between=0.0,
    spread=0.0,
    core=1.0,
    hiccups=(),
    slowed=("head",),
    base=BASE,
    sizes=True,
):
    """Some windows, and one in which the `slowed` modules take `factor` times as long.

    In that one a slow core makes all modules take `core` times as long.
    """
    generator, found = random.Random(seed), []
    for is_after in [False] * earlier + [True]:
        factors = {
            name: generator.lognormvariate(0, between) * (factor if is_after else 1) for name in slowed
        }
        lengths = [100 * generator.lognormvariate(0, spread) for _ in range(steps)]
        pace = core if is_after else 1
        times = [jittered(at_length(n, base, **factors), generator, noise, pace) for n in lengths]
        for each, hiccup in zip(times, hiccups if len(found) == 0 else (), strict=False):
            each["head"] = tuple(ms * hiccup for ms in each["head"])
        found.append(made(times, device, lengths if sizes else [None] * steps))
    return found[:-1], found[-1]


def least_pct(is_found, **options):
    """The smallest slowdown that is found."""
    low, high = 1.0, 5.096
    while high - low > 0.0015:
        middle = (low + high) / 2
        low, high = (low, middle) if is_found(Comparison(*windows(middle, **options))) else (middle, high)
    return round(100 * (high - 1), 1)


def is_significant(comparison):
    return any(change.module is not None for change in comparison.changes["slower"])


CPU = {"device": "cpu"}
ALL = ("attn", "mlp", "head", "embed", "tiny")
MOST = {"slowed": ALL, **CPU}
PINNED = {
    "a steady GPU": ({}, 9.2),
    "a noisy GPU": ({"noise": 0.05}, 4.5),
    "a long baseline": ({"earlier": 8, "steps": 9}, 5.0),
    "a small share of the step": ({"slowed": ("embed",)}, 26.3),
    "a tiny model": ({"base": {"head": (0.01, 0.02)}}, 33.4),
    "one step": ({"steps": 1}, 26.4),
    "one step on a CPU": ({"steps": 1, **CPU}, 189.9),
    "windows that differ": ({"earlier": 5, "between": 0.05}, 33.1),
    "lengths that vary": ({"spread": 0.3, "slowed": ("attn",), "seed": 2}, 10.9),
    "hiccups": ({"steps": 16, "hiccups": (3, 1.35, 1.33), "earlier": 3}, 8.6),
    "a hiccup among noise": ({"steps": 8, "hiccups": (1.75,), "noise": 0.12}, 19.9),
    "a small hiccup": ({"hiccups": (1.28,)}, 14.9),
    "a steady CPU": (CPU, 22.3),
    "a slower core": ({"core": 1.3, **CPU}, 57.9),
    "a quicker core": ({"core": 1 / 1.3, **CPU}, 38.2),
    "two modules on a CPU": ({"base": {"head": (4, 8), "mlp": (4, 8)}, **CPU}, 41.9),
    "three modules on a CPU": ({"base": {"head": (4, 8), "mlp": (4, 8), "attn": (4, 8)}, **CPU}, 18.5),
    "all modules on a GPU, with no sizes": ({"slowed": ALL, "sizes": False, "earlier": 8, "steps": 9}, 5.1),
    "all modules": (MOST, 105.8),
    "a block that holds the median": ({"slowed": ("mlp",), "noise": 0.05, "steps": 9, **CPU}, 27.0),
    "all modules on a slower core": ({"core": 1.3, **MOST}, 58.3),
}


@pytest.mark.parametrize("case", PINNED)
def test_the_least_significant_slowdown(case):
    options, pct = PINNED[case]
    assert least_pct(is_significant, **options) == pytest.approx(pct, abs=0.11)


def test_the_least_slowdown_that_is_remarked_on():
    def is_head(changes):
        return any(change.module == "head" for change in changes)

    found = [
        least_pct(lambda each: is_head(each.suspects), **CPU),
        least_pct(lambda each: is_head(each.changes["unclear"] + each.changes["slower"]), **CPU),
        least_pct(lambda each: each.conditions.unsettled or is_significant(each), **MOST),
        least_pct(lambda each: each.conditions.may_all_be_slower or is_significant(each), **MOST),
    ]
    assert found == pytest.approx([7.1, 10.0, 10.1, 20.6], abs=0.11)


@pytest.mark.parametrize(
    ("device", "noise", "between", "missed"), [("cuda", 0.03, 0.01, []), ("cpu", 0.05, 0.02, [])]
)
def test_seeded_runs_with_lengths_that_vary(device, noise, between, missed):
    """No alert in 12 unchanged windows, and then one for a quarter more in a module, within two."""
    options = {"device": device, "noise": noise, "between": between, "spread": 0.5, "slowed": ("attn",)}
    named = set()
    for seed in range(8):
        monitor = Monitor(10, (), [Alert("*", increase_pct=20)], None)
        for epoch in range(14):
            factor = 1.25 if epoch >= 12 else 1
            reviews = [monitor.review(windows(factor, f"{seed} {epoch}", **options)[1])]
            while monitor.wants_confirmation:
                longer = windows(factor, f"{seed} {epoch} {len(reviews)}", steps=9, **options)[1]
                reviews.append(monitor.review(longer, is_confirming=True))
            for _, event in (pair for review in reviews for pair in review.events):
                assert epoch >= 12
                assert event.module.endswith(".attn")
                if event.module == "layers.N.attn":
                    named.add(seed)
    assert sorted(set(range(8)) - named) == missed


def test_windows_that_are_too_weak_alone_confirm_together():
    before, after = windows(1.25, steps=1)
    assert not is_significant(Comparison(before, after))
    monitor = Monitor(10, (), [Alert("*", increase_pct=15)], before[0])
    assert [bool(monitor.review(each).events) for each in (after, after)] == [0, 1]


@pytest.mark.parametrize(("factor", "needed"), [(1.65, 2), (1.55, 3), (1.13, 3), (1.11, None)])
def test_on_a_cpu_a_third_window_is_needed_and_needs_less_significance(factor, needed):
    before, after = windows(factor, **CPU)
    monitor = Monitor(10, (), [Alert("*", increase_pct=5)], before[0])
    fired = [bool(monitor.review(each).events) for each in (*before, after, after, after)]
    assert (fired.index(True) if any(fired) else None) == needed


def test_a_window_that_is_more_like_the_baseline_counts_more():
    alike, unlike = Evidence(0.2, 0.03**2, 0.02**2), Evidence(0.3, 0.03**2, 0.04**2)
    pooled = alike.after(unlike)
    shares = np.linspace(0, 1, 1001)
    variances = (shares**2 + (1 - shares) ** 2) * 0.03**2 + (shares * 0.02 + (1 - shares) * 0.04) ** 2
    assert pooled.variance == pytest.approx(variances.min(), rel=1e-4)
    assert pooled.shift == pytest.approx(0.3 - 0.1 * shares[variances.argmin()], abs=1e-3)


def test_a_window_far_less_like_the_baseline_adds_nothing():
    alike, unlike = Evidence(0.2, 0.01**2, 0.02**2), Evidence(0.3, 0.01**2, 0.1**2)
    assert alike.after(unlike) == pytest.approx(alike._replace(windows=2))


def test_a_far_outlier_does_not_hide_a_nearer_one():
    sizes = np.array([-1.0, -0.5, 0, 0.5, 1] * 4)
    logs = sizes + np.tile([0.01, -0.01], 10)
    logs[14], logs[19] = logs[14] + 3, logs[19] + 0.3
    design = Design(np.repeat([0, 1], 10), np.ones(20), Noise(0.01, 0, 0), [ancova.Covariate(sizes, 1, 1)])
    assert Fit(np.exp(logs)[None], design).shift[0] == pytest.approx(0, abs=0.01)


def test_a_step_with_nearly_no_time_does_not_lower_the_earlier_figure():
    odd = made([BASE, BASE, BASE | {"head": (0.01, 0.01)}], "cpu")
    usual = made([BASE] * 3, "cpu")
    comparison = Comparison([usual, odd, usual], usual)
    assert comparison.self_ms["head"][:, 0].sum() == pytest.approx(12, rel=0.04)
    assert not comparison.suspects
