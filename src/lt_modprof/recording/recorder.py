"""One stage's loop, event by event: Schedule -> WindowRunner -> Delivery. Only the session calls it."""

from lt_modprof.errors import warn_on_failure
from lt_modprof.options import Options
from lt_modprof.profiles.schema import Run
from lt_modprof.recording.distributed.agreement import Action, Stop
from lt_modprof.recording.job import Shared
from lt_modprof.recording.parts import Parts
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.publisher import Published
from lt_modprof.recording.window import Request, Window

_LONGEST_DELAY = 1000  # batches, before publishing in an epoch that may never end
_MOST_RESTARTS = 10  # of one window, each of which costs a start of the profiler
_MOST_QUIET_STEPS = 19


class Recorder:
    """Make it on all ranks before any of them starts to train. No method issues a collective."""

    def __init__(self, loop: Loop, sink: Sink, options: Options, shared: Shared, is_outermost: bool) -> None:
        self.loop = loop
        self.parts = Parts(loop, sink, options, shared, is_outermost, lambda: self.step)
        self.step = 0  # batches finished, over the whole run
        self.missed_a_window = False  # batches ran out before its first recorded step
        self.announced_epoch: int | None = None
        self.epoch: int | None = None
        self.last_step: int | None = None  # at which the run is to end, if the loop knows
        self.is_closed = False
        self._job = shared.job
        self._period = options.every_n_train_steps
        self._first_step = 0  # of this session, which may resume a run
        self._last_window_end = 0
        self._last_window_steps = 0
        self._in_epoch = False
        self._step_is_irregular = False
        # Most steps are quiet: they are only timed, and the other parts hear of them later.
        self._quiet_until = 0
        self._quiet_steps = 0

    @property
    def is_near_a_window(self) -> bool:
        window = self.parts.runner.window
        has_just_ended = self._last_window_steps > 0 and self.step <= self._last_window_end + 1
        return has_just_ended or (window is not None and window.position >= window.plan.wait)

    def start(self) -> None:
        """The model is on its device, and all ranks have made their recorders."""
        self.step = self.loop.start()
        self._first_step = self.step if self.loop.stage == "train" else 0  # only training resumes
        self.parts.start(batches=lambda: self.step - self._first_step)
        self.parts.schedule.period_began(self.step)

    def step_began(self) -> None:
        """A step begins here, after a pause. A fetch or a batch implies it."""
        parts = self.parts
        if parts.clock.running:
            return
        if not self._in_epoch:
            self._begin_epoch()
        self._open_requested_window(place=None)
        parts.clock.start()
        parts.runner.begin_step(self.step)

    def fetch_started(self) -> None:
        self.step_began()
        self.parts.step_parts.begin_fetch()

    def batch_started(self, batch: object, is_last: bool, batch_sampler: object) -> None:
        parts = self.parts
        self.step_began()
        parts.step_parts.begin_batch()
        window = parts.runner.window
        if is_last and window:
            self._end_quiet()
            if parts.schedule.shrink_to_last_batch(window):
                parts.runner.begin_step(self.step)
        parts.step_parts.note_batch(batch, batch_sampler)

    def batch_ended(self, is_last: bool) -> None:
        """The session has counted it in `step`. With `is_last`, no batch follows in this epoch."""
        parts, step = self.parts, self.step
        if parts.clock.gpu and parts.clock.gpu.is_capturing():  # nothing has run, so this was no step
            self.step -= 1
            return
        if not self._in_epoch:
            self._begin_epoch()
        parts.step_parts.end_batch()
        ran_optimizer = self.loop.end_batch()
        if step <= self._quiet_until and not is_last and parts.agreement.is_idle:
            parts.clock.lap(step - 1)
            self._quiet_steps += 1
            if parts.history:
                parts.history.step_ended(step - 1)
            return
        self._end_quiet()
        self._end_step(ran_optimizer)
        if self._period and step % self._period == 0:
            parts.schedule.period_began(step)

        if step == self._last_window_end + _LONGEST_DELAY and self._epoch_may_never_end():
            self._react(parts.delivery.settle(f"step {step}"))
        self._react(parts.delivery.poll(step))
        for action in parts.agreement.reach(step):
            self._carry_out(action)

        if is_last and parts.runner.spans_epochs:
            parts.clock.stop()
        elif is_last:
            self.pause()
        else:
            parts.delivery.log_early()
            parts.schedule.epoch_goes_on(has_window=parts.runner.window is not None)
            if parts.schedule.has_request:
                self._open_requested_window(f"step {step}")
            parts.runner.begin_step(step)
            self._quiet_until = step + self._steps_without_events()

    def leave_out_step(self) -> None:
        """The running one is neither timed nor recorded."""
        self._end_quiet()
        self._step_is_irregular = True

    def cycle_changed(self) -> None:
        """A window that was made for another number of batches per optimizer step is made anew."""
        self._end_quiet()
        cycle, window = self.loop.upcoming(within_epoch=True).cycle, self.parts.runner.window
        if window and window.plan.active % cycle:
            self.leave_out_step()
        elif window is None and self._last_window_steps % cycle:
            self.parts.schedule.request(Request("schedule"), f"step {self.step}")

    def pause(self) -> None:
        """Something other than a step comes next. That must not be recorded, or timed as one."""
        self._end_quiet()
        self.parts.clock.stop()
        if self.parts.history:
            self.parts.history.interrupt()
        window = self.parts.runner.window
        if window and any(window.stepped):
            self.end_window(window)
        elif window:  # it holds no optimizer step yet
            self.parts.runner.begin_again(window)

    def validation_ended(self, more_batches: bool) -> None:
        if self._period or (more_batches and self._epoch_may_never_end()):
            self._react(self.parts.delivery.settle(f"validation {self.step}"))

    def epoch_ended(self, is_last_epoch: bool) -> None:
        """A window that has whole steps keeps them."""
        parts, window = self.parts, self.parts.runner.window
        self._end_quiet()
        self._in_epoch = False
        # If the clock still runs, the epoch has ended unforeseen, inside a step that had begun.
        if parts.runner.spans_epochs and not is_last_epoch and not parts.clock.running:
            return
        if window and (is_last_epoch or not self._period):
            self.missed_a_window |= window.position <= window.plan.first_active
            self.end_window(window)
        self.pause()
        self._react(parts.delivery.settle(f"epoch end {self.step}"))
        if is_last_epoch:
            parts.pipeline.leave_the_store()

    def end_window(self, window: Window) -> None:
        rank, options = self._job.rank, window.options
        first = self.step - len(window.stepped)
        run = Run(
            stage=self.loop.stage,
            framework=self._job.framework,
            epoch=self.epoch,
            step=first,
            rank=rank.number,
            world_size=rank.world_size,
            expected_ranks=None if options.ranks == "all" else options.recording_ranks(rank.world_size),
            cold=first == self._first_step,
            repeat=window.repeat,
            reason=window.reason,
        )
        self.parts.runner.finish(window, run, self.loop.upcoming(within_epoch=True).cycle)
        self._last_window_end, self._last_window_steps = self.step, len(window.stepped)
        if self.parts.history:
            self.parts.history.window_ended()
        is_due = not window.is_scheduled or window.clock_since is not None or self._period is not None
        self.parts.delivery.add(window, is_due)

    def close(self, after_exception: bool) -> None:
        """Takes back every patch, and waits for the analyses and the files as long as the deadline allows."""
        if self.is_closed:
            return
        self.is_closed = True
        parts = self.parts
        try:
            try:
                parts.runner.close()
            finally:
                with warn_on_failure("close the profiler"):
                    parts.capture.close()
            with warn_on_failure("finish the last window"), parts.budget.profiler:
                parts.pipeline.finish_analyses()
        except BaseException:  # Ctrl-C
            parts.deadline.hurry(0)
            raise
        finally:
            with warn_on_failure("save the last profile"):
                parts.agreement.close()
                # After a signal there is no time for a tracker that may be slow.
                parts.delivery.close(logs_the_rest=after_exception and not self.loop.is_interrupted())
            with warn_on_failure("finish writing files"):
                parts.pipeline.finish_files()

    def _steps_without_events(self) -> int:
        parts = self.parts
        if parts.delivery.needs_polling:
            return 0
        counts = [_MOST_QUIET_STEPS, parts.runner.steps_to_wait(), parts.schedule.steps_to_wait(self.step)]
        if (to_delay := self._last_window_end + _LONGEST_DELAY - self.step) > 0:
            counts.append(to_delay - 1)
        return min(count for count in counts if count is not None)

    def _end_quiet(self) -> None:
        steps, self._quiet_steps, self._quiet_until = self._quiet_steps, 0, 0
        self.parts.runner.pass_over(steps)
        self.parts.schedule.pass_over(steps)

    def _end_step(self, ran_optimizer: bool | None) -> None:
        parts, window = self.parts, self.parts.runner.window
        is_usable = parts.clock.running and not self._step_is_irregular  # after a pause it has no start
        parts.clock.ignore_next |= self._step_is_irregular
        self._step_is_irregular = False
        parts.clock.lap(self.step - 1, parts.runner.profiled_ms if is_usable else None)
        if parts.history:
            parts.history.step_ended(self.step - 1)
        if window is None:
            return
        if is_usable:
            is_complete = parts.runner.end_step(window, ran_optimizer)
        else:
            parts.runner.begin_again(window)
            parts.schedule.plan_again(window, self.step)
            is_complete = window.restarts > _MOST_RESTARTS
        if is_complete:
            self.end_window(window)

    def _begin_epoch(self) -> None:
        parts = self.parts
        self._in_epoch = True
        own_number = self.loop.begin_epoch()
        self.epoch = self.announced_epoch if own_number is None else own_number
        left = self.loop.upcoming(within_epoch=False).left
        self.last_step = None if left is None else self.step + left
        # Where a window spans epochs, most steps are an epoch's first, and its clock needs them all.
        if not parts.runner.spans_epochs:
            parts.clock.ignore_next = True
            if not self._period:
                parts.clock.reset()
        parts.schedule.epoch_began(self.epoch, has_window=parts.runner.window is not None)

    def _open_requested_window(self, place: str | None) -> None:
        parts = self.parts
        if parts.schedule.has_capture and (waiting := parts.runner.take_back()):
            parts.schedule.postpone(waiting, self.step)
        window = None if parts.runner.window else parts.schedule.take_request()
        if window is None:
            return
        if not parts.delivery.is_empty:
            if window.change and window.change.step >= self._last_window_end:
                parts.clock.forget_since(window.change.step)  # they say nothing of the window before
            self._react(parts.delivery.settle(place, reset_clock=not window.only_confirms))
        if window.clock_since is not None:
            parts.clock.reset(window.clock_since)
        is_confirming = parts.monitor.wants_confirmation
        if is_confirming or not window.only_confirms:  # else the suspicion has been cleared meanwhile
            parts.schedule.plan(window, self.step, is_confirming)
            parts.runner.open(window)

    def _react(self, results: list[Published]) -> None:
        for published in results:
            self.parts.schedule.learn(published.profile)
            if published.wants_stop:
                self.loop.stop()

    def _carry_out(self, action: Action) -> None:
        window = self.parts.runner.window
        if isinstance(action, Stop):
            self.loop.stop()
        elif not (action.reason == "confirmation" and window and window.is_confirming):
            self.parts.schedule.request(action, f"extra {self.step}")

    def _epoch_may_never_end(self) -> bool:
        return self.loop.upcoming(within_epoch=True).epoch_length is None
