"""One small trace for each quirk of the format."""

import pytest
from builder import AUTOGRAD, MAIN, TraceBuilder, module_tree, training_trace
from msgspec.structs import astuple

from lt_modprof import load
from lt_modprof.trace import names


def gpu_self(profile):
    """{module: (forward, backward, recompute)} for the modules that have GPU time of their own."""
    return {row.name: astuple(row.cuda)[3:] for row in profile.modules if row.cuda.self_ms}


@pytest.fixture
def trace():
    """Module `a` launches 1 ms with number 10, and `b` 2 ms with number 20."""
    built = TraceBuilder()
    built.module("", 0, 10)
    built.module("a", 1, 3)
    built.op("aten::mm", 1, 2, sequence=10, kernel=(2, 3))
    built.module("b", 4, 6)
    built.op("aten::mm", 4, 5, sequence=20, kernel=(5, 7))
    return built


def test_backward_on_another_thread_goes_to_the_forward_module(trace, tmp_path):
    trace.node("MmBackward0", 11, 12, 20, AUTOGRAD, kernel=(12, 16))
    trace.node("MmBackward0", 12, 13, 10, AUTOGRAD, kernel=(16, 19))
    profile = trace.load(tmp_path)
    assert gpu_self(profile) == {"a": (1, 3, 0), "b": (2, 4, 0)}
    assert astuple(profile.modules[0].cuda) == (3, 7, 0, 0, 0, 0)


def test_the_last_operator_with_a_number_owns_it(trace, tmp_path):
    trace.module("frozen", 3, 4)
    trace.op("aten::mm", 3, 4, sequence=20)
    trace.node("MmBackward0", 11, 12, 20, kernel=(12, 16))
    assert gpu_self(trace.load(tmp_path))["b"] == (2, 4, 0)


def test_a_number_that_only_the_inner_node_has(trace, tmp_path):
    trace.op(names.NODE_PREFIX + "MmBackward0", 11, 14)
    trace.op("aten::hook", 11, 12, kernel=(12, 13))
    trace.event("cpu_op", "MmBackward0", 12, 14, **{"Sequence number": 10, "Fwd thread id": 1})
    assert gpu_self(trace.load(tmp_path))["a"] == (1, 1, 0)


def test_a_node_with_no_operator_takes_the_nearest_lower_number(trace, tmp_path):
    trace.node("MmBackward0", 10, 11, 20)
    trace.node("torch::autograd::CopySlices", 11, 12, 11, kernel=(12, 17))
    assert gpu_self(trace.load(tmp_path))["a"] == (1, 5, 0)


def test_a_node_whose_forward_ran_before_the_trace_is_unattributed(trace, tmp_path):
    trace.node("MmBackward0", 10, 11, 20)
    trace.node("MmBackward0", 11, 12, 3, kernel=(12, 17))
    assert trace.load(tmp_path).phases.unattributed_backward_ms == 5


@pytest.mark.parametrize("with_flows", [False, True])
def test_each_thread_counts_its_own_numbers(trace, tmp_path, with_flows):
    trace.module("c", 7, 9, thread=3)
    trace.op("aten::mm", 7, 8, thread=3, sequence=10)
    trace.node("MmBackward0", 11, 12, 10, AUTOGRAD, forward_thread=2, kernel=(12, 17))
    if with_flows:
        flow = {"cat": "fwdbwd", "name": "fwdbwd", "id": 1, "pid": 100}
        trace.events += [
            flow | {"ph": "s", "tid": 3, "ts": 8000},
            flow | {"ph": "f", "tid": AUTOGRAD, "ts": 12000},
        ]
    else:  # these two numbers fit the main thread only
        trace.node("MmBackward0", 12, 13, 20, AUTOGRAD)
        trace.node("MmBackward0", 13, 14, 10, AUTOGRAD)
    assert gpu_self(trace.load(tmp_path))["c"] == (0, 5, 0)


@pytest.mark.parametrize(("ours", "charged"), [(True, 4), (False, 0)])
def test_gradient_accumulation_follows_the_node_before_it_in_our_traces(trace, tmp_path, ours, charged):
    trace.node("MmBackward0", 11, 12, 20)
    trace.node("torch::autograd::AccumulateGrad", 12, 13, kernel=(13, 17))
    trace.step(0, 20)
    if ours:
        trace.describe()
    assert gpu_self(trace.load(tmp_path))["b"] == (2, charged, 0)


