"""Over generated traces, each owner gets exactly what it was given, and the parts add up."""

import itertools
from collections import Counter

import pytest
from builder import AUTOGRAD, MAIN, TraceBuilder
from hypothesis import given, settings
from hypothesis import strategies as st

durations = st.integers(1, 9)
trees = st.recursive(
    durations, lambda inner: st.tuples(st.sampled_from("abc"), st.lists(inner, max_size=4)), max_leaves=12
)


class Generated:
    """An integer in the tree is an operator with a kernel that long; a pair is a module and its content."""

    def __init__(self, backward_thread):
        self.trace, self.now, self.expected = TraceBuilder(), 0, Counter()
        self.thread, self.numbers = backward_thread, itertools.count()

    def tick(self):
        self.now += 1
        return self.now

    def forward(self, path, content, made):
        start = self.tick()
        for item in content:
            if isinstance(item, int):
                made.append((path, next(self.numbers), item))
                self.trace.op(
                    "aten::op",
                    self.tick(),
                    self.tick(),
                    sequence=made[-1][1],
                    kernel=(self.now, self.now + item),
                )
                self.expected[path, "forward"] += item
            else:
                self.forward(f"{path}.{item[0]}".lstrip("."), item[1], made)
        self.trace.module(path, start, self.tick())

    def step(self, content, extras):
        start, made = self.now, []
        self.forward("", content, made)
        for path, number, length in reversed(made):
            self.trace.node(
                "OpBackward0",
                self.tick(),
                self.tick(),
                number,
                self.thread,
                kernel=(self.now, self.now + 2 * length),
            )
            self.expected[path, "backward"] += 2 * length
        for name, length in extras:
            self.trace.range(name, self.tick(), self.now + 2)
            kernel = "ncclKernel" if name.startswith("nccl") else "kernel"
            self.trace.launch(self.tick(), self.tick(), (self.now, self.now + length), name=kernel)
            self.expected["extras"] += length
        self.trace.step(start, self.tick())


ranges = st.sampled_from(["Optimizer.step#SGD.step", "nccl:all_reduce", "modprof::transfer", "anything else"])
steps = st.lists(
    st.tuples(
        st.lists(trees, max_size=4).map(lambda more: [1, *more]),
        st.lists(st.tuples(ranges, durations), max_size=3),
    ),
    min_size=1,
    max_size=3,
)


@settings(max_examples=150)
@given(steps, st.sampled_from([MAIN, AUTOGRAD]), st.randoms(use_true_random=False))
def test_sum_rule(tmp_path, steps, backward_thread, random):
    generated = Generated(backward_thread)
    if len(steps) > 1:  # a last step far smaller than all others is taken for what followed the loop
        steps = [*steps, steps[0]]
    for step in steps:
        generated.step(*step)
    random.shuffle(generated.trace.events)
    profile = generated.trace.load(tmp_path)

    def per_step(total):
        return pytest.approx(total / len(steps), abs=1e-4)

    assert profile.totals.cuda_ms == per_step(sum(generated.expected.values()))
    assert profile.totals.cpu.total_ms == per_step(generated.now)
    for row in profile.modules:
        assert row.cuda.self_forward_ms == per_step(generated.expected[row.name, "forward"])
        assert row.cuda.self_backward_ms == per_step(generated.expected[row.name, "backward"])
    for device in ("cpu", "cuda"):
        phases, times = getattr(profile.totals, device), {r.name: getattr(r, device) for r in profile.modules}
        rest = phases.optimizer_ms + phases.communication_ms + phases.data_ms + phases.remainder_ms
        assert sum(each.self_ms for each in times.values()) + rest == pytest.approx(phases.total_ms, abs=1e-4)
        for name, own in times.items():
            children = sum(times[row.name].total_ms for row in profile.modules if row.parent == name)
            assert own.self_ms + children == pytest.approx(own.total_ms, abs=1e-4)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "a.b", None]), st.integers(0, 30), st.integers(0, 30)), min_size=1
    )
)
def test_ranges_that_overlap_at_random_never_make_or_lose_time(tmp_path, spans):
    trace = TraceBuilder()
    for module, start, length in spans:
        trace.module(module, start, start + length) if module else trace.op("aten::op", start, start + length)
    profile = trace.load(tmp_path)
    assert profile.phases.total_ms == max(s + n for _, s, n in spans) - min(s for _, s, _ in spans)
    assert all(row.cpu.self_ms >= 0 for row in profile.modules)
    assert all(op.cpu_ms >= 0 for op in profile.operators)
