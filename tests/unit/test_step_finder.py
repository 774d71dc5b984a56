"""Where `lt-modprof run` ends a loop's steps. In a pattern, f is a fetch, b a backward pass, and a capital
an optimizer's step. A small x is one of X's that GradScaler skips."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lt_modprof.integrations.launch import step_finder
from lt_modprof.integrations.launch.step_finder import BACKWARD, FETCH, SkippedUpdate, StepEnd, StepFinder


def split(events):
    """The steps, each ending in "!" if it was irregular, and the finder."""
    finder, steps = StepFinder(has_fetched=events.startswith("f")), [""]
    for event in events:
        steps[-1] += event
        end = finder.hear({"f": FETCH, "b": BACKWARD, "x": SkippedUpdate("X")}.get(event, event))
        if end is not None:
            steps[-1] += "!" * (end is StepEnd.IRREGULAR)
            steps.append("")
    return steps[:-1], finder


@pytest.mark.parametrize(
    ("steps", "cycle"),
    [
        ("bX", 1),
        ("fbX", 1),
        ("bfX", 1),  # it prefetches
        ("b", 1),  # it updates its weights by hand
        ("X", 1),  # LBFGS, or autograd.grad
        ("fbXY", 1),
        ("fbbX", 1),  # two losses
        ("b b b bX", 4),
        ("fb fb fbXY", 3),
        ("bDbG", 1),
        ("fbbDbG", 1),
        ("bbDbG", 1),
        ("fbGbD", 1),
        ("fbD fbD fbD fbD fbDbG", 1),  # a critic
    ],
)
def test_each_loop_is_split_into_its_batches(steps, cycle):
    steps = steps.split()
    found, finder = split("".join(steps) * 8)
    assert found[-3 * len(steps) :] == steps * 3
    assert finder.period.length == cycle


@given(st.integers(1, 40), st.sampled_from(["b", "fb"]), st.sampled_from(["X", "XY"]))
def test_accumulation_is_right_from_the_second_cycle_on(cycle, batch, optimizers):
    found, finder = split((batch * cycle + optimizers) * 3)
    assert len(found) == 3 * cycle and finder.period.length == cycle
    assert found[-cycle:] == [batch] * (cycle - 1) + [batch + optimizers]


def test_a_skipped_step_is_irregular_and_changes_no_cycle():
    found, finder = split("bbX" * 3 + "bbx" + "bbX")
    assert (found[-4:], finder.period.length) == (["b", "bx!", "b", "bX"], 2)


def test_an_epochs_short_last_cycle_changes_no_cycle():
    found, finder = split(("fbfbfbX" * 3 + "fbX") * 3 + "fbfbfbX" * 2)
    assert (len(found), found[-3:], finder.period.length) == (36, ["fb", "fb", "fbX"], 3)


def test_a_longer_cycle_is_learned():
    found, finder = split("bX" * 5 + "bbbX" * 5)
    assert (found[-3:], finder.period.length) == (["b", "b", "bX"], 3)


def test_an_optimizer_that_takes_over_is_no_second_model():
    found, finder = split("bbX" * 5 + "bbY" * 6)
    assert (found[-4:], finder.period.length) == (["b", "bY"] * 2, 2)


@pytest.mark.parametrize(
    "steps", ["fbbX", "ffbbX", "fbbbXY", "f" + "b" * 9 + "X", "fbbDbG", "bbDbG", "fb fbX", "fb fb fb fbX"]
)
def test_no_step_that_a_first_window_can_hold_is_wrong_and_passes_for_regular(steps):
    found, _ = split("".join(steps.split()) * 12)
    assert {step for step in found[3:] if "!" not in step} == set(steps.split())


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["bX", "fbX", "bfX", "fbXY", "bDbG", "bbX", "fbx", "b", "X"]), st.integers(1, 70)
        ),
        max_size=5,
    )
)
def test_a_loop_that_has_settled_is_split_as_the_rules_would(stretches):
    events = "".join(step * count for step, count in stretches)
    steps, finder = split(events)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_finder._StepRules, "is_at_rest", False)
        by_the_rules, asked = split(events)
    assert (steps, vars(finder.period)) == (by_the_rules, vars(asked.period))
