"""Where one stage's metrics and alerts go: to the Trainer's loggers, and to its `callback_metrics`."""

from typing import TYPE_CHECKING, Any

from lt_modprof.capture.tensors import as_tensors
from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.lightning import lightning_loop, trackers
from lt_modprof.integrations.tracker_pages import TrackerPage, TrackerSink
from lt_modprof.profiles.schema import Stage
from lt_modprof.recording.protocols import Measurement
from lt_modprof.reporters.metrics import BUDGET_PREFIX, stage_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LoggerSink(TrackerSink):
    def __init__(self, trainer: "Trainer", stage: Stage, is_profiled: bool) -> None:
        self.stage = stage
        # Lightning counts a step of training for its loggers only after the batch's hooks.
        self.in_batch = stage != "train"
        self.measurement: Measurement | None = None  # the newest
        self._trainer = trainer
        self._is_profiled = is_profiled
        self._shown: set[str] = set()  # our keys in callback_metrics
        self._ever_shown: set[str] = set()

    def log(self, metrics: dict[str, float]) -> None:
        self._log(metrics, self._trainer.current_epoch)

    def log_budget(self, metrics: dict[str, float], epoch: int) -> None:
        self.in_batch = False
        self._log(metrics, epoch)
        if self._trainer.world_size == 1:  # each rank has its own budget, and callbacks must act alike on all
            for shown in (self._trainer.callback_metrics, self._trainer.logged_metrics):
                shown.update(as_tensors(metrics))

    def logging_step(self) -> int:
        stepped = getattr(
            lightning_loop.epoch_loop_of(self._trainer), "_batches_that_stepped", None
        )  # private
        if stepped is None:
            return max(self._trainer.global_step - 1, 0)
        return int(stepped) if self.in_batch else max(int(stepped) - 1, 0)

    def show(self, measurement: Measurement) -> None:
        """`self.log` would average over windows, keep stale keys, and refuse some hooks."""
        self.measurement = measurement
        keys = set(measurement.shown)
        monitored = {callback.monitor for callback in self.monitors()}  # a user's own may fail without it
        tensors = as_tensors(measurement.shown)
        for shown in (self._trainer.callback_metrics, self._trainer.logged_metrics):
            for stale in self._shown - keys - monitored:
                shown.pop(stale, None)
            shown.update(tensors)
        self._shown = keys
        self._ever_shown |= keys

    def pages(self) -> list[tuple[str, TrackerPage]]:
        found = [(type(logger).__name__, trackers.page_of(logger)) for logger in self._trainer.loggers]
        return [(name, page) for name, page in found if page]

    def monitors(self) -> list[Any]:
        """The callbacks, such as EarlyStopping and ModelCheckpoint, that look for a key of this stage."""
        if not self._is_profiled:
            return []
        return [
            callback
            for key, callbacks in monitors_by_key(self._trainer, "modprof/").items()
            if not key.startswith(BUDGET_PREFIX) and stage_of(key) == self.stage
            for callback in callbacks
        ]

    def is_awaited(self) -> bool:
        """Whether a monitor has had nothing to go by so far."""
        return self.measurement is None and bool(self.monitors())

    def never_has(self, key: str) -> bool:
        """Whether a window with all the usual keys lacks it, as did all before."""
        return self.measurement is not None and self.measurement.is_whole and key not in self._ever_shown

    def _log(self, metrics: dict[str, float], epoch: int) -> None:
        for logger in self._trainer.loggers:
            with warn_on_failure(f"log to {type(logger).__name__}"):
                logger.log_metrics({**metrics, "epoch": epoch}, self.logging_step())
                logger.save()


def monitors_by_key(trainer: "Trainer", prefix: str) -> dict[str, list[Any]]:
    monitors: dict[str, list[Any]] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        key = str(getattr(callback, "monitor", ""))
        if key.startswith(prefix):
            monitors.setdefault(key, []).append(callback)
    return monitors
