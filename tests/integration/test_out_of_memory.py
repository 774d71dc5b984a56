"""Running out of memory, in each way in. The CPU's allocator refuses a petabyte as a GPU's would."""

import gc
import traceback
import weakref

import pytest
import torch
from lora import BLOCKS, lora_model, lora_trainer
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Model, blocks, fit, loader, our_warnings

from lt_modprof import load, profile
from lt_modprof.capture import oom_facts, size_limit
from lt_modprof.huggingface import ModuleProfilerCallback
from lt_modprof.recording import out_of_memory


class Greedy(nn.Module):
    """Asks for too much in one of its calls, counted from 0."""

    def __init__(self, call, inner=None):
        super().__init__()
        self.calls_left, self.inner = call, inner or nn.Tanh()

    def forward(self, x):
        self.calls_left -= 1
        if self.calls_left == -1:
            self.input = weakref.ref(x)
            try:
                torch.empty(1 << 50, dtype=torch.uint8)
            except RuntimeError as error:
                self.error = error
                raise
        return self.inner(x)


@pytest.fixture(autouse=True)
def time_for_a_loaded_machine(monkeypatch):
    monkeypatch.setattr(out_of_memory, "_ALLOWANCE_S", 60)


def fail(capsys, run):
    with pytest.raises(RuntimeError, match="can't allocate memory") as caught:
        run()
    said = capsys.readouterr().err
    return caught.value, said[said.index("lt_modprof: out of memory") :]


def loop(net, session):
    optimizer = torch.optim.Adam(net.parameters())
    with session:
        for batch in loader():
            optimizer.zero_grad()
            net(batch).sum().backward()
            optimizer.step()
            session.step()


@pytest.mark.parametrize(("batch", "steps"), [(1, None), (5, None), (7, 2), (9, 3)])
def test_lightning_before_inside_and_after_the_window(tmp_path, capsys, batch, steps):
    net = blocks().append(Greedy(batch))
    with our_warnings() as warned:
        error, said = fail(capsys, lambda: fit(tmp_path, Model(net)))
    assert error is net[2].error and error.__context__ is None and not warned
    assert "Running: forward of net.2 (Greedy), on [2,8].\nBatch: [2,8]\n" in said
    assert "net.N.fc 576 B 576 B 1.1 KiB 2.3 KiB" in " ".join(said.split())
    assert ("Kept 2 whole steps of the open window." in said) == (batch == 7)
    if steps is None:
        assert not list(tmp_path.rglob("*.json*"))
    else:
        assert (load(tmp_path).steps, load(tmp_path).run.step) == (steps, 5)


def test_in_a_validation_that_is_not_profiled(tmp_path, capsys):
    net = blocks().append(Greedy(2))
    _, said = fail(capsys, lambda: fit(tmp_path, Model(net), loader(2), loader(2), wait=0, warmup=1))
    assert "in validation.\nRunning: forward of net.2 (Greedy), on [2,8].\nThe model's input: [2,8]" in said


def test_a_plain_loop_keeps_its_steps_and_no_tensor(tmp_path, capsys):
    net = blocks().append(Greedy(6))
    session = profile(net, tmp_path)
    error, said = fail(capsys, lambda: loop(net, session))
    assert "after 6 batches.\nRunning: forward of 2 (Greedy), on [2,8].\nBatch: [2,8]\n" in said
    assert "N.fc 576 B 0 B 1.1 KiB" in " ".join(said.split())
    assert session.last_profile.steps == load(tmp_path).steps == 1
    assert net[2].input() is not None
    traceback.clear_frames(error.__traceback__)  # as people do before they try a smaller batch
    gc.collect()
    assert net[2].input() is None


def test_recomputation(tmp_path, capsys):
    net = nn.Sequential(nn.Linear(8, 8), Greedy(1))

    def run():
        with profile(net, tmp_path):
            checkpoint(net, torch.ones(3, 8), use_reentrant=False).sum().backward()

    assert "Running: recompute of 1 (Greedy), on [3,8]." in fail(capsys, run)[1]


def test_a_window_that_would_take_long_to_save_is_given_up(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(size_limit, "_QUICK_OPERATIONS", 10)
    net = blocks().append(Greedy(7))
    _, said = fail(capsys, lambda: loop(net, profile(net, tmp_path)))
    assert "Not kept, since saving would take seconds: 2 whole steps" in said
    assert not list(tmp_path.rglob("*.json*"))


def test_without_time_for_the_analysis_the_raw_trace_is_kept(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(out_of_memory, "_ALLOWANCE_S", 0)
    net = blocks().append(Greedy(7))
    with our_warnings():
        fail(capsys, lambda: loop(net, profile(net, tmp_path)))
    assert load(tmp_path).steps == 2


def test_a_failure_of_ours_leaves_the_exception_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(oom_facts, "measure_state", None)
    net = blocks().append(Greedy(7))
    with our_warnings() as warned, pytest.raises(RuntimeError) as caught:
        loop(net, profile(net, tmp_path))
    assert caught.value is net[2].error
    assert "could not report where memory ran out" in warned[0]
    assert load(tmp_path).steps == 2


def test_other_errors_get_no_report(tmp_path, capsys):
    with pytest.raises(RuntimeError, match="shapes"), profile(net := blocks(), tmp_path):
        net(torch.ones(2, 3))
    assert "lt_modprof" not in capsys.readouterr().err


def test_hugging_face(tmp_path, capsys):
    model, callback = lora_model(), ModuleProfilerCallback(profile_memory=True)
    mlp = model.get_submodule(f"{BLOCKS}.1.mlp")
    mlp.act = Greedy(7, mlp.act)
    error, said = fail(capsys, lora_trainer(tmp_path, callback, model=model).train)
    assert error is mlp.act.error
    assert said.count("out of memory") == 1
    assert f"Running: forward of {BLOCKS}.1.mlp.act (Greedy), on [2," in said
    assert "\nBatch: [2," in said and "for backward. The most:" in said
    root = callback.last_profile.modules[0]
    trained = [each for each in model.parameters() if each.requires_grad]
    assert (callback.last_profile.steps, root.gradient_bytes) == (2, sum(each.nbytes for each in trained))
    assert root.optimizer_bytes == 2 * root.gradient_bytes + 4 * len(trained)
