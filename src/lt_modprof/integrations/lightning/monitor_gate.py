"""Lets EarlyStopping and ModelCheckpoint act on our keys only when a window has measured them anew.

Lightning has no way to say "no value this time": a missing key is an error, and an old one counts again.
So for the length of a fit we stand in front of the private methods in which the two look at their key.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.tensors import as_tensors
from lt_modprof.capture.wrapped_methods import intercept
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.integrations.lightning.logger_sink import LoggerSink, monitors_by_key
from lt_modprof.recording.session import Session
from lt_modprof.reporters.metrics import BUDGET_PREFIX

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_STORE_WAIT_S = 30.0  # long, since a rank that went on without the verdict could miss a collective


class _Reading(Struct, frozen=True):
    value: float | None = None
    window: str = ""  # its label
    is_mistyped: bool = False  # so Lightning is to tell of the missing key


_NO_READING = msgspec.json.encode(_Reading())


class MonitorGate:
    """For one callback. Its check issues collectives, so all ranks must get the same reading, or none."""

    def __init__(self, monitor: Any, name: str, sink: LoggerSink, session: Session) -> None:
        """`name` is the same on all ranks."""
        self._monitor = monitor
        self._key: str = monitor.monitor
        self._sink = sink
        self._session = session
        self._verdicts = session.verdicts(sink.stage, name)
        self._looks = 0
        self._seen_window: str | None = None
        self._has_warned = False

    def install(self) -> None:
        handlers: dict[str, Callable[..., Any]] = {
            "_run_early_stopping_check": self._check_for_stop,
            "_monitor_candidates": self._candidates,
            "_save_topk_checkpoint": self._save_if_best,
        }
        for name, handler in handlers.items():
            intercept(self._session.patches, Patch.MONITOR_CHECKS, self._monitor, name, handler)
        if self._verdicts:
            self._verdicts.enrol()

    def _check_for_stop(self, check: Callable[..., None], trainer: "Trainer") -> None:
        reading = self._read(epoch=None)
        if reading.value is not None:
            trainer.callback_metrics.update(as_tensors({self._key: reading.value}))
        if reading.value is not None or reading.is_mistyped:
            check(trainer)

    def _candidates(self, collect: Callable[..., dict[str, Any]], trainer: "Trainer") -> dict[str, Any]:
        """Ranks get a key at different steps, and one that lacked it would put off its checkpoint alone."""
        return collect(trainer) | as_tensors({self._key: math.nan})

    def _save_if_best(
        self, save: Callable[..., None], trainer: "Trainer", monitor_candidates: dict[str, Any]
    ) -> None:
        checkpointer = self._monitor
        reading = self._read(trainer.current_epoch)
        if reading.value is not None:
            monitor_candidates.update(as_tensors({self._key: reading.value}))
            save(trainer, monitor_candidates)
        elif reading.is_mistyped:
            monitor_candidates.pop(self._key, None)
            save(trainer, monitor_candidates)
        elif checkpointer.save_top_k == -1:  # every checkpoint is wanted, so this one is kept without a rank
            self._save_unranked(trainer, monitor_candidates)
        elif checkpointer.save_top_k and not checkpointer.best_model_path:
            self._warn_once(
                f"ModelCheckpoint saved nothing at step {trainer.global_step}, "
                f"since {self._key} has not been measured in this epoch."
            )

    def _save_unranked(self, trainer: "Trainer", monitor_candidates: dict[str, Any]) -> None:
        path = None
        with warn_on_failure("name a checkpoint"):
            path = self._monitor._get_metric_interpolated_filepath_name(monitor_candidates, trainer)
        if path is not None:  # a failure to write it is the user's to hear of, as without us
            self._monitor._save_checkpoint(trainer, path)

    def _read(self, epoch: int | None) -> _Reading:
        """With `epoch`, only a window of that one counts."""
        self._looks += 1
        if self._verdicts is None:
            return _Reading()
        own = _Reading()
        with self._session.budget.profiler:
            with warn_on_failure(f"read {self._key}"):
                own = self._own_reading(epoch)
            settle = partial(self._verdicts.settle, str(self._looks), unless_all_enrolled=_NO_READING)
            verdict = settle(msgspec.json.encode(own), _STORE_WAIT_S)
        reading = msgspec.json.decode(verdict or _NO_READING, type=_Reading)
        if reading.value is not None:
            self._seen_window = reading.window
        return reading

    def _own_reading(self, epoch: int | None) -> _Reading:
        self._session.preview(self._sink.stage, unless_shown=True)
        if self._sink.never_has(self._key):
            return _Reading(is_mistyped=True)
        newest = self._sink.measurement
        if newest is None or newest.window == self._seen_window or epoch not in (None, newest.epoch):
            return _Reading()
        return _Reading(newest.metrics.get(self._key), newest.window)

    def _warn_once(self, message: str) -> None:
        if self._session.job.rank.number == 0 and not self._has_warned:
            self._has_warned = True
            warn(message)


def check_budget_monitors(trainer: "Trainer") -> None:
    keys = monitors_by_key(trainer, BUDGET_PREFIX)
    if not keys:
        return
    interval = getattr(trainer, "val_check_interval", None)  # absent if it is a time
    if trainer.world_size > 1:
        reason = "on several ranks, since each has a budget of its own"
    elif not (isinstance(interval, float) and interval == 1):
        reason = "with val_check_interval, since it is known only when an epoch ends"
    else:
        return
    raise ValueError(f"{min(keys)} cannot be monitored {reason}. Monitor modprof/step/wall_ms instead")
