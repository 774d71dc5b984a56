"""Sends metrics and alerts where the Trainer's own go.

`Trainer.log` would print some forty keys, and cancel a log of the loss that is due.
"""

from copy import copy
from typing import Any

from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.class_names import class_names
from lt_modprof.integrations.open_trackers import open_mlflow_page, open_wandb_page
from lt_modprof.integrations.tracker_pages import TensorBoardPage, TrackerPage, TrackerSink

_PRINTERS = {"PrinterCallback", "ProgressCallback", "NotebookProgressCallback"}
# What the Trainer passes to each hook, from its callback handler.
_CONTEXT = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


def is_tracker(callback: object) -> bool:
    return any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)


class TrainerSink(TrackerSink):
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

    def pages(self) -> list[tuple[str, TrackerPage]]:
        found = [(type(each).__name__, _page_of(each)) for each in self._trainer.callback_handler.callbacks]
        return [(name, page) for name, page in found if page]

    def add_to_history(self, before_last: bool = False) -> None:
        """Call just before the Trainer adds an entry: scripts take the last one for the Trainer's own."""
        history = self._trainer.state.log_history
        place = max(len(history) - 1, 0) if before_last else len(history)
        history[place:place] = self._for_history
        self._for_history = []

    def _with_epoch(self, metrics: dict[str, float]) -> dict[str, float]:
        epoch = self._trainer.state.epoch
        return dict(metrics) if epoch is None else metrics | {"epoch": epoch}


def _page_of(callback: Any) -> TrackerPage | None:
    kinds = class_names(callback)
    if "WandbCallback" in kinds:
        return open_wandb_page()
    if "MLflowCallback" in kinds:
        return open_mlflow_page()
    if "TensorBoardCallback" in kinds and callback.tb_writer:
        return TensorBoardPage(lambda: callback.tb_writer)
    return None
