"""Modules that run, and that `model.modules()` does not list or that are never called."""

import copy
import gc
import pickle
import sys
import types
import weakref
from collections import Counter

import lightning
import pytest
import torch
import torchmetrics
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn import functional
from torch.utils.data import DataLoader
from training import (
    WIDTH,
    Block,
    Model,
    Planted,
    blocks,
    fit,
    loader,
    our_warnings,
    owners_of,
    profile_steps,
    rows,
)

from lt_modprof import profile
from lt_modprof.capture import module_names
from lt_modprof.profiles.folding import fold
from lt_modprof.reporters.sections.notes import notes

X = torch.ones(2, WIDTH)


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Net(nn.Module):
    """Runs `extra(net, x)` beside its own layer."""

    def __init__(self, extra, **attributes):
        super().__init__()
        self.fc, self.extra = linear(), extra
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.extra(self, self.fc(x)).sum()


def run(folder, net, **options):
    return profile_steps(folder, net, lambda: net(X).backward(), active=2, **options)


def calls(result):
    return {row.name: (row.type, row.calls) for row in result.modules if row.name not in ("", "fc")}


def test_a_module_that_is_named_only_when_it_runs_can_be_watched(tmp_path):
    class Regularised(Model):
        def training_step(self, batch):
            return super().training_step(nn.Softsign()(batch))

    with our_warnings() as warned:
        _, trainer = fit(tmp_path, Regularised(), watch="Softsign")
    assert trainer.callback_metrics["modprof/total_cpu_ms/Softsign"] > 0
    assert not warned


def test_a_teacher_in_a_list_has_its_own_time(tmp_path):
    class Student(Model):
        def training_step(self, batch):
            with torch.no_grad():
                self.teachers[0](batch)
            return super().training_step(batch)

    model = Student()
    model.teachers = [Planted(forward=0.05)]
    result = fit(tmp_path, model, loader(3), wait=0, warmup=1, active=2)[0].last_profile
    top = result.top(1)[0]
    assert (top.name, top.type, top.calls) == ("teachers.0", "Planted", 1)
    assert top.cpu.self_forward_ms >= 50
    assert rows(result)[""].cpu.forward_ms > top.cpu.forward_ms


@pytest.mark.parametrize(
    ("held", "reach", "name"),
    [
        (lambda m: (m,), lambda h: h[0], "held.0"),
        (lambda m: {"a.b": m}, lambda h: h["a.b"], "held.a_b"),
        (lambda m: {object(): m}, lambda h: next(iter(h.values())), "held.0"),
        (lambda m: {"x": [None, m]}, lambda h: h["x"][1], "held.x.1"),
        (lambda m: types.SimpleNamespace(vae=m), lambda h: h.vae, "held.vae"),
        (lambda m: {m}, lambda h: next(iter(h)), "Block"),
        (lambda m: lambda: m, lambda h: h(), "Block"),
    ],
)
def test_a_module_is_named_by_what_holds_it_or_else_by_its_class(tmp_path, held, reach, name):
    result = run(tmp_path, Net(lambda net, x: reach(net.held)(x), held=held(Block())))
    assert calls(result)[name] == ("Block", 1)
    assert owners_of(result, "AddmmBackward0") == {"fc", f"{name}.fc"}


def test_equal_modules_in_a_list_fold_and_their_names_ignore_the_order_of_calls(tmp_path):
    net = Net(lambda net, x: net.heads[0](net.heads[2](net.heads[2](x))), heads=[*blocks(3)])
    result = run(tmp_path, net)
    assert [rows(result)[f"heads.{index}"].calls for index in (0, 2)] == [1, 2]
    assert {row.name: row.calls for row in fold(result.modules)}["heads.N.fc"] == 3


def test_globals_go_by_their_variables_but_never_by_a_name_of_the_models(tmp_path, monkeypatch):
    teachers, other = [Block(), Block()], Block()
    for name, value in {"teachers": teachers, "each": teachers[1], "fc": other}.items():
        monkeypatch.setattr(sys.modules[__name__], name, value, raising=False)
    found = calls(run(tmp_path, Net(lambda _, x: other(teachers[1](x)))))
    assert {name for name, (kind, _) in found.items() if kind == "Block"} == {"teachers.1", "fc_"}


