"""Each experiment tracker's own way to show an alert."""

import hashlib
import textwrap
from typing import Any

_KEY = "modprof/alert"
_WANDB_TITLE_LENGTH = 63


def to_wandb(run: Any, message: str, step: int) -> None:
    title = f"step {step}: {message}"
    if len(title) > _WANDB_TITLE_LENGTH:  # W&B drops an alert whose title it has just had
        ending = f"... #{hashlib.sha256(message.encode()).hexdigest()[:6]}"
        title = title[: _WANDB_TITLE_LENGTH - len(ending)] + ending
    run.alert(title=title, text=message, level="WARN")


def to_mlflow(client: Any, run_id: str, message: str, step: int) -> None:
    client.set_tag(run_id, _KEY, message)
    number = sum(key.startswith(f"{_KEY}_") for key in client.get_run(run_id).data.tags) + 1
    client.set_tag(run_id, f"{_KEY}_{number}", f"step {step}: {message}")


def to_tensorboard(writer: Any, message: str, step: int) -> None:
    writer.add_text(_KEY, textwrap.indent(message, "    "), step)  # a code block, not Markdown
