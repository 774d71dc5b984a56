"""What we avoid on ROCm. Only torch's version is ROCm's here: nothing would really hang."""

import gc

import pytest
import torch
from gpu import Busy, after_a_linear, fit_on_gpu
from training import At, our_warnings

from lt_modprof.capture import gpu_graphs, profiler_run

pytestmark = pytest.mark.gpu


@pytest.fixture
def rocm(monkeypatch):
    class Torch:
        """torch itself must go on knowing the truth."""

        version = type("Version", (), {"cuda": None, "hip": "7.2.26015", "rocm": "7.2.0"})

        def __getattr__(self, name):
            return getattr(torch, name)

    for module in (gpu_graphs, profiler_run):
        monkeypatch.setattr(module, "torch", Torch())
    # Earlier tests' graphs.
    monkeypatch.setattr(gpu_graphs, "_saw_a_capture", False)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return Torch.version


def test_the_queue_is_empty_when_tracing_starts(tmp_path, monkeypatch, rocm):
    was_empty, prepare = [], torch.profiler.profile.prepare_trace

    def watched(profiler):
        was_empty.append(torch.cuda.current_stream().query())
        prepare(profiler)

    monkeypatch.setattr(torch.profiler.profile, "prepare_trace", watched)
    result = fit_on_gpu(tmp_path, after_a_linear(Busy(100, 100)))[0].last_profile
    assert was_empty == [True]
    assert result.totals.cuda_ms == pytest.approx(200, rel=0.05)


class Replays(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.graph, self.was_profiled = None, []

    def capture(self, *_):
        self.graph, self.x = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
        with torch.cuda.graph(self.graph):
            self.x.neg_()

    def forward(self, x):
        if self.graph:
            self.was_profiled.append(profiler_run.any_profiler_is_open())
            self.graph.replay()
        return x


@pytest.mark.parametrize("captured_in", [1, 4, 6], ids=["before", "in warm-up", "while recording"])
@pytest.mark.parametrize("version", ["7.2.0", None])
def test_no_graph_is_replayed_under_the_profiler_that_deadlocks(tmp_path, rocm, captured_in, version):
    replays, rocm.rocm = Replays(), version
    with our_warnings() as warned:
        fit_on_gpu(tmp_path, after_a_linear(replays), callbacks=[At(replays.capture, captured_in)])
    assert replays.was_profiled == [False] * (10 - captured_in)
    assert ["can deadlock" in text for text in warned] == [True]


def test_later_versions_record_graphs(tmp_path, rocm):
    replays, rocm.rocm = Replays(), "7.2.4"
    profiler, _ = fit_on_gpu(tmp_path, after_a_linear(replays), callbacks=[At(replays.capture, 1)])
    assert profiler.last_profile.steps == 3
    assert sum(replays.was_profiled) == 5


def capture_by_hand(work, kind=torch.cuda.CUDAGraph):
    graph = kind()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        kept = work()
        graph.capture_end()
    return graph, kept


def test_a_graph_from_before_the_run_is_known_by_its_memory(rocm):
    x = torch.ones(4, device="cuda")
    assert not gpu_graphs.graphs_were_captured()
    _alive = capture_by_hand(x.neg)
    assert gpu_graphs.graphs_were_captured()


def test_an_earlier_graph_that_has_no_memory_ends_the_window_before_its_replay(tmp_path, rocm):
    class Noting(torch.cuda.CUDAGraph):
        def replay(self):
            super().replay()
            was_profiled.append(profiler_run.any_profiler_is_open())

    replays, was_profiled = Replays(), []
    replays.graph, replays.x = capture_by_hand(torch.ones(4, device="cuda").neg_, Noting)
    with our_warnings() as warned:
        fit_on_gpu(tmp_path, after_a_linear(replays))
    assert was_profiled == [False] * 10
    assert ["can deadlock" in text for text in warned] == [True]
