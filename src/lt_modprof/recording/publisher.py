"""Hands a reviewed window to the Trainer: metrics to its loggers and callbacks, alerts to their actions."""

from collections.abc import Sequence
from typing import Any

from lt_modprof.capture.tensors import as_tensors
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.recording import trackers
from lt_modprof.recording.monitor import Review
from lt_modprof.regression.alerts import Alert, AlertEvent
from lt_modprof.reporters.terminal import printable

_WORST = 1e38


class Publisher:
    """Not through `self.log`, which would average over windows, keep stale keys, and refuse some hooks."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._keys: set[str] = set()

    def show_to_callbacks(self, metrics: dict[str, float]) -> None:
        tensors = as_tensors(metrics)
        for shown in (self._trainer.callback_metrics, self._trainer.logged_metrics):
            for key in self._keys - metrics.keys():
                shown.pop(key, None)
            shown.update(tensors)
        self._keys = set(metrics)

    def monitored_keys(self) -> dict[str, str]:
        """Our keys that EarlyStopping or ModelCheckpoint look for, each with its mode."""
        return {
            callback.monitor: getattr(callback, "mode", "min")
            for callback in self._trainer.callbacks
            if str(getattr(callback, "monitor", "")).startswith("modprof/")
        }

    def stand_in_for_monitored_keys(self) -> None:
        """After a failed first window. A missing key would end the run, and so would NaN or infinity."""
        shown = self._trainer.callback_metrics
        for key, mode in self.monitored_keys().items():
            if key not in shown:
                shown.update(as_tensors({key: _WORST if mode == "min" else -_WORST}))

    def publish(self, review: Review, step: int) -> None:
        trainer = self._trainer
        self.show_to_callbacks(review.metrics)
        if review.stop:
            trainer.should_stop = True  # every rank has the same review
        for logger in trainer.loggers:
            with warn_on_failure(f"log to {type(logger).__name__}"):
                logger.log_metrics({**review.metrics, "epoch": trainer.current_epoch}, step=step)
                logger.save()
        self.announce(review.events, step)

    def announce(self, events: Sequence[tuple[Alert | None, AlertEvent]], step: int) -> None:
        if not self._trainer.is_global_zero:
            return
        for rule, event in events:
            action = rule.action if rule else "warn"
            if callable(action):
                with warn_on_failure(f"run the action for the alert '{printable(event.message)}'"):
                    action(event)
            else:
                ending = " Stopping training." if action == "stop" else ""
                warn(f"alert at step {event.step}: {printable(event.message)}{ending}")
        for logger in self._trainer.loggers:
            for event in dict.fromkeys(event for _, event in events):  # two rules may find the same
                with warn_on_failure(f"send an alert to {type(logger).__name__}"):
                    trackers.notify(logger, event, step)