def test_modules_on_the_trainer_and_on_callbacks(tmp_path):
    class Average(lightning.Callback):
        def on_fit_start(self, trainer, model):
            trainer.ref_model, self.net = Block(), Block()

        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            self.net = copy.deepcopy(self.net)
            self.net(trainer.ref_model(batch))

    result = fit(tmp_path, callbacks=[Average()])[0].last_profile
    assert owners_of(result, "aten::linear") == {"net.0.fc", "net.1.fc", "ref_model.fc", "Average.net.fc"}
    assert rows(result)["Average.net"].calls == 1


def test_modules_made_in_each_step_have_one_row_and_die_at_once(tmp_path):
    alive = []

    def extra(net, x):
        net.head, net.kept = linear(), [nn.Tanh()]
        made = [net.head, net.kept[0], nn.Softmax(-1), nn.Softmax(-1), nn.GELU()]
        assert not any(each() for each in alive)
        alive[:] = map(weakref.ref, made)
        for module in made:
            x = module(x)
        return x

    gc.disable()  # so that only a reference of ours could keep one
    try:
        result = run(tmp_path, Net(extra))
    finally:
        gc.enable()
    assert calls(result) == {
        "head": ("Linear", 1),
        "kept": ("list", 0),
        "kept.0": ("Tanh", 1),
        "Softmax": ("Softmax", 2),
        "GELU": ("GELU", 1),
    }
    assert owners_of(result, "GeluBackward0") == {"GELU"}


def test_nameless_sequentials_keep_apart_whichever_runs_first(tmp_path):
    def names(folder, order):
        pair = [nn.Sequential(linear()), nn.Sequential(nn.Tanh())][::order]
        return calls(run(folder, Net(lambda _, x: pair[1](pair[0](x)))))

    found = names(tmp_path / "a", 1)
    assert found == names(tmp_path / "b", -1)
    assert Counter(found.values()) == {("Sequential", 1): 2, ("Linear", 1): 1, ("Tanh", 1): 1}


def test_a_slice_of_a_sequential_stays_a_part_of_it(tmp_path):
    found = rows(run(tmp_path, Net(lambda net, x: net.layers[:1](x), layers=blocks())))
    assert list(found) == ["", "fc", "layers", "layers.0", "layers.0.fc", "layers.0.act"]
    assert found["layers"].cpu.total_ms == pytest.approx(found["layers.0"].cpu.total_ms)


def test_the_number_of_rows_is_bounded(tmp_path, monkeypatch):
    def extra(_, x):
        for number in range(40):
            x = type(f"Made{number}", (nn.Tanh,), {})()(x)
        return x

    monkeypatch.setattr(module_names, "MAX_LATE_NAMES", 10)
    result = run(tmp_path, Net(extra))
    assert len(calls(result)) == 10
    assert sum(op.calls for op in result.operators if (op.module, op.name) == ("", "aten::tanh")) == 30


def test_the_search_runs_no_code_of_the_users_and_stores_nothing(tmp_path):
    touched = []

    class Touchy(dict):
        def __getattribute__(self, name):
            touched.append(name)
            return super().__getattribute__(name)

        def __iter__(self):
            touched.append("__iter__")
            return super().__iter__()

    teacher, looped = Block(), [list(range(10**5))] * 10**4
    looped.insert(0, looped)
    before = pickle.dumps(teacher)

    def extra(_, x):
        assert pickle.dumps(teacher) == before
        with torch.no_grad():
            return x * 0 + teacher(x)

    net = Net(lambda net, x: x + extra(net, x), data=looped, held=Touchy(a=teacher))
    touched.clear()
    assert calls(run(tmp_path, net))["held.a"] == ("Block", 1)
    assert not touched


def test_a_datasets_transforms_stay_a_part_of_loading(tmp_path):
    net, transform = Block(), nn.Sigmoid()
    with profile(net, tmp_path, wait=1, warmup=0, active=2) as session:
        for batch in DataLoader([X] * 3, collate_fn=lambda items: transform(items[0])):
            net(batch)
            session.step()
    assert {op.phase for op in session.last_profile.operators if op.name == "aten::sigmoid"} == {"data"}


