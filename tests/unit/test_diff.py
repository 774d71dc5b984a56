"""Comparisons, on built traces with seeded noise."""

import json
import random
import subprocess
import sys
from itertools import pairwise

import pytest
from builder import TraceBuilder, module_tree, training_trace
from built_windows import BASE, at_length, jittered, load_of, made, steady, window, with_lengths
from msgspec.structs import replace
from recorded import recorded_profile

from lt_modprof import diff
from lt_modprof.cli import main
from lt_modprof.profiles.schema import Clock, Repeat
from lt_modprof.reporters.html.diff_view import diff_view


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


def test_a_phase_that_adds_next_to_nothing_does_not_hide_the_other(tmp_path):
    after = window({"head": 51}, {"head": 1.5})
    assert named(tmp_path, window(), after) == ["head forward is up 51x (4 to 204 ms)"]


def test_a_slowdown_spread_over_small_children_names_their_parent(tmp_path):
    base = BASE | {f"extra.part{i}": (0.2, 0.2) for i in range(20)}
    after = window({f"part{i}": 1.5 for i in range(20)}, base=base)
    assert named(tmp_path, window(base=base), after) == ["extra forward is up 50% (4 to 6 ms)"]


def test_too_small_to_matter(tmp_path):
    assert named(tmp_path, window(), window({"tiny": 3})) == []


def test_one_slow_step_is_no_regression(tmp_path):
    after = training_trace([BASE, BASE | {"head": (40, 80)}, BASE])
    result = diff(window().load(tmp_path), after.load(tmp_path))
    assert (result.verdict, result.regressions) == ("inconclusive", ())
    assert "Unclear: head is up 300% (12 to 48 ms)" in str(result)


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


def test_caveats_for_recording_options_and_unrelated_models(tmp_path):
    other = window(base={"x": (1, 1)}, gpu=False)
    other.header["with_stack"] = 1
    first, second, third = diff(window(gpu=False).load(tmp_path), other.load(tmp_path)).caveats
    assert "none before, with_stack after" in first
    assert "on one side only" in second
    assert third == "A side does not record the batches' sizes or the machine's load."


def texts(changes):
    return [str(change) for change in changes if change.module is not None]


def test_longer_batches_are_no_slowdown():
    result = diff(with_lengths(60, 100, 150), with_lengths(130, 150, 170))
    assert (result.verdict, result.improvements) == ("not slower", ())
    assert result.caveats == ("Earlier times are scaled to batches of 1.45 times the size.",)
    for row in result.modules:  # flat, linear and quadratic ones
        assert row.before.self_ms == pytest.approx(row.after.self_ms, rel=0.03)


def test_a_slowdown_shows_through_shorter_batches():
    (change, *_) = diff(with_lengths(60, 100, 150), with_lengths(55, 70, 90, attn=1.3)).regressions
    assert (change.subject, change.increase_pct) == ("layers.N.attn", pytest.approx(30, abs=3))


@pytest.mark.parametrize(
    ("length", "verdict"), [(124, "not slower"), (126, "inconclusive"), (79, "inconclusive")]
)
def test_sizes_outside_those_seen_before(length, verdict):
    result = diff(steady(), with_lengths(length, length, length, attn=0.8))
    assert (result.verdict, result.regressions) == (verdict, ())
    told = f"outside those seen before (800 elements before, {8 * length:,} after)"
    assert (told in " ".join(str(result).split())) == (verdict == "inconclusive")


def test_no_size_excuses_more_than_its_square():
    assert texts(diff(steady(), with_lengths(200, 200, 200, head=3)).regressions) == [
        "head is up 470% (12 to 68.4 ms)"
    ]


def on_a_cpu(pace=1.0, seed=0, load=None, **factors):
    generator = random.Random(seed)
    steps = [jittered(at_length(100, **factors), generator, 0.02, pace * each) for each in (0.97, 1, 1.03)]
    return made(steps, "cpu", loads=[load or load_of()] * 3)


def test_all_modules_slower_than_a_slow_spell_explains(tmp_path, capsys):
    on_a_cpu().save(tmp_path / "before.json")
    on_a_cpu(2.5, seed=1).save(tmp_path / "after.json")
    assert (
        main(["diff", str(tmp_path / "before.json"), str(tmp_path / "after.json"), "--fail-above=10%"]) == 1
    )
    assert "* layers.N.mlp is up 149%" in capsys.readouterr().out


def test_all_modules_slower_where_nothing_is_known_of_the_machine(tmp_path):
    before, after = (window(pace=pace, noise=0.03, gpu=False).load(tmp_path) for pace in (1, 2.5))
    assert diff(before, after).verdict == "slower"


def test_a_slower_module_is_told_from_what_may_be_a_slower_core():
    result = diff(on_a_cpu(), on_a_cpu(1.5, seed=1))
    assert (result.verdict, result.regressions) == ("inconclusive", ())
    assert "for the pace of the median module" in result.caveats[0]
    (change, *_) = diff(on_a_cpu(), on_a_cpu(1.5, seed=1, head=3)).regressions
    assert (change.subject, change.increase_pct) == ("head", pytest.approx(200, abs=15))