def test_recompute_inside_an_unrelated_node(trace, tmp_path):
    trace.node("MmBackward0", 11, 19, 20)
    trace.op("aten::sin", 12, 13, sequence=30, kernel=(13, 14))  # the checkpointed function's own
    trace.module("a", 13, 15)
    trace.op("aten::mm", 13, 14, sequence=31, kernel=(14, 17))
    trace.op("aten::mm", 16, 17, kernel=(17, 22))
    assert gpu_self(trace.load(tmp_path)) == {"": (0, 0, 1), "a": (1, 0, 3), "b": (2, 5, 0)}


def test_a_collective_under_a_node_is_no_modules(trace, tmp_path):
    trace.node("MmBackward0", 11, 15, 20, kernel=(12, 14))
    trace.op("c10d::allreduce_", 13.5, 15)
    trace.launch(14, 14.5, (13, 20), name="ncclKernel_AllReduce")
    profile = trace.load(tmp_path)
    assert gpu_self(profile)["b"] == (2, 2, 0)
    assert (profile.totals.communication_cuda_ms, profile.totals.exposed_communication_ms) == (7, 6)


def test_waiting_for_gloo_is_communication_and_overlap_is_not(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 20)
    trace.range(names.BACKWARD_RANGE, 0, 16)
    trace.node("MmBackward0", 0, 10)
    trace.range("gloo:all_reduce", 4, 15, thread=5)
    totals = trace.load(tmp_path).totals
    assert (totals.communication_ms, totals.exposed_communication_ms) == (11, 5)
    assert (totals.cpu.backward_ms, totals.cpu.total_ms) == (11, 20)


@pytest.mark.parametrize(
    ("noted_end", "waited_ms"),
    [(110, 100), (110.5, 100), (111.5, 100), (140, 100), (220, 0)],
    ids=["in time", "in an operator", "between operators", "in the optimizer", "it did not wait"],
)
def test_a_wait_for_gloo_counts_though_the_end_is_noted_after_it(tmp_path, noted_end, waited_ms):
    trace = TraceBuilder()
    trace.step(0, 250)
    trace.range(names.BACKWARD_RANGE, 0, 112)
    trace.node("MmBackward0", 0, 10)
    trace.op("aten::copy_", 110, 111)
    trace.op("aten::add_", 112, 250)
    trace.range("gloo:all_reduce", 4, noted_end, thread=5)
    totals = trace.load(tmp_path).totals
    assert (totals.exposed_communication_ms, totals.cpu.backward_ms) == (waited_ms, 112 - waited_ms)


def test_a_collective_whose_end_is_noted_late_takes_nothing_from_the_next_step(tmp_path):
    trace = TraceBuilder()
    for start in (0, 30):
        trace.step(start, start + 30)
        trace.module("a", start, start + 20)
        trace.op("aten::add_", start + 28, start + 30)
    trace.range("gloo:all_reduce", 21, 36, thread=5)
    (row,) = (row for row in trace.load(tmp_path).modules if row.name == "a")
    assert row.forward_by_step_ms == (20, 20)


def test_the_closure_is_not_optimizer_time(trace, tmp_path):
    trace.range("Optimizer.step#SGD.step", -1, 20)
    trace.op("aten::loss", 10, 11, kernel=(11, 12))
    trace.node("MmBackward0", 11, 12, 20, AUTOGRAD, kernel=(12, 16))
    trace.op("aten::add_", 13, 14, kernel=(16, 21))
    phases = trace.load(tmp_path).phases
    assert (phases.forward_ms, phases.backward_ms, phases.optimizer_ms) == (4, 4, 5)


def test_a_graph_launch_owns_all_its_kernels_and_annotations_own_nothing(trace, tmp_path):
    trace.event("cuda_runtime", "cudaGraphLaunch", 2, 3, correlation=99)
    for start in (20, 21, 22):
        trace.event("kernel", "replayed", start, start + 1, thread=7, pid=0, correlation=99)
    trace.event("gpu_user_annotation", "ProfilerStep#0", 0, 30, thread=7, pid=0, correlation=99)
    assert gpu_self(trace.load(tmp_path))["a"] == (4, 0, 0)


def test_ranges_that_overlap_without_nesting(trace, tmp_path):
    trace.range("straddles the end of a", 2.9, 3.9)
    trace.op("aten::after_a", 3.5, 3.8, kernel=(8, 13))
    profile = trace.load(tmp_path)
    assert gpu_self(profile)[""] == (5, 0, 0)
    assert profile.modules[0].cpu.forward_ms == 10


