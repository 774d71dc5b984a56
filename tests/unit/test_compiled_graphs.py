"""The modules inside compiled graphs, on traces with explicit times."""

import pytest
from builder import AUTOGRAD, TraceBuilder, module_tree
from msgspec.structs import replace
from recorded import recorded_profile

from lt_modprof import load
from lt_modprof.analysis.findings import with_findings
from lt_modprof.errors import InputError
from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.merging import merge
from lt_modprof.profiles.schema import Recompile, Recompiles
from lt_modprof.reporters.text import module_report, operator_report
from lt_modprof.trace import names
from lt_modprof.trace.graphs import CompiledCode, Graph, GraphRoot, Member, RootCandidate, Share, Site

BLOCKS = ("net.0", "net.1")
MLP, FC, ACT, OUT = range(4)
PATHS = ("mlp", "mlp.fc", "mlp.act", "out")


def site(name, *shares, recomputed=False):
    return Site("call", name, tuple(Share(member, recomputed, weight) for member, weight in shares))


FORWARD = Graph(
    structure="block",
    members=(Member(None), Member(MLP), Member(MLP), Member(None)),
    roots=(
        GraphRoot((0, 1, 2, 3), tuple(RootCandidate(b, tuple(f"{b}.{p}" for p in PATHS)) for b in BLOCKS)),
    ),
    sites=(site("aten::mm", (FC, 1)), site("triton_both", (FC, 1), (ACT, 3)), site("aten::mm", (OUT, 1))),
)
BACKWARD = Graph(
    structure="block",
    backward=True,
    sites=(site("aten::mm", (FC, 1), recomputed=True), site("aten::mm", (OUT, 1)), site("triton_unknown")),
)


def training(how, graphs=(FORWARD, BACKWARD), blocks=BLOCKS, anchors=BLOCKS, replayed=None, **described):
    """Each block runs both graphs. The n-th site of the i-th block takes 4 * n * i ms, from 1."""
    trace, clock = TraceBuilder(), iter(range(0, 10**6, 100))

    def run_graph(index, scale, thread):
        begin, sites = next(clock), (FORWARD, BACKWARD)[index].sites
        kernels = ["gemm" if each.name == "aten::mm" else each.name for each in sites]
        if how == "replay":
            trace.launch(begin + 1, begin + 2, None, thread, call="cudaGraphLaunch")
            replay = trace.events[-1]["args"]
            for number, name in enumerate(replayed(kernels) if replayed else kernels, 1):
                start = next(clock)
                trace.event("kernel", name, start, start + 4 * number * scale, thread=7, pid=0, **replay)
        for number, (each, kernel) in enumerate(
            zip(sites, kernels, strict=True) if how != "replay" else (), 1
        ):
            start = next(clock)
            end = start + 4 * number * scale
            trace.range(names.site_range(number - 1), start, end, thread)
            if how == "launch" or each.name == "aten::mm":
                trace.op(each.name, start, end, thread)
            if how == "launch":
                trace.launch(start + 1, start + 2, (start, end), thread, name=kernel)
        trace.range(names.graph_range(index), begin, next(clock), thread)

    first = next(clock)
    for scale, anchor in enumerate(anchors, 1):
        start = next(clock)
        run_graph(0, scale, 1)
        trace.op("CompiledFunction", start + 1, end := next(clock), sequence=scale)
        trace.module(anchor, start, end + 1)
    for scale in range(len(anchors), 0, -1):
        start = next(clock)
        run_graph(1, scale, AUTOGRAD)
        trace.node("CompiledFunctionBackward", start, next(clock), scale, AUTOGRAD)
    trace.step(first, next(clock))
    infos = module_tree(f"{block}.{path}" for block in blocks for path in PATHS)
    infos = [replace(info, compiled=info.name in anchors) for info in infos]
    trace.describe(infos, compiled=CompiledCode(tuple(graphs)), **described)
    return trace


def self_times(result):
    times = {row.name: row.times for row in result.modules if row.times.self_ms}
    return {name: (t.self_forward_ms, t.self_backward_ms, t.self_recompute_ms) for name, t in times.items()}


