"""A step that ends inside a range of the user's, right after the optimizer."""

import pytest
from builder import TraceBuilder, module_tree

from lt_modprof.trace import names

STEP, GAP = 20, 5  # our own work lies between the steps


def iterations(around, weights=None, closes=500):
    """A step begins with the last 4 ms of the iteration before, which update an average."""
    trace = TraceBuilder()
    for step in range(3):
        at = step * (STEP + GAP)
        trace.step(at, at + STEP)
        trace.op("aten::lerp_", at + 1, at + 3, kernel=(at + 2, at + 3))
        trace.module("net", at + 6, at + 10)
        trace.op("aten::mm", at + 6, at + 10, sequence=step, kernel=(at + 8, at + 10))
        trace.node("MmBackward0", at + 10, at + 16, step, kernel=(at + 13, at + 16))
        trace.range("Optimizer.step#SGD.step", at + 17, at + STEP)
        if around:
            trace.range(around, at + 5, closes if step == 2 else at + STEP + GAP + 4)
    trace.launch(600, 601, None, call="cudaDeviceSynchronize")
    trace.describe(module_tree(["net"]), weights)
    return trace


@pytest.mark.parametrize("weights", [None, (0.5, 0.25, 0.25)])
def test_a_range_around_each_iteration_has_one_iterations_time(tmp_path, weights):
    bare, profile = (iterations(name, weights).load(tmp_path) for name in (None, "train_step"))
    (row,) = profile.ranges
    assert (row.calls, row.cpu_ms, row.cuda_ms) == (1, 15 + 4, 2 + 3 + 1)
    assert (profile.modules, profile.totals) == (bare.modules, bare.totals)


def test_what_follows_the_optimizer_in_the_next_step_is_not_forward(tmp_path):
    totals = iterations(None).load(tmp_path).totals
    assert (totals.cuda.forward_ms, totals.cuda.backward_ms, totals.cuda.other_ms) == (2, 3, 1)
    assert (totals.cpu.forward_ms, totals.cpu.optimizer_ms, totals.cpu.other_ms) == (4, 3, 7)


def test_a_module_that_runs_the_whole_iteration_gets_none_of_our_time(tmp_path):
    profile = iterations(names.module_range("")).load(tmp_path)
    root, net = profile.modules
    assert (root.calls, root.cpu.self_forward_ms, net.cpu.self_ms) == (1, 4 + 1 + 1, 10)
    assert profile.totals.cpu.total_ms == STEP


def test_a_range_that_opens_once_is_not_taken_to_repeat(tmp_path):
    trace = iterations(None)
    trace.range("epoch", 5, 500)
    (row,) = trace.load(tmp_path).ranges
    assert (row.calls, row.cpu_ms) == pytest.approx((1 / 3, (3 * STEP - 5) / 3), abs=1e-5)
