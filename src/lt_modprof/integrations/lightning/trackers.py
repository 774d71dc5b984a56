"""Lightning's loggers: where a run's files go, and which alert channel each one has."""

import os
from typing import TYPE_CHECKING, Any

from lt_modprof.integrations import alert_channels
from lt_modprof.integrations.class_names import class_names
from lt_modprof.regression.alerts import AlertEvent
from lt_modprof.reporters.sections.values import printable
from lt_modprof.storage import filesystem

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def run_folder(trainer: "Trainer") -> str:
    """As ModelCheckpoint chooses it. Only rank 0 knows a new run's version."""
    logger = trainer.loggers[0] if trainer.loggers else None
    if logger is not None and logger.log_dir:
        return str(logger.log_dir)
    if logger is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return str(trainer.default_root_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    base = os.fspath(logger.save_dir or trainer.default_root_dir)
    return filesystem.join(filesystem.join(base, str(logger.name)), version)


def tensorboard_roots(trainer: "Trainer") -> list[str]:
    """The folders that hold all versions of the run's TensorBoard loggers."""
    ours = [each for each in trainer.loggers if "TensorBoardLogger" in class_names(each)]
    return [filesystem.absolute(str(logger.root_dir)) for logger in ours]


def notify(logger: Any, event: AlertEvent, step: int) -> None:
    kinds = class_names(logger)
    message = printable(event.message)
    if "WandbLogger" in kinds:
        alert_channels.to_wandb(logger.experiment, message, step)
    elif "MLFlowLogger" in kinds:
        alert_channels.to_mlflow(logger.experiment, logger.run_id, message, step)
    elif "TensorBoardLogger" in kinds:
        alert_channels.to_tensorboard(logger.experiment, message, step)