def test_a_shared_change_of_unknown_cause_is_inconclusive():
    result = diff(on_a_cpu(), on_a_cpu(1.17, seed=1))
    assert result.verdict == "inconclusive"
    assert str(result).startswith("Inconclusive. All modules are 1")


@pytest.mark.parametrize(
    ("load", "verdict"),
    [
        (load_of(others_queued_ms=4), "slower"),
        (load_of(others_queued_ms=13), "inconclusive"),
        (load_of(queued_ms=13), "inconclusive"),
        (load_of(queued_ms=None, cpu_ms=65), "inconclusive"),
    ],
    ids=["a little", "other threads", "the training thread", "not Linux"],
)
def test_waits_for_a_core(load, verdict):
    result = diff(on_a_cpu(), on_a_cpu(seed=1, load=load, head=2))
    assert result.verdict == verdict
    assert ("The machine was busy after" in str(result)) == (verdict == "inconclusive")


EAGER = {"net": (0.005, 0.005), "net.a": (2, 4), "net.b": (1, 3), "loss": (1, 1)}


@pytest.mark.parametrize(
    ("ms", "slower", "faster"), [(9, [], ["down 10% (10 to 9 ms)"]), (90, ["up 799% (10 to 90 ms)"], [])]
)
def test_compiling_moves_time_to_the_parent(ms, slower, faster):
    eager, compiled = (
        made([EAGER] * 3),
        made([{"net": (ms * 0.3, ms * 0.7), "loss": (1, 1)}] * 3, compiled={"net"}),
    )
    result = diff(eager, compiled)
    assert texts(result.regressions) == [f"net is {text}" for text in slower]
    assert texts(result.improvements) == [f"net is {text}" for text in faster]
    assert "moved" in str(result) and "torch.compile differs: off before, on after" in str(result)
    back = diff(compiled, eager)
    assert [each.module for each in (*back.regressions, *back.improvements) if each.module] == ["net"]


def test_equal_blocks_that_a_compiled_region_hides_are_neither_gone_nor_new():
    hidden = made([{"layers": (18, 32), "head": (4, 8), "embed": (1, 1)}] * 3, compiled={"layers"})
    assert texts(diff(steady(), hidden).improvements) == ["layers is down 11% (56 to 50 ms)"]
    assert texts(diff(hidden, steady()).regressions) == ["layers is up 12% (50 to 56 ms)"]


def test_a_compiled_modules_estimated_children_are_not_compared_with_eager_ones():
    shifted = made([EAGER | {"net.a": (1, 2), "net.b": (2, 5)}] * 3, compiled={"net", "net.a", "net.b"})
    assert diff(made([EAGER] * 3), shifted).verdict == "not slower"


@pytest.mark.parametrize(
    "changed", [{"net": (1.005, 3.005)}, {"net.renamed": (1, 3)}], ids=["inlined", "renamed"]
)
def test_time_that_only_moved(changed):
    after = {name: times for name, times in EAGER.items() if name != "net.b"} | changed
    for pair in ((EAGER, after), (after, EAGER)):
        result = diff(*(made([each] * 3) for each in pair))
        assert (result.verdict, result.improvements) == ("not slower", ())


def test_a_new_block_is_named_and_not_its_equals():
    deeper = made([BASE | {"layers.4.attn": (2, 3), "layers.4.mlp": (3, 6)}] * 3)
    assert texts(diff(steady(), deeper).regressions) == ["layers.4 is new (0 to 14 ms)"]
    assert texts(diff(deeper, steady()).improvements) == ["layers.4 is gone (14 to 0 ms)"]


def test_time_from_nothing_fails_any_limit(tmp_path):
    made([BASE | {"embed": (1, 0)}] * 3).save(tmp_path / "frozen.json")
    steady().save(tmp_path / "thawed.json")
    paths = [str(tmp_path / name) for name in ("frozen.json", "thawed.json")]
    assert texts(diff(*paths).regressions) == ["embed backward is new (0 to 1 ms)"]
    assert main(["diff", *paths, "--fail-above", "5000"]) == 1


def test_a_module_seen_by_chance_is_not_new():
    result = diff(steady(), made([BASE, BASE | {"expert": (9, 9)}, BASE | {"expert": (9, 9)}]))
    assert (result.verdict, texts(result.unclear)) == ("inconclusive", ["expert is new (0 to 12 ms)"])


def test_checkpointing_is_named(tmp_path):
    def traced(recompute):
        trace = TraceBuilder()
        for step in range(3):
            now = step * 10
            trace.step(now, now + 6 + recompute)
            trace.module("", now, now + 2)
            trace.module("block", now, now + 2)
            trace.op("aten::mm", now, now + 2, sequence=step)
            trace.node("MmBackward0", now + 2, now + 6 + recompute, step)
            if recompute:
                trace.module("block", now + 2.5, now + 2.5 + recompute)
        trace.describe(module_tree(["block"]))
        return trace.load(tmp_path)

    text = str(diff(traced(0), traced(2)))
    assert text.startswith("* block backward is up 50% (4 to 6 ms), mostly in recomputation")
    assert "activation checkpointing differs: off before, on after" in text


