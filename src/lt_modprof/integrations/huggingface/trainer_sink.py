"""Sends metrics and alerts where the Trainer's own go.

`Trainer.log` would print some forty keys, and cancel a log of the loss that is due.
"""

from collections.abc import Sequence
from copy import copy
from importlib import import_module
from typing import Any

from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations import alert_channels
from lt_modprof.integrations.class_names import class_names
from lt_modprof.recording.protocols import Sink
from lt_modprof.regression.alerts import AlertEvent
from lt_modprof.reporters.sections.values import printable

_PRINTERS = {"PrinterCallback", "ProgressCallback", "NotebookProgressCallback"}
# What the Trainer passes to each hook, from its callback handler.
_CONTEXT = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


def is_tracker(callback: object) -> bool:
    return any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)


class TrainerSink(Sink):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._for_history: list[dict[str, float]] = []

    def log(self, metrics: dict[str, float]) -> None:
        self._for_history.append(self._with_epoch(metrics) | {"step": self.logging_step()})
        self.log_early(metrics)

    def log_early(self, metrics: dict[str, float]) -> None:
        """Not to the history, which has each window once, and is the same on all ranks."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        context = {name: getattr(handler, name, None) for name in _CONTEXT}
        for callback in handler.callbacks:
            # Ranks get here at different steps, so a collective in the user's own `on_log` would hang.
            is_safe = trainer.args.world_size == 1 or is_tracker(callback)
            if is_safe and not class_names(callback) & _PRINTERS:
                with warn_on_failure(f"log to {type(callback).__name__}"):
                    logs = self._with_epoch(metrics)
                    callback.on_log(trainer.args, trainer.state, copy(trainer.control), logs=logs, **context)

    def logging_step(self) -> int:
        return int(self._trainer.state.global_step)

    def send_alerts(self, events: Sequence[AlertEvent]) -> None:
        for event in events:
            for callback in self._trainer.callback_handler.callbacks:
                with warn_on_failure(f"send an alert to {type(callback).__name__}"):
                    _notify(callback, printable(event.message), self.logging_step())

    def add_to_history(self, before_last: bool = False) -> None:
        """Call just before the Trainer adds an entry: scripts take the last one for the Trainer's own."""
        history = self._trainer.state.log_history
        place = max(len(history) - 1, 0) if before_last else len(history)
        history[place:place] = self._for_history
        self._for_history = []

    def _with_epoch(self, metrics: dict[str, float]) -> dict[str, float]:
        epoch = self._trainer.state.epoch
        return dict(metrics) if epoch is None else metrics | {"epoch": epoch}


def _notify(callback: Any, message: str, step: int) -> None:
    """With such a callback in the Trainer, its tracker is installed and has a run."""
    kinds = class_names(callback)
    if "WandbCallback" in kinds:
        alert_channels.to_wandb(import_module("wandb").run, message, step)
    elif "MLflowCallback" in kinds:
        mlflow = import_module("mlflow")
        alert_channels.to_mlflow(mlflow.MlflowClient(), mlflow.active_run().info.run_id, message, step)
    elif "TensorBoardCallback" in kinds and callback.tb_writer:
        alert_channels.to_tensorboard(callback.tb_writer, message, step)
