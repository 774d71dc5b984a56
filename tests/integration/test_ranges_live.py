"""The user's ranges, torchmetrics and torch's bad JSON, recorded by the real profiler on a CPU."""

import copy
import gzip
import json
import pickle

import pytest
import torch
import torchmetrics
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Model, Planted, fit, our_warnings, owners_of, profile_steps, rows

from lt_modprof import load
from lt_modprof.reporters.folded_stacks import folded_stacks


class InRange(nn.Module):
    def __init__(self, name="mix", reentrant=None):
        super().__init__()
        self.name, self.reentrant = name, reentrant
        self.fc, self.planted = nn.Linear(WIDTH, WIDTH), Planted(0.004, 0.008)

    def body(self, x):
        with record_function(self.name):
            x = self.planted(self.fc(x)).sin()
        return x.tanh()

    def forward(self, x):
        if self.reentrant is None:
            return self.body(x)
        return checkpoint(self.body, x.requires_grad_(), use_reentrant=self.reentrant)


def one_step(folder, model, **options):
    return profile_steps(folder, model, lambda: model(torch.ones(2, WIDTH)).sum().backward(), **options)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_range_holds_its_forward_backward_and_recompute(tmp_path, reentrant):
    model = nn.Sequential(InRange(reentrant=reentrant))
    result = one_step(tmp_path, model)
    (row,) = result.ranges
    assert (row.name, row.module, row.calls, row.cuda_ms) == ("mix", "0", 1, None)
    planted = rows(result)["0.planted"].cpu
    assert row.backward_cpu_ms >= planted.backward_ms + planted.recompute_ms >= 8
    assert rows(result)["0"].cpu.total_ms > row.cpu_ms >= row.backward_cpu_ms + 4
    inside = {op.name for op in result.operators if op.ranges}
    assert inside >= {"aten::sin", "SinBackward0", "AddmmBackward0"}
    assert not inside & {"aten::tanh", "TanhBackward0", "SumBackward0"}


def quoted(text):
    """torch 2.14 writes a single quote in place of a double one."""
    return text.replace("'", '"')


def test_quotes_in_a_range_a_class_a_file_and_a_folder_lose_nothing(tmp_path):
    code = {}
    exec(compile("def forward(self, x):\n    return x.cos()", 'my "best" model.py', "exec"), code)
    odd = type('Odd"One', (nn.Module,), {"forward": code["forward"]})
    model, folder = nn.Sequential(InRange('load "a"'), odd()), tmp_path / 'run "1"'
    with our_warnings() as warned:
        result = one_step(folder, model, with_stack=True, record_shapes=True)
    assert not warned
    assert [quoted(row.name) for row in result.ranges] == ['load "a"']
    assert rows(result)["1"].type == 'Odd"One'
    assert 'my "best" model.py' in next(
        quoted(op.source) for op in result.operators if op.name == "aten::cos"
    )
    assert any(
        'load "a"' in line and "SinBackward0" in line for line in quoted(folded_stacks(result)).splitlines()
    )
    (stored,) = folder.rglob("*.pt.trace.json.gz")
    events = json.loads(gzip.decompress(stored.read_bytes()))["traceEvents"]
    assert any(quoted(event.get("name", "")) == 'load "a"' for event in events)


def test_torchs_own_export_with_quotes_loads(tmp_path):
    with torch.profiler.profile() as profiler, record_function('load "a"'):
        torch.ones(2).sin()
    profiler.export_chrome_trace(str(tmp_path / 'a "b".json'))
    assert [quoted(row.name) for row in load(tmp_path / 'a "b".json').ranges] == ['load "a"']


class WithMetrics(Model):
    def __init__(self):
        super().__init__()
        self.error, self.called = torchmetrics.MeanAbsoluteError(), torchmetrics.MaxMetric()
        self.group = torchmetrics.MetricCollection({"cosine": torchmetrics.CosineSimilarity()})

    def training_step(self, batch):
        output = self.net(batch)
        self.error.update(output.detach(), batch)
        self.group.update(output.detach(), batch)
        self.called(batch)
        return output.square().mean()


def test_a_metrics_update_goes_to_its_row_and_changes_nothing(tmp_path):
    model = WithMetrics()
    twin = copy.deepcopy(model)
    with our_warnings() as warned:
        result = fit(tmp_path, model)[0].last_profile
    assert not warned
    assert owners_of(result, "aten::abs") == {"error"}
    assert [rows(result)[name].calls for name in ("error", "group.cosine", "called")] == [1, 1, 1]
    assert "__getattribute__" not in vars(type(model.error))
    fit(tmp_path, twin, wait=100)
    assert model.error.compute() == twin.error.compute()


def test_a_metric_can_be_copied_pickled_and_compiled_in_a_window(tmp_path):
    model, graphs = nn.ModuleDict({"total": torchmetrics.SumMetric(nan_strategy="disable")}), []
    compiled = torch.compile(lambda x: model.total.update(x), backend=lambda g, _: graphs.append(g) or g)
    counts, copies = [], []

    def step():
        model.total.reset()  # dynamo guards on the number of updates
        compiled(torch.ones(()))
        model.total.update(torch.ones(()))
        copies.extend([copy.deepcopy(model.total), pickle.loads(pickle.dumps(model.total))])
        counts.append(len(graphs))

    for _ in range(3):
        step()
    result = profile_steps(tmp_path, model, step, active=2)
    step()
    assert counts[0] == counts[-1] > 0
    assert rows(result)["total"].calls == 1
    for each in copies:
        each.update(torch.ones(()))
    assert model.total.compute() == 2
    assert [each.compute() for each in copies] == [3] * 14
