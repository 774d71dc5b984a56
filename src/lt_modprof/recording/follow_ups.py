"""What the results lead to: a window that confirms a suspicion or explains a slowdown, or a stop."""

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.distributed.agreement import Agreement, Stop
from lt_modprof.recording.monitor import Monitor
from lt_modprof.recording.publisher import Published
from lt_modprof.recording.timing.clock import RECENT_STEPS, StepClock
from lt_modprof.recording.window import Request, Slowdown, Window
from lt_modprof.regression.slowdown import SlowdownWatch


class FollowUps:
    """Makes proposals. The agreement hands them to every rank at one step."""

    def __init__(
        self, agreement: Agreement, monitor: Monitor, clock: StepClock, rank: int, profile_slowdowns: bool
    ) -> None:
        self._agreement = agreement
        self._monitor = monitor
        self._clock = clock
        self._looks_for_suspects = rank == 0 and monitor.can_confirm
        # On rank 0 alone: ranks that train together share one pace.
        self._watch = SlowdownWatch() if profile_slowdowns and rank == 0 else None
        self._block_end = RECENT_STEPS

    def window_ended(self) -> None:
        self._block_end = self._clock.count + RECENT_STEPS

    def look_at_clock(self, step: int) -> None:
        """Call after each batch."""
        watch = self._watch
        if watch is None or self._clock.count < self._block_end:
            return
        self._block_end = self._clock.count + RECENT_STEPS
        if watch.is_slow(self._clock.last_steps_ms()) and watch.may_catch(step):
            request = Request("slowdown", slowdown=Slowdown(watch.usual_ms, watch.slow_ms))
            self._agreement.propose(request, watch.slow_ms)
            watch.caught(step)

    def wants_early_look(self, window: Window) -> bool:
        """So that a confirming window need not wait for the end of the epoch."""
        return self._looks_for_suspects and not window.was_examined and not window.is_confirming

    def look_at_draft(self, draft: ProfileData) -> None:
        if self._monitor.would_want_confirmation(draft):
            self._agreement.propose(Request("confirmation"), draft.wall_ms)

    def after_publication(self, published: Published, place: str | None) -> bool:
        """Returns whether training stops at once. That takes a `place` at which all ranks are now."""
        if published.wants_stop and place is not None and self._agreement.all_ranks_are_at(place):
            return True
        if published.wants_stop:
            self._agreement.propose(Stop(), published.profile.wall_ms)
        elif self._monitor.wants_confirmation:
            self._agreement.propose(Request("confirmation"), published.profile.wall_ms)
        return False
