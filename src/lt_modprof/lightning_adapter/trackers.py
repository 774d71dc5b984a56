"""Lightning's loggers: where a run's files go, and each tracker's own channel for alerts."""

import hashlib
import os
import textwrap
from typing import TYPE_CHECKING, Any

from lt_modprof.regression.alerts import AlertEvent
from lt_modprof.reporters.terminal import printable
from lt_modprof.trace import storage

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

ALERT_KEY = "modprof/alert"
_WANDB_TITLE_LENGTH = 63


def run_folder(trainer: "Trainer") -> str:
    """As ModelCheckpoint chooses it. Only rank 0 knows a new run's version."""
    logger = trainer.loggers[0] if trainer.loggers else None
    if logger is not None and logger.log_dir:
        return str(logger.log_dir)
    if logger is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return str(trainer.default_root_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    base = os.fspath(logger.save_dir or trainer.default_root_dir)
    return storage.join(storage.join(base, str(logger.name)), version)


def notify(logger: Any, event: AlertEvent, step: int) -> None:
    kinds = {kind.__name__ for kind in type(logger).__mro__}  # by name, to cover both Lightning packages
    message = printable(event.message)
    if "WandbLogger" in kinds:
        logger.experiment.alert(title=_wandb_title(message), text=message, level="WARN")
    elif "MLFlowLogger" in kinds:
        logger.experiment.set_tag(logger.run_id, ALERT_KEY, message)
        history = logger.experiment.get_run(logger.run_id).data.tags
        number = sum(key.startswith(f"{ALERT_KEY}_") for key in history) + 1
        logger.experiment.set_tag(logger.run_id, f"{ALERT_KEY}_{number}", f"step {step}: {message}")
    elif "TensorBoardLogger" in kinds:
        logger.experiment.add_text(
            ALERT_KEY, textwrap.indent(message, "    "), step
        )  # a code block, not Markdown


def _wandb_title(message: str) -> str:
    """W&B drops an alert whose title it has just had, so a shortened one ends in a hash of the whole."""
    if len(message) <= _WANDB_TITLE_LENGTH:
        return message
    ending = f"... #{hashlib.sha256(message.encode()).hexdigest()[:6]}"
    return message[: _WANDB_TITLE_LENGTH - len(ending)] + ending
