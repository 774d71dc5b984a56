"""Hands finished windows to the training loop: profile, metrics and alerts, and what follows from them."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.options import RecordingOptions
from lt_modprof.profiles.merging import highest, most_recompiles
from lt_modprof.profiles.schema import BudgetRow, Clock, ProfileData, Run
from lt_modprof.recording.distributed.agreement import Agreement, ConfirmingWindow, ExtraWindow, Stop
from lt_modprof.recording.distributed.ranks import SHORT_WAIT_S, Timing
from lt_modprof.recording.monitor import Monitor, Review
from lt_modprof.recording.pipeline.background import finishes
from lt_modprof.recording.pipeline.results import Results, WindowResult
from lt_modprof.recording.placement import Placement
from lt_modprof.recording.timing.clock import RECENT_STEPS, StepClock
from lt_modprof.recording.timing.lasting_cost import LastingCost
from lt_modprof.recording.timing.overhead import Stopwatch
from lt_modprof.recording.training_loop import Measurement, TrainingLoop
from lt_modprof.regression import slowdown
from lt_modprof.regression.alerts import Alert, AlertEvent
from lt_modprof.reporters.sections.notes import COLD
from lt_modprof.reporters.sections.values import printable

_MAX_PENDING = 16  # on a rank whose epochs end far ahead of the recording ranks'
_EARLY_LOG_AFTER_S = 1.0  # a window that is due sooner is logged only once


class Publisher:
    """A window is published once it is due and analysed. Every rank reviews the same figures."""

    def __init__(
        self,
        loop: TrainingLoop,
        results: Results,
        clock: StepClock,
        monitor: Monitor | None,
        options: RecordingOptions,
    ) -> None:
        self.pending: deque[WindowResult] = deque()
        may_act = options.profile_slowdowns or bool(monitor and monitor.rules)  # else nobody need poll
        self.agreement = Agreement(results.channel if may_act else None, results.background)
        self.placement = Placement()
        self.keeps_unpublished = False  # at `close`, as the loop's last profile
        self.logs_unpublished = False  # at `close`, after an exception
        self._loop = loop
        self._results = results
        self._clock = clock
        self._monitor = monitor
        self._active = options.active
        self._watch = (
            slowdown.SlowdownWatch() if options.profile_slowdowns and loop.rank.number == 0 else None
        )
        self._block_end = RECENT_STEPS
        self._lasting_cost = LastingCost(clock, loop.budget if loop.leads_budget else None)
        self._unweighed: WindowResult | None = None
        self._warned: set[str] = set()
        self._last_saved: tuple[ProfileData, Run] | None = None

    @property
    def wants_confirmation(self) -> bool:
        return self._monitor is not None and self._monitor.wants_confirmation

    @property
    def has_unshown_window(self) -> bool:
        return bool(self.pending) and not self.pending[-1].was_shown

    def add(self, window: WindowResult) -> None:
        window.since_end.start()
        self.pending.append(window)
        if len(self.pending) > _MAX_PENDING:
            self._drop(self.pending.popleft())
        self._lasting_cost.count()
        self._unweighed = window
        self._block_end = self._clock.count + RECENT_STEPS

    def mark_due(self, reset_clock: bool = True) -> None:
        """The steps since the last time make up the clock of every window that has ended."""
        self._lasting_cost.count()
        if waiting := [window for window in self.pending if not window.is_due]:
            clock = self._clock_so_far()
            if reset_clock:
                self._clock.reset()
            for window in waiting:
                window.is_due, window.clock = True, clock
                window.lasting_ms = self._lasting_cost.take_ms()
                window.deadline.start()
                if self._loop.leads_budget:
                    self._loop.budget.profiler.seconds += window.stretch_ms(clock) / 1e3

    def batch_ended(self, step: int) -> None:
        """Never waits for a result."""
        self._lasting_cost.end_if_detached()
        self._weigh_lasting_cost()
        if self._clock.count >= self._block_end:
            self._look_at_block(step)
        if self.pending and self.pending[0].is_due:
            self._publish_ready(wait=False)
        elif self.pending and not self.pending[0].was_looked_at and self.pending[0].merged.done():
            self._look_for_suspects(self.pending[0])

    def log_early(self) -> None:
        """Logs a window that is analysed and not yet due, since the run may not live to its epoch's end."""
        if not self.pending:
            return
        window = self.pending[-1]
        if window.is_due or window.was_logged or not window.merged.done():
            return
        if window.since_end.passed(_EARLY_LOG_AFTER_S):
            stopwatch = Stopwatch()
            self._log_unpublished(window)
            window.own_ms += stopwatch.read_ms()
            if self._clock.running:  # that was no part of a step
                self._clock.start()

    def settle(self, place: str | None = None, reset_clock: bool = True) -> None:
        """Publish every window that has ended, waiting if need be.

        `place` names this point of the run, if training may stop here.
        """
        for window in self.pending:
            if not self._results.wait_for(window):
                break
        self._weigh_lasting_cost()
        self.mark_due(reset_clock)  # only now, since the GPU has finished more steps meanwhile
        self._publish_ready(wait=True, place=place)

    def preview(self, step: int) -> ProfileData | None:
        """The newest window as it stands, without publishing it."""
        if not self.pending:
            return None
        window = self.pending[-1]
        merged = window.merged.result() if self._results.wait_for(window) else None
        profile = None
        if merged is not None:
            own = window.timing(window.clock if window.is_due else self._clock_so_far())
            agreed = self._results.agree_on(f"{window.label}/{step}", own)
            profile = self._complete(merged, (finishes(agreed, SHORT_WAIT_S) and agreed.result()) or own)
        if self._monitor is not None and profile is not None:
            self._show(window, profile, self._monitor.preview(profile))
        return profile

    def close(self) -> None:
        """Saves what was analysed and never published, and gives the newest profile the whole budget."""
        self.agreement.close()
        while self.pending:
            window = self.pending.popleft()
            saved = self._drop(window)
            if saved and self.keeps_unpublished:
                self._loop.keep(saved)
            # After a signal there is no time for a tracker that may be slow.
            if self.logs_unpublished and not window.was_logged and not self._loop.is_interrupted():
                self._log_unpublished(window)
        if not (budget := self._loop.budget_rows()):
            return
        if self._last_saved:
            saved, run = self._last_saved
            self._results.files.add_profile(self._with_budget(saved, budget), run)
        if self._loop.last_profile:
            self._loop.keep(self._with_budget(self._loop.last_profile, budget))

    def _weigh_lasting_cost(self) -> None:
        window = self._unweighed
        if window is None or self._clock.gpu is None or not window.own.done() or self._loop.is_interrupted():
            return
        self._unweighed, stopwatch = None, Stopwatch()
        with warn_on_failure("detach CUPTI"), self._loop.budget.profiler:
            self._lasting_cost.weigh(window.own.result())
        window.own_ms += stopwatch.read_ms()
        if self._clock.running:  # that was no part of a step
            self._clock.start()

    def _log_unpublished(self, window: WindowResult) -> None:
        """With this rank's own clock so far: the ranks do not get here together."""
        window.was_logged = True
        newest = window.merged if window.merged.done() else window.own
        profile = newest.result() if newest.done() else None
        if self._monitor is None or profile is None:
            return
        with warn_on_failure("log the profile"):
            timing = window.timing(window.clock if window.is_due else self._clock_so_far())
            self._loop.log_early(self._monitor.unjudged_metrics(self._complete(profile, timing)))

    def _show(self, window: WindowResult, profile: ProfileData, review: Review) -> None:
        window.was_shown = True
        measurement = Measurement(window.label, profile.run.epoch, review.metrics, _is_whole(profile))
        self._loop.show(review.shown, measurement)

    def _complete(self, profile: ProfileData, timing: Timing) -> ProfileData:
        """Adds what no trace can hold, and then the findings."""
        recompiles = most_recompiles([timing.recompiles, profile.recompiles])
        timed = replace(profile, clock=timing.clock, overhead_ms=timing.overhead_ms, recompiles=recompiles)
        timed = replace(
            timed, peak_memory_bytes=highest([timing.peak_memory_bytes, profile.peak_memory_bytes])
        )
        return self._with_budget(timed, self._loop.budget_rows())

    def _with_budget(self, profile: ProfileData, budget: tuple[BudgetRow, ...]) -> ProfileData:
        steps = self._loop.budget.steps if budget else 0
        return with_findings(replace(profile, budget=budget, budget_steps=steps))

    def _clock_so_far(self) -> Clock | None:
        return self._clock.summary(self._loop.cycle, self._active)

    def _look_for_suspects(self, window: WindowResult) -> None:
        """So that a confirming window need not wait for the end of the epoch."""
        window.was_looked_at = True
        monitor, merged = self._monitor, window.merged.result()
        if monitor is None or merged is None or window.is_confirming or self._loop.rank.number != 0:
            return
        stopwatch = Stopwatch()
        with warn_on_failure("compare the profile with the baseline"):
            if monitor.can_confirm and monitor.would_want_confirmation(
                self._complete(merged, window.timing(self._clock_so_far()))
            ):
                self.agreement.propose(ConfirmingWindow(), merged.wall_ms)
        window.own_ms += stopwatch.read_ms()
        if monitor.can_confirm and self._clock.running:  # that was no part of a step
            self._clock.start()

    def _publish_ready(self, wait: bool, place: str | None = None) -> None:
        pending = self.pending
        while pending and pending[0].is_due and any(window.merged.done() for window in pending):
            window = pending[0]
            if not window.merged.done():  # the other ranks have gone on to a later one
                self._drop(pending.popleft())
                continue
            own = window.timing(window.clock)
            agreed = window.agreed_timing = window.agreed_timing or self._results.agree_on(window.label, own)
            if not finishes(agreed, SHORT_WAIT_S * wait) and not wait:
                return
            pending.popleft()
            with warn_on_failure("log the profile"):
                self._publish(window, own, (agreed.done() and agreed.result()) or own, place)
        self._results.background.tell_problems()

    def _drop(self, window: WindowResult) -> ProfileData | None:
        window.deadline.cancel()
        return self._save(window, window.timing(window.clock))

    def _save(
        self, window: WindowResult, timing: Timing, logged_step: int | None = None
    ) -> ProfileData | None:
        own = window.own.result() if window.own.done() else None
        if own is None or window.run is None:
            return None
        own = replace(self._complete(own, timing), logged_step=logged_step)
        self._results.files.add_profile(own, window.run)
        self._last_saved = own, window.run
        return own

    def _publish(self, window: WindowResult, own_timing: Timing, timing: Timing, place: str | None) -> None:
        self._results.background.tell_problems()
        # A rank that does not record has met the rest of the cost in collectives, and may decide on the pace.
        unseen_ms = timing.overhead_ms - own_timing.overhead_ms - window.waited_ms
        self._loop.budget.caused_seconds += max(unseen_ms, 0.0) / 1e3
        logged_step = self._loop.logging_step() if self._monitor else None
        profile = self._save(window, own_timing, logged_step)
        if profile is not None:
            self._warn_of_doubts(profile)
        merged = window.merged.result()
        if merged is None:
            return
        if profile is None or merged is not window.own.result():
            profile = replace(self._complete(merged, timing), logged_step=logged_step)
        self._loop.keep(profile)
        self.placement.learn(profile)
        if self._monitor is not None:
            self._review(self._monitor, profile, window, place)

    def _warn_of_doubts(self, own: ProfileData) -> None:
        doubts = [finding.message for finding in own.findings if finding.code == "incomplete-trace"]
        if own.run.cold:
            doubts.append(f"{COLD} More batches, or a larger wait, would avoid that.")
        for doubt in doubts:
            if doubt not in self._warned:
                self._warned.add(doubt)
                warn(doubt)

    def _review(
        self, monitor: Monitor, profile: ProfileData, window: WindowResult, place: str | None
    ) -> None:
        good, extra = monitor.last_good, window.extra
        review = monitor.review(
            profile,
            is_extra=extra is not None,
            is_confirming=window.is_confirming,
            is_scheduled=window.is_scheduled,
        )
        self._show(window, profile, review)
        self._loop.log(review.metrics)
        events: list[tuple[Alert | None, AlertEvent]] = [*review.events]
        if extra and good:
            events.append((None, slowdown.explain(good, profile, extra.usual_ms, extra.slow_ms)))
        if self._loop.rank.number == 0:
            self._announce(events)
            if review.warning:
                warn(review.warning)
        if review.stop and place is not None and self.agreement.all_ranks_are_at(place):
            self._loop.stop()
        elif review.stop:
            self.agreement.propose(Stop(), profile.wall_ms)
        elif monitor.wants_confirmation:
            self.agreement.propose(ConfirmingWindow(), profile.wall_ms)

    def _announce(self, events: Sequence[tuple[Alert | None, AlertEvent]]) -> None:
        for rule, event in events:
            action = rule.action if rule else "warn"
            if callable(action):
                with warn_on_failure(f"run the action for the alert '{printable(event.message)}'"):
                    action(event)
            else:
                ending = " Stopping training." if action == "stop" else ""
                warn(f"alert at step {event.step}: {printable(event.message)}{ending}")
        self._loop.send_alerts(
            list(dict.fromkeys(event for _, event in events))
        )  # two rules may find the same

    def _look_at_block(self, step: int) -> None:
        self._block_end = self._clock.count + RECENT_STEPS
        watch = self._watch  # on rank 0 alone: ranks that train together share one pace
        if watch and watch.is_slow(each.wall_ms for each in self._clock.recent) and watch.may_catch(step):
            self.agreement.propose(ExtraWindow(watch.usual_ms, watch.slow_ms), watch.slow_ms)
            watch.caught(step)


def _is_whole(profile: ProfileData) -> bool:
    """Whether its metrics have all the usual keys."""
    if profile.lacks_kernels or any(row.is_in_doubt for row in profile.modules):
        return False
    return profile.device == "cuda" or not profile.run.gpu_in_use
