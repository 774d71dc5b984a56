"""The modules inside code that Inductor compiled for the CPU. CI runs this on each of its torch versions."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import gc
import json
import os
import pickle
import pickletools
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from compiling import (
    Breaking,
    assert_adds_up,
    cache,  # noqa: F401
    calls,
    function,
    in_place,
    lightning_module,
    per_block,
    products,
    whole,
)
from torch import nn
from torch._dynamo.convert_frame import ConvertFrame
from torch._dynamo.utils import counters
from torch._inductor import compile_fx
from torch._inductor.codecache import FxGraphCache, PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.scheduler import Scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from training import (
    WIDTH,
    At,
    Block,
    Model,
    blocks,
    fit,
    loader,
    new_trainer,
    our_warnings,
    owners_of,
    profile_steps,
    rows,
)

from lt_modprof import ModuleProfiler, load
from lt_modprof.capture.compiled import (
    call_sites,
    compile_cache,
    inductor,
    kernel_owners,
    known_graphs,
    traced_calls,
)
from lt_modprof.cli import main

pytestmark = pytest.mark.xdist_group("inductor")  # one worker builds the kernels, once
PACKAGE = Path(inductor.__file__).parents[1]
ONE_EACH = {"net.0.fc": 1, "net.1.fc": 1}
EAGER_CALLS = {"": 1, "net": 1} | {f"net.{n}{part}": 1 for n in (0, 1) for part in ("", ".fc", ".act")}


def profiled(folder, model, **options):
    with our_warnings() as texts:
        new_trainer(folder, profiler := ModuleProfiler(**options)).fit(model, loader())
    result = profiler.last_profile
    assert not texts
    assert_adds_up(result)
    return result


def compiled_again(folder, model):
    with our_warnings() as texts:
        result = fit(folder, model)[0].last_profile
    (text,) = texts
    assert "compiles its cached code once more" in text
    return result


def assert_sees_inside(result):
    assert calls(result) == EAGER_CALLS
    assert products(result, "forward") == ONE_EACH
    assert products(result, "backward") == {"net.0.fc": 1, "net.1.fc": 2}  # the batch needs no gradient
    for block in ("net.0", "net.1"):
        act = rows(result)[f"{block}.act"]
        assert act.cpu.self_forward_ms > 0
        assert act.cpu.self_backward_ms > 0
        assert act.fused_ms > 0  # with the block's own addition
    assert not result.opaque_regions


@pytest.mark.parametrize("compile_model", [whole, per_block, in_place, lightning_module, function])
def test_the_rows_are_those_of_eager_code(tmp_path, compile_model):
    result = profiled(tmp_path, compile_model(Model(), fullgraph=True), watch=["*.fc"])
    assert_sees_inside(result)
    assert "[compiled]" in str(result)


@pytest.mark.parametrize("compile_model", [whole, in_place])
def test_graph_breaks(tmp_path, compile_model):
    assert_sees_inside(profiled(tmp_path, compile_model(Model(nn.Sequential(Breaking(), Block())))))
    assert counters["graph_break"]


def test_a_recompile_for_dynamic_shapes_inside_the_window(tmp_path):
    def train(folder, *callbacks):
        batches = [torch.ones(2 if index < 6 else index, WIDTH) for index in range(12)]
        new_trainer(folder, *callbacks).fit(whole(Model()), DataLoader(batches, batch_size=None))

    train(tmp_path, profiler := ModuleProfiler())
    assert_sees_inside(profiler.last_profile)
    assert counters["stats"]["unique_graphs"] == 2
    assert "recompiled once in 12 steps" in " ".join(str(profiler.last_profile).split())


def test_blocks_that_share_a_graph_are_told_apart(tmp_path):
    class Uneven(Model):
        def training_step(self, batch):
            first, second = self.net
            return second(second(second(first(batch.requires_grad_() * 1)))).sum()

    result = profiled(tmp_path, in_place(Uneven()))
    assert counters["stats"]["unique_graphs"] == 1
    assert products(result, "forward") == {"net.0.fc": 1, "net.1.fc": 3}
    assert products(result, "backward") == {"net.0.fc": 2, "net.1.fc": 6}
    assert calls(result)["net.1.act"] == 3


def test_a_product_that_absorbs_its_callers_addition_stays_with_its_module(tmp_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(WIDTH, WIDTH, bias=False)

        def forward(self, x):
            return x + self.fc(x)

    result = profiled(tmp_path, whole(Model(nn.Sequential(Residual(), Residual()))))
    assert owners_of(result, "aten::addmm", "forward") == set(ONE_EACH)


def test_a_regions_own_work_is_not_charged_to_the_modules_around_it(tmp_path):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

        def forward(self, x):
            y = self.first(x)
            mask = (y > 0).float()  # has no gradient, and backward computes it again
            return self.last(y.sin() * mask + y.cos())  # backward sums two gradients of y

    result = profiled(tmp_path, whole(Model(Gated())))
    assert {op.name for op in result.operators if op.module in ("net.first", "net.last")} == {"aten::mm"}
    assert "backward" in {op.phase for op in result.operators if op.name.startswith("cpp_")}


def test_a_function_that_is_given_each_block_is_not_guessed_at(tmp_path):
    class Looping(Model):
        run = staticmethod(torch.compile(lambda block, x: block(x)))

        def training_step(self, batch):
            return self.run(self.net[1], self.run(self.net[0], batch.requires_grad_() * 1)).sum()

    result = profiled(tmp_path, Looping())
    assert products(result, "forward") == {"": 2}
    assert "one of several equal modules" in " ".join(str(result).split())


def test_a_module_with_two_names_counts_each_call_towards_its_caller(tmp_path):
    first, second = Block(), Block()
    second.fc = first.fc
    result = profiled(tmp_path, whole(Model(nn.Sequential(first, second))))
    assert calls(result)["net.0.fc"] == 2
    block, act = (rows(result)[name].cpu for name in ("net.1", "net.1.act"))
    assert block.forward_ms > block.self_forward_ms + act.forward_ms + 1e-3


class Borrowing(Block):
    def __init__(self, run):
        super().__init__()
        self.run = torch.compile(run)

    def forward(self, x, other):
        return self.run(self, other, x)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda own, other, x: own.fc(own.fc(other.fc(x))), {"net.0.fc": 2, "net.1.fc": 1}),
        (lambda own, other, x: other.fc(x), {"net.0": 1}),
    ],
    ids=["only one is left", "it may be either"],
)
def test_a_block_that_runs_its_sibling_is_not_taken_for_it(tmp_path, run, expected):
    class Siblings(Model):
        def training_step(self, batch):
            return self.net[0](batch, self.net[1]).sum()

    result = profiled(tmp_path, Siblings(nn.Sequential(Borrowing(run), Borrowing(run))))
    assert products(result, "forward") == expected
    assert bool(result.opaque_regions) == ("net.0" in expected)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=False)


@pytest.mark.parametrize("compile_model", [whole, in_place], ids=["inside the region", "around it"])
def test_checkpointing_is_recompute(tmp_path, compile_model):
    result = profiled(tmp_path, compile_model(Model(Checkpointed(Block(), Block()))))
    assert_sees_inside(result)
    assert products(result, "recompute") == {"net.1.fc": 1}
    assert rows(result)["net.0"].cpu.recompute_ms == 0


def test_a_nested_region_is_one_row(tmp_path):
    class Nested(Block):
        forward = torch.compiler.nested_compile_region(lambda self, x: Block.forward(self, x))

    result = profiled(tmp_path, whole(Model(nn.Sequential(nn.Linear(WIDTH, WIDTH), Nested(), Nested()))))
    assert calls(result) == {"": 1, "net": 1, "net.0": 1, "net.1": 1, "net.2": 1}
    assert products(result, "forward") == {"net.0": 1, "net.1": 1, "net.2": 1}


def test_a_compiled_step_in_a_plain_loop_with_stacks(tmp_path):
    model = Model()
    loss = torch.compile(lambda x: model.net(x).square().mean())
    result = profile_steps(tmp_path, model, lambda: loss(torch.ones(2, WIDTH)).backward(), with_stack=True)
    assert calls(result) == EAGER_CALLS | {"": 0}
    assert products(result, "forward") == ONE_EACH
    assert {"net.1.fc", "[backward]", "aten::mm"} <= {frame.name for frame in result.stacks}
    assert sum(frame.cpu_ms for frame in result.stacks) == pytest.approx(result.phases.total_ms, rel=0.02)


def test_a_block_with_eight_times_the_work_gets_those_operators(tmp_path):
    """benchmarks/compiled.py has the ratio of their times."""

    def block(hidden):
        return nn.Sequential(nn.Linear(WIDTH, hidden, bias=False), nn.Linear(hidden, WIDTH, bias=False))

    model = torch.compile(nn.Sequential(block(16), block(128)))
    batch = torch.ones(4, WIDTH, requires_grad=True)
    result = profile_steps(tmp_path, model, lambda: model(batch).sum().backward(), with_flops=True)
    one_layer = 3 * 2 * 4 * WIDTH * 16
    flops = {row.name: row.flops for row in result.modules if row.flops}
    assert flops == {"0.0": one_layer, "0.1": one_layer, "1.0": 8 * one_layer, "1.1": 8 * one_layer}


def test_the_trace_alone_gives_the_same_rows(tmp_path, cache, capsys):
    result = profiled(tmp_path, whole(Model()))
    cache.empty()
    (trace,) = tmp_path.rglob("*.pt.trace.json.gz")
    moved = trace.rename(tmp_path / "moved.json.gz")
    assert (load(moved).modules, load(moved).operators) == (result.modules, result.operators)
    capsys.readouterr()
    main(["report", str(moved), "--module", "net.1.act"])
    assert re.search(r"~ cpp_fused\w+ fuses [^~]*net\.N\.act", capsys.readouterr().out)


def hooks():
    from torch._dynamo import convert_frame, utils

    return (
        torch._TorchCompileInductorWrapper.__call__,
        PythonWrapperCodegen.writeline,
        Scheduler.enter_context,
        compile_fx._compile_fx_inner,
        FxGraphCache._lookup_graph,
        FxGraphCache._save_graph,
        *(vars(CompiledFxGraph).get(name) for name in ("__init__", "post_compile", "__setstate__")),
        convert_frame.get_and_maybe_log_recompilation_reasons,
        utils.add_compilation_metrics_to_chromium,
    )


def step_is_marked():
    marked = [
        m for m in PyCodeCache.modules if hasattr(m, "call") and "_profiler" in m.call.__code__.co_names
    ]
    return bool(marked), "lt_modprof" in CompiledFxGraph.__call__.__code__.co_filename


def test_training_and_compiling_are_the_same_with_and_without_us(tmp_path, cache):
    def train(*callbacks):
        cache.empty()
        torch.manual_seed(0)
        model = whole(Model(nn.Sequential(Block(), nn.Dropout(), Block())))
        new_trainer(tmp_path, *callbacks).fit(model, loader(12))
        sources = {key: pickle.loads(entry).source_code for key, entry in cache.entries().items()}
        code = {
            key: re.sub("# AOT ID.*", "", text) for key, text in sources.items()
        }  # it counts compilations
        work = dict(counters["frames"]), dict(counters["stats"]), dict(counters["graph_break"])
        return [parameter.tolist() for parameter in model.parameters()], code, work

    before, marked = hooks(), {}
    watchers = [
        At(lambda *_, batch=batch: marked.update({batch: step_is_marked()}), batch) for batch in (1, 6, 11)
    ]
    with_us, without = train(profiler := ModuleProfiler(), *watchers), train()
    assert with_us == without
    assert len(without[1]) == 2
    assert "net.2.fc" in rows(profiler.last_profile)
    assert marked == {1: (False, False), 6: (True, True), 11: (False, False)}
    assert hooks() == before


@pytest.mark.parametrize("batches", [2, 10], ids=["compiled in the window", "compiled before"])
@pytest.mark.filterwarnings("ignore:lt_modprof.*first step")
def test_dynamo_does_not_see_our_frames_when_it_runs_backward(tmp_path, monkeypatch, batches):
    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch):
            self.net(batch).square().mean().backward()

    convert, files = ConvertFrame.__call__, set()

    def note_file(self, frame, *args, **kwargs):
        files.add(Path(frame.f_code.co_filename))
        assert PACKAGE not in Path(frame.f_code.co_filename).parents  # or it may wait for its own lock
        return convert(self, frame, *args, **kwargs)

    monkeypatch.setattr(ConvertFrame, "__call__", note_file)
    profiler, _ = fit(tmp_path, function(Manual()), loader(batches))
    assert Path(__file__) in files
    assert not [file for file in files if PACKAGE in file.parents]
    assert products(profiler.last_profile, "backward") == {"net.0.fc": 1, "net.1.fc": 2}


def test_we_keep_no_model_or_graph_alive(tmp_path, cache):
    gc.collect()
    model, earlier = whole(Model()), len(known_graphs.alive())
    fit(tmp_path, model)
    assert len(known_graphs.alive()) == earlier + 2
    block = weakref.ref(model.net._orig_mod[0])
    del model
    gc.collect()
    assert block() is None
    cache.restart()
    gc.collect()
    assert len(known_graphs.alive()) <= earlier


def test_a_warm_cache_of_ours_gives_the_same_rows_and_serves_a_run_without_us(tmp_path, cache):
    profiled(tmp_path, whole(Model()))
    cache.restart()
    assert_sees_inside(profiled(tmp_path, whole(Model())))
    assert cache.hits_and_misses() == (2, 0)

    cache.restart()
    new_trainer(tmp_path).fit(whole(Model()), loader(2))
    assert cache.hits_and_misses() == (2, 0)
    texts = {text for entry in cache.entries().values() for _, text, _ in pickletools.genops(entry)}
    assert not [text for text in texts if isinstance(text, str) and text.startswith("lt_modprof")]


def test_a_second_fit_of_a_new_model_reuses_the_graphs(tmp_path):
    models = [whole(Model()), whole(Model())]
    for model in models:
        assert_sees_inside(profiled(tmp_path, model))
    assert counters["stats"]["unique_graphs"] == 1


def test_the_cache_knows_no_names_so_we_store_none(tmp_path, cache):
    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.squash = nn.Linear(WIDTH, WIDTH), nn.Tanh()

        def forward(self, x):
            return x + self.squash(self.dense(x))

    class Regrouped(Renamed):
        def forward(self, x):
            return x + self.dense(x).tanh()

    profiled(tmp_path, whole(Model()))
    cache.restart()
    renamed = profiled(tmp_path, whole(Model(nn.Sequential(Renamed(), Renamed()))))
    assert cache.hits_and_misses() == (2, 0)
    assert products(renamed, "forward") == {"net.0.dense": 1, "net.1.dense": 1}
    cache.restart()
    regrouped = compiled_again(tmp_path, whole(Model(nn.Sequential(Regrouped(), Regrouped()))))
    assert set(calls(regrouped)) == {"", "net", "net.0", "net.0.dense", "net.1", "net.1.dense"}
    assert products(regrouped, "backward") == {"net.0.dense": 1, "net.1.dense": 2}
    cache.restart()
    assert_sees_inside(profiled(tmp_path, whole(Model())))
    assert cache.hits_and_misses() == (2, 0)


def assert_is_one_row(result, advice):
    assert set(rows(result)) == {"", "net"}
    assert products(result, "forward") == {"net": 2}
    assert products(result, "backward") == {"net": 3}
    assert " ".join(str(result).split()).count(advice) == 1


def test_code_that_ran_before_us_is_one_row_and_a_line(tmp_path):
    model = whole(Model())
    model.training_step(next(iter(loader())))  # its backward graph is not compiled until it is needed
    with pytest.warns(UserWarning, match="only modules inside a compiled region"):
        result = fit(tmp_path, model, watch=["*.fc"])[0].last_profile
    assert_is_one_row(result, "torch.compiler.reset()")
    assert [region.reason for region in result.opaque_regions] == ["earlier"]


@pytest.mark.parametrize("sizes", [[2] * 10, [2, 3, 4] * 4], ids=["one size", "varying sizes"])
@pytest.mark.parametrize("autograd_cache", [True, False], ids=["both caches", "Inductor's alone"])
def test_a_cache_that_was_filled_without_us_costs_one_compilation(tmp_path, cache, sizes, autograd_cache):
    batches = [torch.linspace(-1, 1, size * WIDTH).view(size, WIDTH) for size in sizes]
    graphs = 2 if len(set(sizes)) == 1 else 4

    def train(*callbacks):
        cache.restart()
        torch.manual_seed(0)
        model = whole(Model())
        with our_warnings() as texts, torch._functorch.config.patch(enable_autograd_cache=autograd_cache):
            new_trainer(tmp_path, *callbacks).fit(model, DataLoader(batches, batch_size=None))
        return [parameter.tolist() for parameter in model.parameters()], texts

    def assert_compiled_nothing():
        assert cache.hits_and_misses() == (graphs, 0)
        assert counters["aot_autograd"]["autograd_cache_hit"] == (graphs // 2 if autograd_cache else 0)

    weights, _ = train()
    yesterdays = cache.files()
    same_weights, (text,) = train(profiler := ModuleProfiler())
    assert same_weights == weights
    assert "compiles its cached code once more" in text
    assert_sees_inside(profiler.last_profile)
    todays = cache.files()
    assert len(todays) == 2 * graphs
    assert yesterdays.items() < todays.items()

    profiler = ModuleProfiler()
    assert train(profiler) == (weights, [])
    assert_sees_inside(profiler.last_profile)
    assert_compiled_nothing()
    assert train() == (weights, [])
    assert_compiled_nothing()
    assert cache.files() == todays


def test_two_ranks_share_a_cache_that_was_filled_without_us(tmp_path):
    script = Path(__file__).parents[1] / "support/shared_cache.py"
    ranks = [subprocess.Popen([sys.executable, script, rank, tmp_path]) for rank in "01"]
    try:
        assert [each.wait(timeout=600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    told = []
    for rank in "01":
        without, first, second = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert without["gradients"] == first["gradients"] == second["gradients"]
        assert first["products"] == second["products"] == {"0.fc": 1, "1.fc": 1}
        assert (second["cache"], second["warnings"]) == ([2, 0], [])
        told += first["warnings"]
    assert told and all("once more" in text for text in told)


def test_a_cache_that_cannot_be_written_keeps_its_hits(tmp_path, cache, monkeypatch):
    new_trainer(tmp_path).fit(whole(Model()), loader(2))
    cache.restart()
    access = os.access  # root may write to any folder
    monkeypatch.setattr(os, "access", lambda path, *args: path != str(cache.folder) and access(path, *args))
    assert_is_one_row(profiled(tmp_path, whole(Model())), "TORCHINDUCTOR_CACHE_DIR")
    assert cache.hits_and_misses() == (2, 0)


def test_a_cache_that_raises_on_a_miss_keeps_its_hits(tmp_path, cache):
    with torch._functorch.config.patch(enable_autograd_cache=True, strict_autograd_cache=True):
        new_trainer(tmp_path).fit(whole(Model()), loader(2))
        cache.restart()
        profiled(tmp_path, whole(Model()))
    assert cache.hits_and_misses() == (2, 0)


def fail(*args, **kwargs):
    raise KeyError("changed")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (inductor, "_hook_code_generation"),
        (traced_calls, "members_of"),
        (kernel_owners, "_operations"),
        (inductor, "_attach_notes"),
        (inductor, "_register"),
        (call_sites, "marked_twin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_if_a_hook_raises_compilation_goes_on_and_is_not_repeated(tmp_path, cache, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, fail)
    assert_is_one_row(profiled(tmp_path, whole(Model())), "KeyError: 'changed'")
    cache.restart()
    assert_is_one_row(profiled(tmp_path, whole(Model())), "force_eager=True")
    assert cache.hits_and_misses() == (2, 0)


def test_if_a_cache_hook_raises_the_cache_serves_as_it_would(tmp_path, cache, monkeypatch):
    new_trainer(tmp_path).fit(whole(Model()), loader(2))
    cache.restart()
    monkeypatch.setattr(compile_cache, "read_notes", fail)
    assert_is_one_row(profiled(tmp_path, whole(Model())), "KeyError: 'changed'")
    assert cache.hits_and_misses() == (2, 0)


def test_if_an_internal_is_missing_compilation_goes_on(tmp_path, monkeypatch):
    model = whole(Model(blocks()))
    with monkeypatch.context() as missing:  # while we look for it: torch itself cannot do without
        missing.delattr(torch, "_TorchCompileInductorWrapper")
        result = fit(tmp_path, model, callbacks=[At(lambda *_: missing.undo(), batch=0)])[0].last_profile
    assert_is_one_row(result, "_TorchCompileInductorWrapper")
