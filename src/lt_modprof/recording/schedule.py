"""Decides when the next window is due, and makes its plan."""

from dataclasses import replace

from lt_modprof.options import Options
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.monitor import CONFIRMING_STEPS
from lt_modprof.recording.pacer import Grant, Pacer
from lt_modprof.recording.placement import Placement
from lt_modprof.recording.plan import Plan, UpcomingBatches
from lt_modprof.recording.protocols import Loop
from lt_modprof.recording.window import Request, Window


class Schedule:
    """Holds at most one requested window, and one that a person waits for."""

    def __init__(self, loop: Loop, options: Options, pacer: Pacer) -> None:
        self.last_capture: Window | None = None
        self._capture: Window | None = None  # it has options of its own, and so serves no other request
        self._requested: Window | None = None
        self._loop = loop
        self._options = options
        self._period = options.every_n_train_steps
        self._pacer = pacer
        self._placement = Placement()
        self._epochs_begun = 0
        self._epoch_label = ""

    @property
    def spares_this_epoch(self) -> bool:
        """It is too short to get a window."""
        return not self._pacer.has_granted_this_epoch

    @property
    def has_request(self) -> bool:
        """It is planned as soon as no other window is open."""
        return self._requested is not None or self._capture is not None

    @property
    def has_capture(self) -> bool:
        """One that has no room left waits for the next epoch, unless that will be too short as well."""
        if self._capture is None:
            return False
        upcoming = self._loop.upcoming(within_epoch=True)
        needed = min(self._options.wait, Options.wait) + self._options.warmup + self._options.active
        return upcoming.left is None or upcoming.left >= needed or upcoming.index == 0

    def turn(self, epoch: int, step: int) -> int:
        """Of the validations inside training, the first of each turn is profiled."""
        if self._period:
            return max(step - 1, 0) // self._period
        if self._options.every_n_epochs:
            return epoch // self._options.every_n_epochs
        return self._pacer.grants

    def request(self, request: Request, label: str) -> None:
        """Every reason to record comes through here."""
        if self._loop.stage not in self._options.stages:  # training is timed even if it is not profiled
            return
        if request.capture is not None:
            options = self._options.for_capture(request.capture)
            window = Window(f"capture {request.capture.id}", options, capture_id=request.capture.id)
            window.may_span_epochs, window.is_usual = True, options == self._options
            self._capture = self.last_capture = window
        else:
            window = self._requested = self._requested or Window(label, self._options)
        window.add(request)
        if request.reason == "schedule":
            window.label = label

    def postpone(self, window: Window, step: int) -> None:
        """It had not begun, and gives way to a capture."""
        window.opens_at = step + window.plan.wait - window.position
        window.position = 0
        if self._requested is None:
            self._requested = window
        else:
            self._requested.reasons |= window.reasons

    def period_began(self, step: int) -> None:
        if self._period:
            self.request(Request("schedule", may_span_epochs=True), f"period {step // self._period}")

    def epoch_began(self, epoch: int | None, has_window: bool) -> None:
        """`has_window` tells that one from an earlier epoch goes on."""
        if self._period:
            return
        self._epochs_begun += 1
        # One epoch of training may hold several validations.
        self._epoch_label = f"epoch {epoch if self._loop.stage == 'train' else self._epochs_begun}"
        if self._options.every_n_epochs is None:
            self._request_if_granted(self._pacer.begin_epoch(has_window), self._epoch_label)
        elif (epoch or 0) % self._options.every_n_epochs == 0:
            self.request(Request("schedule"), self._epoch_label)

    def epoch_goes_on(self, has_window: bool) -> None:
        """Call after each batch but an epoch's last."""
        if (grant := self._pacer.end_batch(has_window)) is not Grant.NONE:
            self._request_if_granted(grant, f"{self._epoch_label}/{self._pacer.grants}")

    def steps_to_wait(self, step: int) -> int | None:
        """So many after this one may end with only `pass_over`. None for any number."""
        if self.has_request:
            return 0
        return -(step + 1) % self._period if self._period else self._pacer.steps_to_wait()

    def pass_over(self, steps: int) -> None:
        self._pacer.pass_over(steps)

    def take_request(self) -> Window | None:
        """None also for a confirmation that has no room left. The schedule's next window will do that."""
        if self.has_capture:
            window, self._capture = self._capture, None
        else:
            window, self._requested = self._requested, None
        if window is None:
            return None
        window.upcoming = self._upcoming(within_epoch=not self._period)
        left = window.upcoming.left
        if window.only_confirms and left is not None and left < self._options.warmup + self._confirming_steps:
            return None
        return window

    def plan(self, window: Window, step: int, is_confirming: bool) -> None:
        """`step` is the next batch's number. Plans depend on earlier windows, so publish those first."""
        window.is_confirming = is_confirming and window.capture_id is None
        wait = window.options.wait if window.opens_at is None else max(window.opens_at - step, 1)
        if not window.is_scheduled:  # a long wait is meant for the start of an epoch
            wait = min(wait, Options.wait)
        wanted = Plan(wait, self._options.warmup, self._active_steps(window))
        self._place(window, wanted, step, is_extra=not window.is_scheduled or window.opens_at is not None)

    def plan_again(self, window: Window, step: int) -> None:
        """The batch that has ended was of no use to it. If that recurs, it asks for ever fewer in a row."""
        if window.position >= window.plan.wait:
            window.restarts += 1
        fewer = max(window.restarts - 1, 0)
        warmup = max(self._options.warmup - fewer, 0)
        active = max(self._active_steps(window) - (fewer - (self._options.warmup - warmup)), 1)
        wait = max(window.plan.wait - window.position - 1, 0)
        window.upcoming = self._upcoming(within_epoch=not self._period)
        window.position = 0
        self._place(window, Plan(wait, warmup, active), step, is_extra=True)

    def shrink_to_last_batch(self, window: Window) -> bool:
        """An epoch may turn out only at its last batch to be too short. Returns whether it did."""
        if self._period or window.upcoming.spans_epochs or window.position >= window.plan.first_active:
            return False
        upcoming = self._loop.upcoming(within_epoch=True)
        window.upcoming = replace(upcoming, epoch_length=upcoming.index + 1)
        window.plan = Plan(wait=0, warmup=0, active=1)
        window.position = 0
        return True

    def learn(self, profile: ProfileData) -> None:
        """Where the next window should lie."""
        self._placement.learn(profile)

    def _place(self, window: Window, wanted: Plan, step: int, is_extra: bool) -> None:
        if window.may_span_epochs and _needs_more_epochs(wanted, window.upcoming):
            window.upcoming = replace(self._upcoming(within_epoch=False), spans_epochs=True)
        window.plan, window.repeat = self._placement.plan(wanted, window.upcoming, step, is_extra)

    def _active_steps(self, window: Window) -> int:
        return self._confirming_steps if window.is_confirming else self._options.active

    @property
    def _confirming_steps(self) -> int:
        return max(self._options.active, CONFIRMING_STEPS)

    def _upcoming(self, within_epoch: bool) -> UpcomingBatches:
        upcoming = self._loop.upcoming(within_epoch)
        if self._period and (upcoming.left is None or upcoming.left > self._period):
            return replace(upcoming, left=self._period)
        return upcoming

    def _request_if_granted(self, grant: Grant, label: str) -> None:
        if grant is not Grant.NONE:
            request = Request("schedule", may_span_epochs=grant is Grant.FROM_THIS_EPOCH)
            self.request(request, label)


def _needs_more_epochs(wanted: Plan, upcoming: UpcomingBatches) -> bool:
    """More are of no use if a validation follows each, since that ends a window."""
    length = upcoming.epoch_length
    if length is None or length >= wanted.active:
        return False
    return upcoming.validate_every is None or upcoming.validate_every > length
