"""What the results and the clock lead to: a further window, or a stop."""

from lt_modprof.options import Options
from lt_modprof.profiles.job_facts import StepTimeChange
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.distributed.agreement import Agreement, Stop
from lt_modprof.recording.job import Shared
from lt_modprof.recording.monitor import Monitor
from lt_modprof.recording.publisher import Published
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.recording.window import Request, Window
from lt_modprof.regression.step_time_watch import StepTimeWatch

REFRESH_S = 900.0  # without a window, after which the default schedule gets one inside an epoch
_PART_OF_SHARE = 0.2  # of what the schedule may cost, for the windows that the clock asks for
_STEPS_PER_LOOK = 10
_CLOCK_STEPS = 100  # before a window that nothing has led up to


class FollowUps:
    """Makes proposals. The agreement hands them to every rank at one step."""

    def __init__(
        self,
        agreement: Agreement,
        monitor: Monitor,
        clock: StepClock,
        options: Options,
        shared: Shared,
        is_training: bool,
    ) -> None:
        job = shared.job
        self._agreement = agreement
        self._monitor = monitor
        self._clock = clock
        self._budget = shared.budget
        self._log = shared.log
        self._looks_for_suspects = job.rank.number == 0 and monitor.can_confirm
        # On rank 0 alone: ranks that train together share one pace.
        self._watch = StepTimeWatch() if is_training and job.rank.number == 0 else None
        self._records_changes = options.profile_slowdowns
        has_own_schedule = options.every_n_epochs or options.every_n_train_steps
        self._refreshes = job.pace.is_by_epoch and not has_own_schedule
        self._max_share = _PART_OF_SHARE * job.pace.max_share
        self._seen_steps = 0
        self._unrecorded: StepTimeChange | None = None
        self._has_free_window = True  # for the first slowdown
        self._paid_windows = 0
        self._window_cost_s = 0.0
        self._last_window: Window | None = None
        self._last_window_at = 0.0

    def window_ended(self, window: Window) -> None:
        self._last_window, self._last_window_at = window, self._budget.now()

    def look_at_clock(self, step: int) -> None:
        """Call after a batch, at least now and then."""
        new = self._clock.count - self._seen_steps
        if self._watch is None or new < _STEPS_PER_LOOK:
            return
        self._seen_steps = self._clock.count
        samples = list(self._clock.recent)[-new:]
        for sample in samples:
            if change := self._watch.add(sample.number, sample.wall_ms):
                self._log.add_change(change)
                self._unrecorded = change if self._records_changes else None
        self._log.usual_step_ms = self._watch.usual_ms
        if request := self._request_by_clock(step):
            self._last_window_at = self._budget.now()
            self._agreement.propose(request, samples[-1].wall_ms)

    def recent_steps_since(self, step: int) -> int:
        """Where the clock of a window that is asked for now should begin."""
        return max([step - _CLOCK_STEPS, *(change.step for change in self._log.changes)])

    def wants_early_look(self, window: Window) -> bool:
        """So that a confirming window need not wait for the end of the epoch."""
        return self._looks_for_suspects and not window.was_examined and not window.is_confirming

    def look_at_draft(self, draft: ProfileData) -> None:
        if self._monitor.would_want_confirmation(draft):
            self._agreement.propose(Request("confirmation"), draft.wall_ms)

    def after_publication(self, published: Published, place: str | None) -> bool:
        """Returns whether training stops at once. That takes a `place` at which all ranks are now."""
        self._window_cost_s = (published.profile.overhead_ms or 0.0) / 1e3
        if published.wants_stop and place is not None and self._agreement.all_ranks_are_at(place):
            return True
        if published.wants_stop:
            self._agreement.propose(Stop(), published.profile.wall_ms)
        elif self._monitor.wants_confirmation:
            self._agreement.propose(Request("confirmation"), published.profile.wall_ms)
        return False

    def _request_by_clock(self, step: int) -> Request | None:
        change = self._unrecorded
        if change is not None:
            is_slowdown = change.after_ms > change.before_ms
            if is_slowdown and self._has_free_window:
                self._has_free_window = False
            elif not self._pay_for_window():
                return None
            self._unrecorded = None
            return Request("slowdown" if is_slowdown else "refresh", change=change, clock_since=change.step)
        is_old = self._last_window is not None and self._budget.now() - self._last_window_at >= REFRESH_S
        if self._refreshes and is_old and self._pay_for_window():
            return Request("refresh", clock_since=self.recent_steps_since(step))
        return None

    def _pay_for_window(self) -> bool:
        cost_s = max(self._window_cost_s, self._last_window.own_ms / 1e3 if self._last_window else 0.0)
        if (self._paid_windows + 1) * cost_s > self._max_share * (self._budget.now() - self._budget.began):
            return False
        self._paid_windows += 1
        return True