def test_a_metric_in_a_dictionary(tmp_path):
    def extra(net, x):
        net.metrics["mean"].update(x.detach())
        return x

    assert (
        calls(run(tmp_path, Net(extra, metrics={"mean": torchmetrics.MeanMetric()})))["metrics.mean"][1] == 1
    )


def test_a_teacher_that_is_called_beside_the_model_is_no_part_of_it(tmp_path):
    net, teacher = Block(), Planted(forward=0.02)
    result = profile_steps(tmp_path, net, lambda: net(teacher(X)), profile_memory=True)
    found = rows(result)
    assert (found["Planted"].parent, found["Planted"].parameter_bytes) == (None, None)
    assert found[""].cpu.forward_ms == pytest.approx(
        sum(found[name].cpu.self_ms for name in ("", "fc", "act"))
    )
    assert "Planted" in result._repr_html_() and "Planted" in str(result)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_nothing_is_compiled_again(tmp_path, backend):
    def train(step):
        torch._dynamo.reset()
        counter, teacher = CompileCounter(), Block()

        def compile_graph(graph, inputs):
            counter(graph, inputs)
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        # Dynamo still watches what this calls, and so it watches us name the teacher.
        uncompiled = torch.compiler.disable(lambda x: teacher(x), recursive=False)

        def extra(net, x):
            x = nn.Softmax(-1)(net.held[0](x))
            torch._dynamo.graph_break()
            return uncompiled(x)

        net = Net(extra, held=[Block()])
        compiled = torch.compile(lambda: net(X).backward(), backend=compile_graph)
        result = step(net, compiled)
        return result, counter.frame_count, dict(torch._dynamo.utils.counters.pop("frames"))

    torch._dynamo.utils.counters.clear()
    for _ in range(2):  # the first time, dynamo also looks at frames that it skips from then on
        _, *alone = train(lambda _, step: [step() for _ in range(3)])
    result, *profiled = train(lambda net, step: profile_steps(tmp_path, net, step, active=2))
    assert profiled == alone
    assert not [row for row in result.modules if "Graph" in row.type or "lambda" in row.type]


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc, self.weight = nn.Linear(width, width), nn.Parameter(torch.eye(width))

    def encode(self, x):
        return functional.linear(x, self.fc.weight, self.fc.bias).tanh() @ self.weight.T


class Autoencoder(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.encoder, self.head = Encoder(width), nn.Linear(width, 1)

    def loss(self, x):
        return self.head(self.encoder.encode(x)).sum()


def test_parameters_tell_the_modules_that_are_never_called(tmp_path):
    model = Autoencoder()
    result = profile_steps(tmp_path, model, lambda: model.loss(X).backward(), active=2)
    assert owners_of(result, "aten::linear") == owners_of(result, "AddmmBackward0") == {"encoder.fc", "head"}
    assert owners_of(result, "aten::matmul") == owners_of(result, "MmBackward0") == {"encoder"}
    assert owners_of(result, "aten::tanh") == owners_of(result, "TanhBackward0") == {None}
    assert rows(result)["encoder"].calls == 0


def test_parameters_tell_under_a_trainer_too_but_take_nothing_from_a_module_that_is_called(tmp_path):
    class Tied(Model):
        def training_step(self, batch):
            return self.net.loss(batch) + torch.mm(batch, self.net.head.weight.T).sum()

    result = fit(tmp_path, Tied(Autoencoder()))[0].last_profile
    assert owners_of(result, "aten::matmul") == {"net.encoder"}
    assert owners_of(result, "aten::mm") == {""}


def test_a_frozen_modules_large_share_comes_with_its_operators(tmp_path):
    model, x = Autoencoder(512).requires_grad_(False), torch.ones(1024, 512)
    (note,) = [
        each for each in notes(profile_steps(tmp_path, model, lambda: model.loss(x))) if "Operators" in each
    ]
    assert note.startswith("Operators outside all modules' calls take")
    assert "aten::linear (" in note and "aten::matmul (" in note
