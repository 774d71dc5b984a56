"""Sends metrics and alerts where the Trainer's own go.

`Trainer.log` would print some forty keys, and cancel a log of the loss that is due.
"""

from copy import copy
from typing import Any

from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations import alert_channels
from lt_modprof.integrations.class_names import class_names

_PRINTERS = {"PrinterCallback", "ProgressCallback", "NotebookProgressCallback"}


def is_tracker(callback: object) -> bool:
    return any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)


class TrainerLogs:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._for_history: list[dict[str, float]] = []

    def log(self, metrics: dict[str, float], to_history: bool = True) -> None:
        trainer = self._trainer
        logs = metrics | ({} if trainer.state.epoch is None else {"epoch": trainer.state.epoch})
        if to_history:
            self._for_history.append(logs | {"step": trainer.state.global_step})
        handler = trainer.callback_handler
        named = (
            "model",
            "processing_class",
            "optimizer",
            "lr_scheduler",
            "train_dataloader",
            "eval_dataloader",
        )
        context = {name: getattr(handler, name, None) for name in named}
        for callback in handler.callbacks:
            # Ranks get here at different steps, so a collective in the user's own `on_log` would hang.
            if not class_names(callback) & _PRINTERS and (
                trainer.args.world_size == 1 or is_tracker(callback)
            ):
                with warn_on_failure(f"log to {type(callback).__name__}"):
                    callback.on_log(
                        trainer.args, trainer.state, copy(trainer.control), logs=dict(logs), **context
                    )

    def add_to_history(self, before_last: bool = False) -> None:
        """Call just before the Trainer adds an entry: scripts take the last one for the Trainer's own."""
        history = self._trainer.state.log_history
        place = max(len(history) - before_last, 0)
        history[place:place], self._for_history = self._for_history, []

    def alert(self, message: str) -> None:
        step = self._trainer.state.global_step
        for callback in self._trainer.callback_handler.callbacks:
            with warn_on_failure(f"send an alert to {type(callback).__name__}"):
                kinds = class_names(callback)
                if "WandbCallback" in kinds:
                    alert_channels.to_wandb(callback._wandb.run, message, step)
                elif "MLflowCallback" in kinds:
                    mlflow = callback._ml_flow
                    alert_channels.to_mlflow(
                        mlflow.MlflowClient(), mlflow.active_run().info.run_id, message, step
                    )
                elif "TensorBoardCallback" in kinds and callback.tb_writer:
                    alert_channels.to_tensorboard(callback.tb_writer, message, step)
