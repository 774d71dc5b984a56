"""Memory by module on the CPU, against torch's own hooks and against really checkpointing."""

import csv
import io
from functools import partial

import pytest
import torch
from msgspec.structs import replace
from saved_tensors import saved_by_hooks
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Model, fit, profile_steps, rows

from lt_modprof import diff, load
from lt_modprof.profiles.merging import merge
from lt_modprof.reporters.tidy_tables import to_csv

WIDTH, WORDS = 32, 20_000
TOKENS = torch.arange(16 * 64).view(16, 64)


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True) for _ in range(4)
        )
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))
        self.head[2].weight = self.head[0].weight
        self.unused = nn.Linear(WIDTH, WIDTH)
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.head(self.frozen(x)).square().mean()


def train(folder, net):
    optimizer = torch.optim.Adam(each for each in net.parameters() if each.requires_grad)

    def step():
        net(TOKENS).backward()
        optimizer.step()
        optimizer.zero_grad()

    return profile_steps(folder, net, step, profile_memory=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), Net())


@pytest.fixture(scope="module")
def checkpointed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("checkpointed"), Net(reentrant=False))


def size_of(module):
    return sum(each.nbytes for each in module.parameters())


def test_saved_bytes_are_those_that_torchs_hooks_see(plain):
    net = Net()
    expected, found = saved_by_hooks(net, lambda: net(TOKENS), [TOKENS]), rows(plain)
    assert expected["layers.0.self_attn"] > 0 == expected["head.2"]
    for name in found.keys() - {"layers"}:  # a ModuleList is never called
        assert found[name].saved_bytes == pytest.approx(expected[name], abs=64), name
    assert found["layers"].saved_bytes == sum(found[f"layers.{index}"].saved_bytes for index in range(4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_keeps_only_its_input(tmp_path, checkpointed, reentrant):
    found = rows(train(tmp_path, Net(reentrant)) if reentrant else checkpointed)
    inputs = 4 * TOKENS.numel() * WIDTH * 4
    outside = found["head"].saved_bytes + TOKENS.numel() * WIDTH * 4  # and what `square` saves
    assert found[""].saved_bytes - outside == pytest.approx(inputs, rel=0.05)  # and the generator's state
    assert found["layers.1.linear2"].saved_bytes == 0


def test_parameters_gradients_and_optimizer_state(plain):
    net, found = Net(), rows(plain)
    embed = found["embed"]
    assert (embed.parameter_bytes, embed.gradient_bytes) == (WORDS * WIDTH * 4,) * 2
    assert embed.optimizer_bytes == 2 * embed.parameter_bytes + 4  # and Adam's step counter
    assert (found["frozen"].gradient_bytes, found["frozen"].optimizer_bytes) == (0, 0)
    assert found["head"].parameter_bytes == size_of(net.head)  # a tied weight counts once
    assert found["layers.0.self_attn"].parameter_bytes == size_of(net.layers[0].self_attn)
    assert found[""].parameter_bytes == size_of(net)
    assert found[""].gradient_bytes == size_of(net) - size_of(net.frozen) - size_of(net.unused)
    assert plain.gradients_estimated


def test_lightning_has_its_gradients_measured(tmp_path):
    model = Model()
    result = fit(tmp_path, model, profile_memory=True)[0].last_profile
    root = rows(result)[""]
    assert (root.parameter_bytes, root.gradient_bytes, result.gradients_estimated) == (576, 576, False)
    assert root.optimizer_bytes == 2 * 576 + 4 * 4
    assert "modprof/step/peak_memory_mib" not in result.metrics()  # it is a GPU's


def test_what_is_unknown_is_absent(tmp_path):
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    retained = profile_steps(
        tmp_path, net, lambda: net(torch.ones(2, 8)).sum().backward(retain_graph=True), profile_memory=True
    )
    row = rows(retained)[""]
    assert (row.saved_bytes, row.optimizer_bytes, row.gradient_bytes) == (None, None, size_of(net))


def test_the_advice_comes_true(plain, checkpointed):
    best = plain.memory_peak.checkpointing[0]
    assert (best.modules, best.instances) == (("layers.N",), 4)
    assert best.peak_saving_bytes == pytest.approx(
        plain.memory_peak.bytes - checkpointed.memory_peak.bytes, rel=0.05
    )
    assert best.added_ms == pytest.approx(rows(plain)["layers"].cpu.forward_ms)
    assert ("layers.N",) not in [each.modules for each in checkpointed.memory_peak.checkpointing]


def test_blocks_of_one_class_and_unequal_size_are_advised_together(tmp_path):
    class Wide(nn.Sequential):
        def __init__(self, inner):
            super().__init__(nn.Linear(8, inner), nn.GELU(), nn.Linear(inner, 8))

    net, x = nn.Sequential(*(Wide(inner) for inner in (64, 65, 66, 67, 68, 69))), torch.ones(512, 8)

    def checkpointed():
        y = x
        for block in net:
            y = checkpoint(block, y, use_reentrant=False)
        y.sum().backward()

    before, after = (
        profile_steps(tmp_path, net, step, profile_memory=True)
        for step in (lambda: net(x).sum().backward(), checkpointed)
    )
    saving = before.memory_peak.bytes - after.memory_peak.bytes
    assert before.memory_peak.checkpointing[0].peak_saving_bytes == pytest.approx(saving, rel=0.1)
    assert "* Checkpoint each Wide (6 modules)" in str(before)


def test_a_cast_of_the_input_is_no_saving(tmp_path):
    """A checkpoint would keep the wider original in its place."""
    net, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8))), torch.ones(2048, 16)

    def step(call):
        y = x
        with torch.autocast("cpu", torch.bfloat16):
            for layer in net:
                y = nn.functional.gelu(call(layer, y)).float()
        y.sum().backward()

    before, after = (
        profile_steps(tmp_path, net, partial(step, call), profile_memory=True)
        for call in (lambda layer, y: layer(y), partial(checkpoint, use_reentrant=False))
    )
    assert after.memory_peak.bytes > before.memory_peak.bytes
    assert before.memory_peak.checkpointing == ()


