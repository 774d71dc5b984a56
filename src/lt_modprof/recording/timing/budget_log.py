"""Logs each epoch's budget, as often as the trackers' own speed allows."""

from lt_modprof.errors import warn_on_failure
from lt_modprof.recording.protocols import Sink
from lt_modprof.recording.timing.budget import Budget

_MAX_SHARE = 0.01  # of the run's time, for logging the budgets of epochs that have no window


class BudgetLog:
    """An epoch is logged only once it is quite over: its checkpoint is written after all other hooks."""

    def __init__(self, budget: Budget, sink: Sink) -> None:
        self._budget = budget
        self._sink = sink
        self._unlogged_epoch: int | None = None
        self._next_log = 0.0

    def epoch_began(self, epoch: int, last_had_window: bool) -> None:
        if last_had_window or self._budget.now() >= self._next_log:
            self.flush()
        else:  # a tracker can take longer over an epoch than the epoch took
            with warn_on_failure("time the epoch"), self._budget.profiler:
                self._budget.take_metrics()
        self._unlogged_epoch = epoch

    def flush(self) -> None:
        epoch, self._unlogged_epoch = self._unlogged_epoch, None
        if epoch is None:
            return
        began = self._budget.now()
        with warn_on_failure("log the epoch's budget"), self._budget.profiler:
            self._sink.log_budget(self._budget.take_metrics(), epoch)
        self._next_log = began + (self._budget.now() - began) / _MAX_SHARE
