"""Means over ranks that hold different modules."""

import random

import pytest
from builder import TraceBuilder, module_tree, training_trace
from msgspec.structs import replace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.merging import RankSum, merge
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.text import report, summary


def rank(folder, number, times, wait=0.0, world_size=2, uncalled=(), kind="Layer", stage=None):
    trace = training_trace([times] * 2, communication=wait)
    infos = [replace(info, type=kind) if info.name else info for info in module_tree([*times, *uncalled])]
    run = {} if stage is None else {"pipeline_stages": (stage,), "pipeline_length": world_size}
    trace.describe(infos, rank=number, world_size=world_size, **run)
    return trace.load(folder)


def times(profile):
    return {row.name: round(row.times.self_ms, 2) for row in profile.modules if row.name and row.calls}


@pytest.mark.parametrize("stages", [(0, 1), (None, None)], ids=["torch's", "by hand"])
def test_a_layer_is_averaged_over_the_ranks_that_have_it(tmp_path, stages):
    first = rank(tmp_path, 0, {"embed": (5, 10)}, wait=130, stage=stages[0])
    last = rank(tmp_path, 1, {"head": (45, 100)}, stage=stages[1])
    merged = with_findings(merge([first, last]))
    assert times(merged) == {"embed": 15, "head": 145}
    assert [row.calls for row in merged.modules] == [1, 1, 1]
    (finding,) = merged.findings
    assert (finding.code, finding.module, finding.up_to) == ("straggler", "head", True)
    assert finding.cost_ms == pytest.approx(65, abs=0.01)
    text = " ".join(summary(merged, 10).split())
    assert text.startswith("The step is bound by the pipeline's slowest stage (rank 1):")
    assert "145.000 50.0% 145.000 on 1" in text
    assert "(not on all ranks) -25.000 -55.000 -80.000 --" in text
    assert "145 ms (rank 1), 1.81 times the mean, and the quickest for 15 ms (rank 0)" in text
    view = report_view(merged)
    assert [line.is_slow for line in view.ranks] == [False, True]
    assert view.folded[0].times["cuda"].area.all == pytest.approx(80)


def test_even_stages_get_no_advice(tmp_path):
    ranks = [rank(tmp_path, each, {f"layers.{each}": (10, 20)}, wait=30, stage=each) for each in (0, 1)]
    assert with_findings(merge(ranks)).findings == ()


def test_one_stage_alone_says_so_and_promises_nothing_for_its_wait(tmp_path):
    alone = rank(tmp_path, 0, {"embed": (5, 10)}, wait=130, stage=0)
    assert alone.findings == ()
    assert "bound by the rest of the pipeline:" in report(alone)
    assert "Of the pipeline's 2 stages, this is only stage 0." in report(alone)


@pytest.mark.parametrize(
    ("work", "waits", "recorded", "cause"),
    [
        ((10, 70), (62, 2), (0, 1), "the slowest rank (1)"),
        ((10, 10), (60, 60), (0, 1), "communication"),
        ((10, 70), (62, 2), (0,), "communication, or by a slower rank"),
    ],
)
def test_the_headline_does_not_blame_the_network_for_a_late_rank(tmp_path, work, waits, recorded, cause):
    ranks = [rank(tmp_path, each, {"layer": (work[each], 1)}, wait=waits[each]) for each in recorded]
    assert f"The step is bound by {cause}:" in report(with_findings(merge(ranks)))


def test_an_expert_that_got_no_tokens_on_a_rank_counts_as_0_there(tmp_path):
    merged = merge(
        [
            rank(tmp_path, 0, {"gate": (1, 1), "expert": (4, 6)}),
            rank(tmp_path, 1, {"gate": (1, 1)}, uncalled=["expert"]),
        ]
    )
    assert times(merged) == {"gate": 2, "expert": 5}
    assert "Pipeline" not in report(merged)


def test_a_stage_that_built_the_whole_model_has_only_what_it_runs(tmp_path):
    ranks = [rank(tmp_path, n, {name: (4, 6)}, uncalled="ab", stage=n) for n, name in enumerate("ab")]
    assert times(merge(ranks)) == {"a": 10, "b": 10}


def test_stages_that_each_count_from_0_keep_their_layers_apart(tmp_path):
    ranks = [
        rank(tmp_path, n, {"net.0.fc": (ms, 0), "net.norm": (1, 0)}, stage=n) for n, ms in enumerate((5, 9))
    ]
    merged = merge(ranks)
    assert times(merged) == {
        "net.0-stage0.fc": 5,
        "net.0-stage1.fc": 9,
        "net.norm-stage0": 1,
        "net.norm-stage1": 1,
    }
    assert {op.module: op.ms for op in merged.operators if op.ms} == times(merged)


def test_modules_of_different_classes_are_never_averaged_or_folded(tmp_path):
    ranks = [
        rank(tmp_path, n, {"0": (ms, 0), "1": (ms, 0)}, kind=kind)
        for n, (kind, ms) in enumerate({"Linear": 2, "Conv2d": 8}.items())
    ]
    folded = {row.name: (row.type, row.times.self_ms) for row in fold(merge(ranks).modules) if row.name}
    assert folded == {"N-Linear": ("Linear", 4), "N-Conv2d": ("Conv2d", 16)}


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_merging_gives_each_stages_mean_and_keeps_the_sum_rule(tmp_path, seed):
    generator = random.Random(seed)
    length, copies, renumbers = generator.randint(2, 4), generator.randint(1, 3), seed % 2
    ranks, expected = [], {}
    for number in range(length * copies):
        stage = number % length
        own = {f"layers.{i + 2 * stage * (1 - renumbers)}": (generator.randint(1, 50), 0) for i in range(2)}
        ranks.append(rank(tmp_path, number, own, world_size=length * copies, stage=stage))
        for name, (ms, _) in own.items():
            name += f"-stage{stage}" if renumbers else ""
            expected[name] = expected.get(name, 0) + ms / copies
    sums = list(map(RankSum.of, ranks))
    while len(sums) > 1:
        generator.shuffle(sums)
        sums.append(RankSum.of_all([sums.pop(), sums.pop()]))
    merged = sums[0].mean()
    assert times(merged) == pytest.approx(expected, abs=0.01)
    for rows in (merged.modules, fold(merged.modules)):
        assert sum(row.mean_rank_ms for row in rows) == pytest.approx(merged.phases.total_ms)


def test_gloos_transfers_cost_only_their_waits(tmp_path):
    """Each range begins in its call, and ends when `wait()` returns."""
    trace = TraceBuilder()
    trace.op("c10d::send", 0, 1)
    trace.range("gloo:send", 0.5, 30)
    trace.module("a", 2, 10)
    trace.op("aten::sum", 11, 20)
    trace.range("Backward 0", 31, 80)
    trace.op("c10d::recv_", 32, 33)
    trace.range("gloo:recv", 32.5, 73)
    trace.step(0, 80)
    trace.describe(module_tree(["a"]))
    phases = trace.load(tmp_path).phases
    assert (phases.communication_ms, phases.forward_ms) == (1 + 10 + 1 + 40, 8 + 9)