@pytest.mark.parametrize("how", ["launch", "replay", "cpu"])
def test_blocks_that_share_a_graph_each_get_their_own_time(tmp_path, how):
    result = training(how).load(tmp_path)
    times, rows = self_times(result), {row.name: row for row in result.modules}
    for scale, block in enumerate(BLOCKS, 1):
        assert times[f"{block}.mlp.fc"] == (6 * scale, 0, 4 * scale)
        assert times[f"{block}.mlp.act"] == (6 * scale, 0, 0)
        assert times[f"{block}.out"] == (12 * scale, 8 * scale, 0)
        assert [rows[f"{block}.{path}"].fused_ms for path in PATHS] == [None, 2 * scale, 6 * scale, None]
        assert [rows[f"{block}.{path}"].calls for path in PATHS] == [1] * 4
        assert rows[f"{block}.mlp"].times.forward_ms == 12 * scale
        if how != "cpu":
            assert times[block] == (0, 12 * scale, 0)  # what has no known owner
    phases = result.phases
    assert sum(map(sum, times.values())) + phases.remainder_ms == pytest.approx(phases.total_ms)
    assert sum(op.ms for op in result.operators if op.module == "net.1.mlp.fc") == 20
    if how != "cpu":
        assert phases.total_ms == 144
        assert sum(row.kernels for row in result.modules) == pytest.approx(12)


@pytest.mark.parametrize("how", ["launch", "replay", "cpu"])
def test_fused_time_is_marked_as_an_estimate(tmp_path, how):
    result = training(how).load(tmp_path)
    header, _, *lines = str(result).partition("ms per step")[2].splitlines()[1:]
    assert header.split()[-1] == "fused"
    assert next(line for line in lines if line.startswith("net.N.mlp.fc")).split()[-1] == "6.000"
    assert "is an estimate" in str(result)
    report = module_report(result, "net.1.mlp.act", 10)
    assert "~12.000" in report
    assert "~ triton_both fuses net.N.mlp.fc, net.N.mlp.act." in report
    assert "~18.000" in operator_report(result, "triton_both", 10)
    assert result.to_dataframe().set_index("name").fused_ms["net.1.mlp.act"] == 12
    assert "net.1.mlp.fc, net.1.mlp.act" in set(result.to_dataframe("operators").fuses)


def test_folding_merging_and_saving_keep_fused_time(tmp_path):
    first, second = (training("launch", rank=rank, world_size=2).load(tmp_path) for rank in (0, 1))
    second = replace(second, modules=tuple(replace(row, fused_ms=None) for row in second.modules))
    assert {row.name: row.fused_ms for row in fold(merge([first, second]).modules)}["net.N.mlp.act"] == 9
    first.save(tmp_path / "saved.json")
    assert load(tmp_path / "saved.json") == first


def test_a_regions_metric_is_its_whole_time_whether_or_not_we_see_inside(tmp_path):
    seen = training("launch").load(tmp_path).metrics(top_k=1)
    opaque = training("launch", [Graph(opaque="cached")] * 2).load(tmp_path).metrics(top_k=1)
    assert opaque["modprof/cuda_ms/net.N"] == 144
    assert opaque.items() < seen.items()
    assert seen["modprof/cuda_ms/net.N.out"] == 60


def test_an_uncertain_kernel_of_a_replay_goes_to_the_common_parent(tmp_path):
    sites = (site("aten::mm", (FC, 1)), site("aten::mm", (ACT, 1)), site("aten::mm", (OUT, 1)))
    graphs = (replace(FORWARD, sites=sites), BACKWARD)
    replayed = ["gemm", "Memset (Device)", "gemm", "Memset (Device)", "gemm"]
    result = training("replay", graphs, replayed=lambda k: replayed if "triton_both" in k else k).load(
        tmp_path
    )
    forward = {name: times[0] for name, times in self_times(result).items() if name.startswith("net.0")}
    assert forward == {"net.0.mlp.fc": 4, "net.0.mlp": 8, "net.0.mlp.act": 12, "net.0": 16, "net.0.out": 20}


def reasons(result):
    return {region.reason for region in result.opaque_regions}


