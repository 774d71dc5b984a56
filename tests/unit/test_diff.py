"""Comparisons, on built traces with seeded noise."""

import json
from itertools import pairwise

import pytest
from builder import training_trace
from built_windows import BASE, window
from msgspec.structs import replace
from recorded import recorded_profile

from lt_modprof import diff
from lt_modprof.cli import main
from lt_modprof.schema import Clock


def named(tmp_path, before, after):
    return [
        str(change)
        for change in diff(before.load(tmp_path), after.load(tmp_path)).regressions
        if change.module is not None
    ]


def test_equal_blocks_are_named_together(tmp_path):
    assert named(tmp_path, window(), window(backward={"attn": 1.38})) == [
        "layers.N.attn backward is up 38% (12 to 16.6 ms)"
    ]


def test_one_block_is_named_alone(tmp_path):
    assert named(tmp_path, window(), window(forward={"2.mlp": 2})) == [
        "layers.2.mlp forward is up 100% (3 to 6 ms)"
    ]


def test_both_phases_are_named_together(tmp_path):
    after = window({"head": 2}, {"head": 1.5})
    assert named(tmp_path, window(), after) == ["head is up 67% (12 to 20 ms)"]


def test_a_slowdown_spread_over_small_children_names_their_parent(tmp_path):
    base = BASE | {f"extra.part{i}": (0.2, 0.2) for i in range(20)}
    after = window({f"part{i}": 1.5 for i in range(20)}, base=base)
    assert named(tmp_path, window(base=base), after) == ["extra forward is up 50% (4 to 6 ms)"]


def test_too_small_to_matter(tmp_path):
    assert named(tmp_path, window(), window({"tiny": 3})) == []


def test_one_slow_step_is_no_regression(tmp_path):
    after = training_trace([BASE, BASE | {"head": (40, 80)}, BASE])
    assert not diff(window().load(tmp_path), after.load(tmp_path)).regressions


def test_everything_slower_on_a_steady_machine_is_a_regression(tmp_path):
    result = diff(window().load(tmp_path), window(pace=1.2).load(tmp_path))
    assert {"step wall time", "layers.N.mlp", "head"} <= {change.subject for change in result.regressions}


def test_hundreds_of_noisy_modules(tmp_path):
    base = {f"m{i}": (1, 1) for i in range(300)} | {"big": (12, 24)}
    windows = [window(base=base, noise=0.02, seed=seed).load(tmp_path) for seed in range(12)]
    assert not [change for a, b in pairwise(windows) for change in diff(a, b).regressions]
    slower = window({"big": 1.25}, {"big": 1.25}, base, noise=0.02, seed=99).load(tmp_path)
    assert {diff(each, slower).regressions[0].module for each in windows} == {"big"}


def test_the_optimizer_is_compared_under_gradient_accumulation(tmp_path):
    def accumulating(ms):
        profile = window().load(tmp_path)
        last = replace(profile.step_rows[2], phases=replace(profile.step_rows[2].phases, optimizer_ms=ms))
        return replace(profile, step_rows=(*profile.step_rows[:2], last))

    assert [str(c) for c in diff(accumulating(9), accumulating(18)).regressions] == [
        "step optimizer time is up 100% (3 to 6 ms)"
    ]


def test_wall_time_comes_from_the_clocks_only_if_both_have_one(tmp_path):
    plain = window().load(tmp_path)
    quick, slow = (replace(plain, clock=Clock(steps=50, wall_ms=ms)) for ms in (40, 60))
    assert [str(change) for change in diff(quick, slow).regressions] == [
        "step wall time is up 50% (40 to 60 ms)"
    ]
    assert not diff(quick, plain).regressions


def test_added_removed_operators_and_caveats(tmp_path):
    before = window(gpu_in_use=True, torch_version="2.6", batch_shape="[8]").load(tmp_path)
    base = {name: times for name, times in BASE.items() if name != "embed"} | {"adapter": (1, 0)}
    after = window(backward={"head": 2}, base=base, torch_version="2.7", batch_shape="[16]").load(tmp_path)
    result = diff(
        replace(before, run=replace(before.run, gpu="V100")),
        replace(after, run=replace(after.run, gpu="A100")),
    )
    assert (result.added, result.removed) == (("adapter",), ("embed",))
    assert [(row.name, row.change_ms) for row in result.modules[:3]] == [
        ("head", 8),
        ("embed", -2),
        ("adapter", 1),
    ]
    assert [(op.name, op.before_ms, op.after_ms) for op in result.modules[0].operators] == [
        ("MmBackward0", 8, 16)
    ]
    for fragment in (
        "V100 before, A100 after",
        "2.6 before, 2.7 after",
        "[8] before, [16] after",
        "mostly in MmBackward0",
        "Added: adapter",
    ):
        assert fragment in str(result)


def test_a_real_trace_equals_itself():
    result = diff(recorded_profile("mi300_resnet_ckpt"), recorded_profile("mi300_resnet_ckpt"))
    assert not result.regressions
    assert str(result).startswith("No significant slowdown.")


@pytest.mark.parametrize(
    ("flags", "status"), [(["--fail-above", "10%"], 1), (["--fail-above", "40"], 0), ([], 0)]
)
def test_exit_status(tmp_path, capsys, flags, status):
    before = window().save(tmp_path / "run/host_1.1.pt.trace.json").parent
    window(backward={"head": 1.3}).load(tmp_path).save(tmp_path / "saved.json")
    assert main(["diff", str(before), str(tmp_path / "saved.json"), "--format", "json", *flags]) == status
    assert json.loads(capsys.readouterr().out)["regressions"][0]["module"] == "head"
    assert main(["diff", str(tmp_path / "saved.json"), str(before), *flags]) == 0


def test_cpu_time_is_not_compared_with_cuda_time(tmp_path, capsys):
    assert (
        main(["diff", str(window().save(tmp_path / "a")), str(window(gpu=False).save(tmp_path / "b"))]) == 2
    )
    assert "cannot compare CUDA time with CPU time" in capsys.readouterr().err


def test_a_module_that_runs_in_some_steps_only(tmp_path):
    def rarely(ms):
        return training_trace([BASE, BASE | {"critic": (ms, 0)}, BASE])

    assert named(tmp_path, rarely(30), rarely(90)) == ["critic forward is up 200% (10 to 30 ms)"]


@pytest.mark.parametrize(("gpu", "pace", "fails"), [(True, 1.3, True), (False, 2, True), (False, 1.3, False)])
def test_everything_slower_on_an_unsteady_machine(tmp_path, gpu, pace, fails):
    def unsteady(factor):
        steps = [
            {name: (f * factor * step, b * factor * step) for name, (f, b) in BASE.items()}
            for step in (0.9, 1, 1.1)
        ]
        return training_trace(steps, gpu=gpu).load(tmp_path)

    result = diff(unsteady(1), unsteady(pace))
    assert bool(result.regressions) == fails
    assert fails or "All modules are 30% slower alike" in result.caveats[0]


def test_caveats_for_recording_options_and_unrelated_models(tmp_path):
    other = window(base={"x": (1, 1)}, gpu=False)
    other.header["with_stack"] = 1
    first, second = diff(window(gpu=False).load(tmp_path), other.load(tmp_path)).caveats
    assert "none before, with_stack after" in first
    assert "on one side only" in second
