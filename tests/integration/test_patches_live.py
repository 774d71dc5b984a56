"""A real run changes nothing that the table of patches lacks, and takes everything back.

It does not ask `Patches`. It compares the libraries' attributes with those of the same run without us.
"""

import os
import pkgutil
import sys
from types import ModuleType

import pytest
import torch
import torchmetrics
from training import At, Model, Rows, blocks, loader, new_trainer

from lt_modprof import ModuleProfiler, profile
from lt_modprof.capture.patch_table import Patch

LIBRARIES = ("torch", "lightning", "torchmetrics", "transformers", "accelerate", "training", "os", "gc")
BETWEEN_WINDOWS, IN_THE_WINDOW = 1, 6  # batches
ABSENT = object()
# Where two have one target, the one for the process was made before the run.
BRIEFEST_FIRST = sorted(Patch, key=lambda each: each.value.lifetime == "process")


def torch_targets():
    for patch in BRIEFEST_FIRST:
        for target in patch.value.targets:
            if target.startswith("torch."):
                yield patch, *target.rsplit(".", 1)


def owners(objects):
    yield from (*objects, *map(type, objects))
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES and issubclass(type(module), ModuleType):
            yield module
            yield from (each for each in list(vars(module).values()) if issubclass(type(each), type))


def snapshot(objects):
    """Each owner's attributes that are code, and the hooks that are no attributes."""
    found = {}
    for owner in owners(objects):
        if id(owner) not in found:
            found[id(owner)] = owner, {name: each for name, each in vars(owner).items() if is_code(each)}
    for owner in objects:  # a proxy is no code, but it has a class of its own
        found[id(owner)][1].update(
            {name: type(each) for name, each in vars(owner).items() if not is_code(each)}
        )
    handler, hooks = torch._dynamo.callback_handler, sys.modules["torch.optim.optimizer"]
    found[id(os.environ)] = os.environ, {name: sys.intern(value) for name, value in os.environ.items()}
    found[id(handler)] = (
        handler,
        {name: len(getattr(handler, name)) for name in ("start_callbacks", "end_callbacks")},
    )
    found[id(hooks)][1]["register_optimizer_step_pre_hook"] = len(hooks._global_optimizer_pre_hooks)
    found[id(hooks)][1]["register_optimizer_step_post_hook"] = len(hooks._global_optimizer_post_hooks)
    return found


def is_code(value):
    return callable(value) or hasattr(type(value), "__get__")


def changes(before, after):
    for key, (owner, earlier) in before.items():
        later = after.get(key, (owner, earlier))[1]
        for name in earlier.keys() | later.keys():
            if earlier.get(name, ABSENT) is not later.get(name, ABSENT):
                yield owner, name


def label(owner, name):
    return f"{vars(owner).get('__name__') or getattr(owner, '__qualname__', type(owner).__name__)}.{name}"


def entry_for(owner, name):
    for patch, path, target in torch_targets():
        if name == target and pkgutil.resolve_name(path) is owner:
            return patch
    if name == "train" and isinstance(owner, type) and torch.nn.Module in owner.__mro__[1:]:
        return Patch.MODEL_MODES
    if getattr(owner, "__module__", label(owner, name)).startswith("torch."):
        return None
    for patch in BRIEFEST_FIRST:
        if patch.covers(name) and not patch.value.targets[0].startswith("torch."):
            return patch
    return None


def with_a_metric():
    net = blocks()
    net[0].metric = torchmetrics.MeanMetric()
    return net


def lightning_run(folder, is_profiled, look):
    model, logger = Model(with_a_metric()), Rows()
    callbacks = [At(lambda *_: look(objects), batch) for batch in (BETWEEN_WINDOWS, IN_THE_WINDOW)]
    if is_profiled:
        callbacks.append(ModuleProfiler(dataloader_workers=True))
    trainer = new_trainer(folder, *callbacks, logger=logger)
    objects = [trainer, trainer.strategy, logger, *callbacks[:2], *model.modules()]
    look(objects)
    trainer.fit(model, loader())
    look(objects)


def hugging_face_run(folder, is_profiled, look):
    pytest.importorskip("peft")
    from lora import ModuleProfilerCallback, TrainerCallback, lora_trainer

    class Looking(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step in (BETWEEN_WINDOWS, IN_THE_WINDOW):
                look(objects)

    callbacks = [Looking(), ModuleProfilerCallback()] if is_profiled else [Looking()]
    trainer = lora_trainer(folder, *callbacks)
    objects = [trainer, trainer.accelerator, trainer.callback_handler, callbacks[0], *trainer.model.modules()]
    look(objects)
    trainer.train()
    look(objects)


def plain_run(folder, is_profiled, look):
    net, data = with_a_metric(), loader()
    optimizer = torch.optim.Adam(net.parameters())
    objects = [optimizer, data, *net.modules()]

    def train(step):
        for index, batch in enumerate(data):
            if index in (BETWEEN_WINDOWS, IN_THE_WINDOW):
                look(objects)
            net(batch).sum().backward()
            optimizer.step()
            step()

    look(objects)
    if is_profiled:
        with profile(net, folder, profile_memory=True, force_eager=True) as session:
            train(session.step)
    else:
        train(lambda: None)
    look(objects)


def changes_in(run, folder, is_profiled):
    """Between windows, in the window, and after the run."""
    snapshots = []
    run(folder, is_profiled, lambda objects: snapshots.append(snapshot(objects)))
    before, *later = snapshots
    return [list(changes(before, each)) for each in later]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lightning_run, {Patch.TRAINER_PROFILER, Patch.LOGGER_METHODS, Patch.METRIC_CALLS}),
        (hugging_face_run, {Patch.TRAINER_METHODS, Patch.CALLBACK_HOOKS, Patch.LOADER_FETCHES}),
        (plain_run, {Patch.OPTIMIZERS_IN_USE, Patch.LOADER_FETCHES, Patch.METRIC_CALLS}),
    ],
)
def test_a_run_changes_only_what_the_table_declares_and_for_no_longer(tmp_path, run, expected):
    run(tmp_path / "first", True, lambda objects: None)  # libraries set themselves up at their first use
    theirs = {label(*change) for moment in changes_in(run, tmp_path / "without", False) for change in moment}
    between, inside, after = (
        {label(*change): entry_for(*change) for change in moment if label(*change) not in theirs}
        for moment in changes_in(run, tmp_path / "with", True)
    )
    assert [name for name, patch in (between | inside).items() if patch is None] == []
    assert {patch.value.lifetime for patch in between.values()} == {"run"}
    assert {Patch.MODULE_CALLS, Patch.PROFILERS_IN_USE, *expected} <= set(inside.values())
    assert after == {}


def test_this_torch_has_every_target():
    added_by_us = {"__setstate__"}
    only_in_some_versions = {"_warn_once"}
    only_with_cuda = {"_cuda_attach_out_of_memory_observer"}
    missing = {name for _, path, name in torch_targets() if not hasattr(pkgutil.resolve_name(path), name)}
    assert missing <= added_by_us | only_in_some_versions | only_with_cuda