def test_stamps_too_long_for_a_float_keep_their_nanoseconds(tmp_path):
    def event(category, name, fraction, duration):
        times = f'"ts":1700000000000000.{fraction},"dur":{duration}'
        return f'{{"ph":"X","cat":"{category}","name":"{name}","pid":1,"tid":"1",{times}}}'

    events = [
        event("user_annotation", "modprof::module a", "010", 0.05),
        event("cpu_op", "after", "070", 0.04),
    ]
    (tmp_path / "t.json").write_text(f"[{','.join(events)}]")
    assert [op.module for op in load(tmp_path / "t.json").operators] == [None]


def test_a_shared_module_counts_towards_each_caller(tmp_path):
    trace = TraceBuilder()
    trace.module("", 0, 20)
    for caller, start, length in (("a", 0, 1), ("b", 10, 4)):
        trace.module(caller, start, start + 9)
        trace.module("a.shared", start + 1, start + 2)
        trace.op("aten::mm", start + 1, start + 2, kernel=(start + 2, start + 2 + length))
    inclusive = {row.name: (row.calls, row.cuda.forward_ms) for row in trace.load(tmp_path).modules}
    assert inclusive == {"": (1, 5), "a": (1, 1), "a.shared": (2, 5), "b": (1, 4)}


def test_a_recursive_module_counts_its_time_once(tmp_path):
    trace = TraceBuilder()
    for name, depth in (("a", 0), ("a.b", 1), ("a", 2)):
        trace.module(name, depth, 10 - depth)
    assert {row.name: row.cpu.forward_ms for row in trace.load(tmp_path).modules} == {
        "": 10,
        "a": 10,
        "a.b": 8,
    }


def test_a_step_that_never_finished_is_left_out(trace, tmp_path):
    trace.step(0, 10)
    trace.step(10, 20)
    trace.module("a", 11, 13)
    trace.op("aten::mm", 11, 12, kernel=(12, 19))
    trace.describe(weights=[1])
    totals = trace.load(tmp_path).totals
    assert (totals.cuda_ms, totals.no_launch_cuda_ms, totals.wall_ms) == (3, 0, 10)


def test_a_step_lasts_until_the_gpu_has_finished(trace, tmp_path):
    trace.op("aten::mm", 8, 9, kernel=(9, 30))
    trace.step(0, 10)
    trace.describe()
    assert trace.load(tmp_path).totals.wall_ms == 30


def test_weights_spread_the_optimizer_over_its_cycle(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 10)
    trace.step(10, 40)
    trace.range("Optimizer.step#SGD.step", 20, 40)
    trace.describe(weights=[0.9, 0.1])
    profile = trace.load(tmp_path)
    assert (profile.phases.optimizer_ms, profile.totals.wall_ms) == (2, 12)


def test_idle_time_is_charged_to_what_the_host_was_doing(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 20)
    trace.range(names.FETCH_RANGE, 0, 6)
    trace.module("a", 6, 20)
    trace.launch(9, 10, (11, 20))  # queued at 10, and 1 ms later it starts
    profile = trace.load(tmp_path)
    idle = profile.totals.gpu_idle
    assert (idle.data_ms, idle.forward_ms, idle.other_ms) == (6, 4, 1)
    assert profile.modules[-1].gpu_idle_ms == 4


def test_nesting_deeper_than_the_recursion_limit(tmp_path):
    trace = TraceBuilder()
    for depth in range(5000):
        trace.op("aten::deep", depth, 10_000 - depth, MAIN)
    assert trace.load(tmp_path).phases.forward_ms == 10_000


def test_nesting_so_deep_that_freeing_it_could_crash_is_refused(tmp_path):
    event = '{"ph": "X", "cat": "cpu_op", "name": "aten::deep", "pid": 1, "tid": 1, "ts": %d, "dur": %d}'
    events = ",".join(event % (depth + 1, 90_000 - 2 * depth) for depth in range(40_001))
    (tmp_path / "deep.json").write_text(f"[{events}]")
    with pytest.raises(ValueError, match="more than 20,000 deep"):
        load(tmp_path / "deep.json")


def test_only_equal_numbered_siblings_fold(tmp_path):
    times = dict.fromkeys(["l.0.fc", "l.1.fc", "l.2.fc", "m.0", "m.1", "m.2", "m.3", "fc1", "fc2"], (1, 2))
    trace = training_trace([times])
    shapes = {"l.2": "wider", "m.2": "wider", "m.3": "wider"}
    trace.describe(module_tree(times, lambda path: shapes.get(path, "equal")))
    folded = {row.name: (row.calls, row.times.self_ms) for row in trace.load(tmp_path).top(20)}
    one, two = (1, 3), (2, 6)
    assert folded == {
        "l.N.fc": two,
        "l.2.fc": one,
        "m.N-Layer-0": two,
        "m.N-Layer-2": two,
        "fc1": one,
        "fc2": one,
    }