def test_speed_ups_are_named_and_thousands_are_a_factor():
    text = str(diff(steady(), steady(head=50, attn=0.5)))
    assert "* head is up 50x (12 to 600 ms)" in text
    assert "Faster: layers.N.attn is down 50% (20 to 10 ms)" in text
    assert "4900" not in text
    assert texts(diff(steady(), steady(head=10.9)).regressions) == ["head is up 990% (12 to 131 ms)"]


@pytest.mark.parametrize("seed", range(12))
def test_one_before_and_after_everywhere_and_verdicts_that_agree_with_them(seed):
    generator = random.Random(seed)

    def noisy(**factors):
        lengths = [round(generator.uniform(70, 130)) for _ in range(5)]
        steps = [
            jittered(at_length(n, **factors), generator, 0.05, generator.uniform(1, 1.2)) for n in lengths
        ]
        return made(steps, "cpu", lengths)

    before, after = noisy(), noisy(head=2, attn=0.5)
    result, view = diff(before, after), diff_view(before, after)
    rows = {row.name: row for row in (*result.instances, *result.modules)}
    nodes = {node.name: node for node in (*view.instances, *view.folded)}
    assert result.regressions
    for change in (*result.regressions, *result.improvements, *result.unclear):
        assert (change.increase_ms < 0) == (change in result.improvements) and abs(change.increase_pct) >= 5
        if change.module is not None:
            field = {"all": "total_ms"}.get(change.quantity, f"{change.quantity}_ms")
            field = field if change.with_children else f"self_{field}".replace("total_", "")
            row = rows[change.module]
            shown = (getattr(row.before, field), getattr(row.after, field))
            assert (change.before_ms, change.after_ms) == pytest.approx(shown, abs=1e-4)
    for name, row in rows.items():
        shown = [nodes[name].times[side].own.all for side in ("before", "after")]
        assert shown == pytest.approx([row.before.self_ms, row.after.self_ms], rel=1e-3)
    logged = after.metrics()["modprof/cpu_ms/head"]
    assert rows["head"].after.self_ms == pytest.approx(logged)


def gan(first, steps, generator_ms=100, weights=None):
    repeat = Repeat(period=5, steps=(4,), extra_ms=generator_ms)
    times = [BASE | {"generator": (generator_ms * repeat.comes_in(first + n), 0)} for n in range(steps)]
    return made(times, step=first, weights=weights, repeat=repeat)


def test_periodic_work_is_compared_with_its_like():
    assert texts(diff(gan(5, 5), gan(12, 5, 130)).regressions) == [
        "generator forward is up 30% (20 to 26 ms)"
    ]
    assert diff(gan(5, 5), gan(7, 3, weights=[0.4, 0.4, 0.2])).verdict == "not slower"
    assert texts(diff(steady(), gan(5, 5)).regressions) == ["generator forward is new (0 to 20 ms)"]


@pytest.mark.parametrize("first", [5, 7], ids=["none of it", "too much"])
def test_periodic_work_that_a_window_covered_unevenly_is_left_out(first):
    result = diff(gan(first, 3), gan(5, 5))
    assert (result.verdict, result.improvements) == ("not slower", ())
    assert "Steps with periodic work are left out" in result.caveats[0]


def test_scipy_is_loaded_only_when_there_is_something_to_test(tmp_path):
    steady().save(tmp_path / "same.json")
    code = (
        "import sys, lt_modprof.cli, lt_modprof.recording.monitor; print('numpy' in sys.modules)\n"
        "lt_modprof.diff(sys.argv[1], sys.argv[1]); print('scipy' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "same.json"], text=True)
    assert output.split() == ["False", "False"]


def test_lost_kernels_are_neither_a_slowdown_nor_a_speed_up():
    lost = steady(head=0.5)
    lost = replace(lost, totals=replace(lost.totals, partial_steps=3.0))
    for side, result in (("before", diff(lost, steady())), ("after", diff(steady(), lost))):
        assert (result.verdict, result.regressions, result.improvements) == ("inconclusive", (), ())
        assert result.doubts == (f"The window {side} lost some of the GPU's records.",)
    assert diff(lost, steady(head=2)).verdict == "inconclusive"
    assert diff(steady(head=0.25), lost).verdict == "slower"  # by that much at least


def test_long_operator_names_do_not_widen_the_table(tmp_path):
    def with_operators(profile):
        long = [replace(op, name=f"{op.name}_{'scaled_dot_product_' * 4}") for op in profile.operators]
        return replace(profile, operators=tuple(long))

    before, after = (
        with_operators(each.load(tmp_path)) for each in (window(), window({"head": 2}, {"head": 2}))
    )
    (row,) = (line for line in str(diff(before, after)).splitlines() if line.startswith("head"))
    assert len(row) <= 100
    assert row.endswith("product_ +8.000")
