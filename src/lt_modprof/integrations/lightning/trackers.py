"""Lightning's loggers: where a run's files go, and which tracker's page each one writes to."""

import os
from typing import TYPE_CHECKING, Any

from lt_modprof.integrations.class_names import class_names
from lt_modprof.integrations.tracker_pages import MlflowPage, TensorBoardPage, TrackerPage, WandbPage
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


def page_of(logger: Any) -> TrackerPage | None:
    kinds = class_names(logger)
    if "WandbLogger" in kinds:
        return WandbPage(lambda: logger.experiment)
    if "MLFlowLogger" in kinds:
        return MlflowPage(lambda: (logger.experiment, logger.run_id))
    if "TensorBoardLogger" in kinds:
        return TensorBoardPage(lambda: logger.experiment)
    return None
