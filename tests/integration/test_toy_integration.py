"""The integration that docs/development.md shows works as it stands."""

import re
from pathlib import Path

import torch
from training import blocks, loader, our_warnings, owners_of

from lt_modprof import load


def test_it_follows_the_schedule_and_logs(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs/development.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, toy := {})
    model = blocks()
    with our_warnings() as warned:
        result = toy["train"](
            model,
            torch.optim.SGD(model.parameters()),
            loader(12),
            3,
            str(tmp_path),
            active=2,
            every_n_epochs=2,
        )
    assert not warned
    assert (result.run.epoch, result.run.step, result.steps, result.budget_steps) == (2, 29, 2, 36)
    assert result.data_wait_ms > 0
    assert len(owners_of(result, "AddmmBackward0")) == 2
    assert load(tmp_path) == result
    printed = capsys.readouterr().out
    assert (printed.count("modprof/step/wall_ms"), printed.count("modprof/epoch/train_s")) == (2, 3)