def test_compiled_code_is_not_said_to_gain_nothing(plain):
    without_options = replace(plain, memory_peak=replace(plain.memory_peak, checkpointing=()))
    assert "by under 5%" in str(without_options)
    root, *others = plain.modules
    compiled = replace(without_options, modules=(replace(root, compiled=True), *others))
    assert "by under 5%" not in str(compiled) and "force_eager=True" in str(compiled)


def test_ranks_give_their_mean_and_the_fullest_ones_peak(plain, checkpointed):
    ranks = [
        replace(each, run=replace(each.run, rank=rank, world_size=2), peak_memory_bytes=100 + rank)
        for rank, each in enumerate([checkpointed, plain])
    ]
    merged = merge(ranks)
    assert (merged.memory_peak, merged.peak_memory_bytes) == (plain.memory_peak, 101)
    assert rows(merged)[""].saved_bytes == sum(rows(each)[""].saved_bytes for each in ranks) / 2
    assert rows(merged)[""].parameter_bytes == rows(plain)[""].parameter_bytes


def test_the_peak_adds_up(plain):
    parts = {part.kind: part.bytes for part in plain.memory_peak.parts}
    assert sum(parts.values()) == plain.memory_peak.bytes
    assert parts["activations"] == pytest.approx(rows(plain)[""].saved_bytes, rel=0.05)


def test_text_tables_and_files(plain, checkpointed, tmp_path):
    lines = str(checkpointed).splitlines()
    first = next(index for index, line in enumerate(lines) if line.startswith("memory, without children"))
    assert " ".join(lines[first + 2].split()) == "embed 0 B 2.4 MiB ~2.4 MiB 4.9 MiB 9.8 MiB"
    assert max(map(len, lines[first:])) <= 100
    assert "* Checkpoint layers.N (4 modules): the peak falls by about" in str(plain)
    embed = next(row for row in csv.DictReader(io.StringIO(to_csv(plain))) if row["name"] == "embed")
    assert float(embed["parameter_bytes"]) == WORDS * WIDTH * 4
    plain.save(tmp_path / "saved.json")
    assert load(tmp_path / "saved.json") == plain


def test_diff_compares_memory(plain, checkpointed):
    changes = diff(plain, checkpointed)
    found = {(each.module, each.quantity): each.after_bytes - each.before_bytes for each in changes.memory}
    assert found[None, "peak"] == checkpointed.memory_peak.bytes - plain.memory_peak.bytes < 0
    assert found[None, "parameter_bytes"] == 0
    assert found["layers.N.linear2", "saved_bytes"] == -4 * TOKENS.numel() * 4 * WIDTH * 4
    assert {quantity for module, quantity in found if module is not None} == {"saved_bytes"}
    assert "layers.N.linear2 for backward 2.0 MiB 0 B -2.0 MiB" in " ".join(str(changes).split())
    assert not [each for each in diff(plain, plain).memory if each.module is not None]