def test_a_replay_that_does_not_match_stays_with_the_region(tmp_path):
    result = training("replay", replayed=lambda kernels: [*kernels, "triton_other"]).load(tmp_path)
    assert set(self_times(result)) == set(BLOCKS)
    assert reasons(result) == {"unmatched"}
    on_two_streams = [replace(graph, one_stream=False) for graph in (FORWARD, BACKWARD)]
    assert set(self_times(training("replay", on_two_streams).load(tmp_path))) == set(BLOCKS)


@pytest.mark.parametrize(
    ("reason", "advice"),
    [("cached", "TORCHINDUCTOR_CACHE_DIR"), ("earlier", "torch.compiler.reset()"), ("failed", "force_eager")],
)
def test_an_opaque_graph_is_one_row_and_one_line(tmp_path, reason, advice):
    result = training("launch", [Graph(opaque=reason)] * 2).load(tmp_path)
    assert self_times(result) == {"net.0": (24, 24, 0), "net.1": (48, 48, 0)}
    assert not any(row.region_forward_ms for row in result.modules)
    assert str(result).count("Compiled time in net.N is not split") == str(result).count(advice) == 1


def test_a_backward_graph_that_was_cached_for_other_modules_is_not_used(tmp_path):
    result = training("launch", (FORWARD, replace(BACKWARD, structure="other"))).load(tmp_path)
    assert {name for name, times in self_times(result).items() if any(times[1:])} == set(BLOCKS)
    assert reasons(result) == {"cached"}


def test_a_function_that_may_be_given_any_block_is_not_guessed(tmp_path):
    result = training("launch", anchors=("net", "net")).load(tmp_path)
    assert (set(self_times(result)), reasons(result)) == ({"net"}, {"ambiguous"})


@pytest.mark.parametrize("foreign", [False, True])
def test_a_function_that_fits_one_block_finds_it_unless_it_was_given_another_models(tmp_path, foreign):
    (root,) = FORWARD.roots
    graph = replace(FORWARD, roots=(replace(root, placements=root.placements[:1], foreign=foreign),))
    times = self_times(training("launch", (graph, BACKWARD), anchors=("",)).load(tmp_path))
    assert ("net.0.out" in times) != foreign


@pytest.mark.parametrize(
    "graphs",
    [
        (FORWARD,),
        (replace(FORWARD, sites=()), BACKWARD),
        (replace(FORWARD, members=(Member(3),)), BACKWARD),
        (FORWARD, replace(BACKWARD, sites=(site("aten::mm", (9, 1)),) * 3)),
    ],
)
def test_a_damaged_map_is_an_error_that_says_so(tmp_path, graphs):
    with pytest.raises(InputError, match="metadata is damaged"):
        training("launch", graphs).load(tmp_path)


def test_recompiles_are_a_finding_from_the_rank_that_lost_most(tmp_path):
    def rank(number, *causes):
        recompiles = Recompiles(steps=200, causes=causes)
        return training("launch", recompiles=recompiles, rank=number, world_size=2).load(tmp_path)

    size = Recompile(function="forward (a.py:3)", guard="tensor 'x' size mismatch", count=3, seconds=30.0)
    value = Recompile(function="loss (a.py:9)", guard="step == 7", count=1, seconds=10.0)
    merged = with_findings(merge([rank(0, value), rank(1, size, value)]))
    (finding,) = (each for each in merged.findings if each.code == "recompiles")
    assert finding.cost_ms == 200
    assert "4 times in 200 steps, which took 40.0 s" in finding.message
    assert "forward (a.py:3): tensor 'x' size mismatch" in finding.message
    assert "mark_dynamic" in finding.message


def test_another_tools_trace_lists_a_regions_kernels():
    result = recorded_profile("a100_compile_graphs")
    assert not any(op.cuda_ms for op in result.operators if "CompiledFunction" in op.name)
    assert {op.phase for op in result.operators if op.name.startswith("triton_") and op.cuda_ms} >= {
        "forward",
        "backward",
    }
    assert sum(op.ms for op in result.operators) == pytest.approx(result.totals.cuda_ms)
    assert "CompiledFunction" not in str(result)
