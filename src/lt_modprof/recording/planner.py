"""Decides when the next window is due, and makes its plan."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from lt_modprof.options import RecordingOptions
from lt_modprof.profiles.schema import Repeat
from lt_modprof.recording.distributed.agreement import ConfirmingWindow, ExtraWindow
from lt_modprof.recording.monitor import CONFIRMING_STEPS
from lt_modprof.recording.pacer import Grant, Pacer
from lt_modprof.recording.pipeline.results import WindowResult
from lt_modprof.recording.publisher import Publisher
from lt_modprof.recording.schedule import Plan, UpcomingBatches
from lt_modprof.recording.training_loop import TrainingLoop


@dataclass
class PlannedWindow:
    """A plan, and how far it has come. Where it lies depends on the loop alone, so ranks agree on it."""

    result: WindowResult
    plan: Plan
    upcoming: UpcomingBatches
    repeat: Repeat | None  # the periodic work that it is to cover
    position: int = 0  # batches since the plan was made
    stepped: list[bool] = field(default_factory=list)  # for each recorded batch, whether it ran the optimizer
    batch_shape: str | None = None

    def shrink_to_last_batch(self, upcoming: UpcomingBatches) -> None:
        """The batch that begins now is the epoch's last."""
        self.upcoming = replace(upcoming, epoch_length=upcoming.index + 1)
        self.plan, self.position = Plan(0, 0, 1), 0


class Planner:
    """Holds at most one request for a window, from the schedule or from the ranks' agreement."""

    def __init__(
        self, loop: TrainingLoop, options: RecordingOptions, publisher: Publisher, pacer: Pacer
    ) -> None:
        self.requested: WindowResult | None = None  # is planned as soon as there is no other
        self._loop = loop
        self._options = options
        self._publisher = publisher
        self._pacer = pacer
        self._epochs_begun = 0
        self._epoch_label = ""

    def turn(self, epoch: int) -> int:
        """Of the validations inside training, the first of each turn is profiled."""
        if period := self._options.every_n_train_steps:
            return max(self._loop.step - 1, 0) // period
        if every := self._options.every_n_epochs:
            return epoch // every
        return self._pacer.grants

    def request_for_epoch(self, epoch: int | None, running: PlannedWindow | None) -> None:
        self._epochs_begun += 1
        # One epoch of training may hold several validations.
        self._epoch_label = f"epoch {epoch if self._loop.stage == 'train' else self._epochs_begun}"
        if self._options.every_n_epochs is None:
            self._request_if(self._pacer.begin_epoch(has_window=running is not None))
        elif (epoch or 0) % self._options.every_n_epochs == 0:
            self._request(self._epoch_label)

    def request_if_epoch_is_long(self) -> None:
        """Call after each batch but an epoch's last."""
        self._request_if(self._pacer.end_batch())

    def request_for_period(self) -> None:
        if period := self._options.every_n_train_steps:
            self._request(f"period {self._loop.step // period}", may_span_epochs=True)

    def request_extra(self, action: ExtraWindow | ConfirmingWindow, running: PlannedWindow | None) -> None:
        if isinstance(action, ConfirmingWindow) and running and running.result.is_confirming:
            return
        self.requested = self.requested or WindowResult(f"extra {self._loop.step}", is_scheduled=False)
        if isinstance(action, ExtraWindow):
            self.requested.extra = action

    def plan(self, settle: Callable[[bool], None]) -> PlannedWindow | None:
        """Takes the request. `settle(reset_clock)` publishes earlier windows, on which plans depend."""
        result, self.requested = self.requested, None
        if result is None:
            return None
        options, period, publisher = self._options, self._options.every_n_train_steps, self._publisher
        upcoming = self._upcoming(within_epoch=not period)
        confirming = Plan(options.wait, options.warmup, max(options.active, CONFIRMING_STEPS))
        has_room = upcoming.left is None or upcoming.left >= options.warmup + confirming.active
        if result.only_confirms and not has_room:
            return None  # the schedule's next window will do that
        if publisher.pending:
            settle(not result.only_confirms)
        result.is_confirming = publisher.wants_confirmation
        if result.only_confirms and not result.is_confirming:
            return None
        wanted = confirming if result.is_confirming else replace(confirming, active=options.active)
        if result.may_span_epochs and _needs_more_epochs(wanted, upcoming):
            upcoming = replace(self._upcoming(within_epoch=False), spans_epochs=True)
        plan, repeat = publisher.placement.plan(wanted, upcoming, self._loop.step, not result.is_scheduled)
        return PlannedWindow(result, plan, upcoming, repeat)

    def _upcoming(self, within_epoch: bool) -> UpcomingBatches:
        upcoming = self._loop.upcoming(within_epoch)
        if period := self._options.every_n_train_steps:
            return replace(upcoming, left=period if upcoming.left is None else min(period, upcoming.left))
        return upcoming

    def _request_if(self, grant: Grant) -> None:
        if grant is not Grant.NONE:
            self._request(self._epoch_label, may_span_epochs=grant is Grant.FROM_THIS_EPOCH)

    def _request(self, label: str, may_span_epochs: bool = False) -> None:
        """A window of the schedule also serves as an extra one that has yet to open."""
        if self._loop.is_profiled:
            extra = self.requested.extra if self.requested else None
            self.requested = WindowResult(label, extra, may_span_epochs=may_span_epochs)


def _needs_more_epochs(wanted: Plan, upcoming: UpcomingBatches) -> bool:
    """More are of no use if a validation follows each, since that ends a window."""
    length = upcoming.epoch_length
    if length is None or length >= wanted.active:
        return False
    return upcoming.validate_every is None or upcoming.validate_every > length
