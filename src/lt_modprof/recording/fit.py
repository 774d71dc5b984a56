"""One call of `Trainer.fit`: when windows open, and when their results are exchanged and published.

Nothing that leads to a collective may depend on a rank's own luck or speed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.options import RecordingOptions
from lt_modprof.recording import exchange, trainer_internals
from lt_modprof.recording.clock import RECENT_STEPS
from lt_modprof.recording.monitor import Monitor
from lt_modprof.recording.outlook import ManualSteps, epoch_length, look_ahead
from lt_modprof.recording.publisher import Publisher
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.schedule import UpcomingBatches, Plan
from lt_modprof.regression import slowdown
from lt_modprof.regression.slowdown import Aftermath, SlowdownWatch
from lt_modprof.schema import Clock, ProfileData

_LONGEST_DELAY = 1000  # batches, before publishing in an epoch that may never end


class Fit:
    def __init__(
        self,
        trainer: Any,
        recorder: Recorder,
        monitor: Monitor,
        options: RecordingOptions,
        every_n_epochs: int,
        profile_slowdowns: bool,
        keep: Callable[[ProfileData], None],
    ) -> None:
        self.recorder = recorder
        self.has_profile = False
        self._trainer = trainer
        self._group = recorder.group
        self._monitor = monitor
        self._period = options.every_n_train_steps
        self._every_n_epochs = every_n_epochs
        self._keep = keep
        self._publisher = Publisher(trainer)
        self._watch = SlowdownWatch() if profile_slowdowns else None
        self._manual = None if trainer.lightning_module.automatic_optimization else ManualSteps(trainer)
        self._has_collected = False
        self._in_epoch = False
        self._index = 0  # batches finished in this epoch
        self._last_epoch_length: int | None = None
        self._is_due = True  # with every_n_train_steps
        self._batches_since_window = 0
        self._unpublished = False  # a window was collected, though it may have brought no profile
        self._own: ProfileData | None = None
        self._merged: ProfileData | None = None
        self._slowdown: tuple[float, float] | None = None  # why the current window is an extra one
        self._aftermath = Aftermath()

    def fetch_began(self) -> None:
        if not self.recorder.flowing:
            self._resume()
        self.recorder.begin_fetch()

    def batch_started(self, batch: object) -> None:
        recorder = self.recorder
        if not recorder.flowing:
            self._resume()
        if recorder.plan is not None:
            # Only now does an epoch of unknown length turn out to be shorter than the schedule.
            if self._trainer.is_last_batch and not recorder.is_recording and not self._period:
                recorder.follow(Plan(0, 0, 1), replace(self._outlook(), epoch_length=self._index + 1))
            recorder.note_batch(batch)
            if self._aftermath.before_ms is None and recorder.is_recording:
                self._aftermath.before_ms = self._recent_work_ms()
                recorder.clock.recent.clear()

    def batch_ended(self) -> None:
        recorder, trainer = self.recorder, self._trainer
        self._index += 1
        stepped = None
        if self._manual:
            stepped, recorder.cycle = self._manual.observe(), self._manual.cycle
        recorder.step(pausing=trainer.is_last_batch, stepped=stepped)
        if self._period and recorder.step_number % self._period == 0:
            self._is_due = True
        if recorder.plan is not None:
            self._batches_since_window = 0
            return
        if self._aftermath.after_ms is None and len(recorder.clock.recent) == RECENT_STEPS:
            self._aftermath.after_ms = self._recent_work_ms()
        self._batches_since_window += 1
        count = self._batches_since_window
        # Asking the other ranks costs a collective, so ask after 1, 2, 4, 8... batches.
        if recorder.has_result and (self._period or self._watch) and count & (count - 1) == 0:
            if all(self._group.gather(recorder.result_is_ready)):
                self._collect()
                if self._period or self._slowdown:
                    self._publish(after_batch=True)
            recorder.clock.begin()
        if count == _LONGEST_DELAY and self._epoch_length is None:
            self.settle(after_batch=True)
        if self._watch and count % RECENT_STEPS == 1 and count > 1:
            self._look_for_slowdown(self._watch)
        if recorder.flowing:
            self._schedule_if_due()

    def pause(self) -> None:
        self.recorder.pause()

    def validation_ended(self) -> None:
        """EarlyStopping and ModelCheckpoint may look for the metrics now, before the epoch is over."""
        if self.recorder.has_result:
            self._collect()
        if not self._unpublished:
            return
        may_never_end = self._epoch_length is None and not self._trainer.is_last_batch
        if self._period or self._slowdown or may_never_end:
            self._publish(after_batch=False)
            return
        profile = exchange.share_clock(self._group, self._merged, *self._clock_and_overhead())
        with warn_on_failure("log the profile"):
            if profile is not None:
                self._publisher.show_to_callbacks(self._monitor.preview(profile))

    def epoch_ended(self) -> None:
        recorder = self.recorder
        if not self._period:
            recorder.end_window()
        recorder.pause()
        if self._in_epoch:
            self._in_epoch, self._last_epoch_length = False, self._index
        self.settle()

    def training_ended(self) -> None:
        self.recorder.end_window()
        self.recorder.pause()
        self.settle()
        if self.recorder.plan_was_cut and not self.has_profile and self._trainer.is_global_zero:
            warn(
                "training ended before the first window began, so nothing was recorded. Lower wait or warmup."
            )

    def settle(self, after_batch: bool = False) -> None:
        """Publish the last window, waiting for it if need be."""
        if self.recorder.has_result:
            self._collect()
        if self._unpublished:
            self._publish(after_batch)

    def _resume(self) -> None:
        if not self._in_epoch:  # not at on_train_epoch_start, which a resumed epoch goes without
            self._begin_epoch()
        self._schedule_if_due()
        self.recorder.resume()

    def _begin_epoch(self) -> None:
        self._in_epoch = True
        self._index, _ = trainer_internals.finished_batches(self._trainer)
        self.recorder.epoch = self._trainer.current_epoch
        self.recorder.clock.ignore_next = True
        if not self._period:
            self.recorder.clock.reset()
        if not self._period and self._trainer.current_epoch % self._every_n_epochs == 0:
            self._slowdown = None
            self.recorder.schedule(self._outlook())

    def _schedule_if_due(self) -> None:
        if self._period and self._is_due and self.recorder.plan is None:
            self.settle(after_batch=self.recorder.flowing)
            self._is_due = False
            self.recorder.clock.begin()
            self.recorder.schedule(self._outlook())

    @property
    def _epoch_length(self) -> int | None:
        return epoch_length(self._trainer) or self._last_epoch_length

    def _outlook(self) -> UpcomingBatches:
        return look_ahead(
            self._trainer,
            index=self._index,
            step=self.recorder.step_number,
            length=self._epoch_length,
            period=self._period,
            accumulate=self._manual.cycle if self._manual else self._trainer.accumulate_grad_batches,
            # A callback that monitors our keys fails at a validation that comes before them.
            before_validation=not self._has_collected and bool(self._publisher.monitored_keys()),
        )

    def _collect(self) -> None:
        self._own = None
        with warn_on_failure("collect the profile"):
            self._own = self.recorder.collect()
        with self.recorder.holding_up():
            self._merged = exchange.share_profile(self._group, self._own)
        self._unpublished = self._has_collected = True
        if self._merged is None:
            self._publisher.stand_in_for_monitored_keys()

    def _recent_work_ms(self) -> list[float]:
        return [wall - wait for wall, wait in self.recorder.clock.recent]

    def _clock_and_overhead(self) -> tuple[Clock | None, float]:
        return self.recorder.unprofiled(), self.recorder.overhead_ms()

    def _publish(self, after_batch: bool) -> None:
        profile = exchange.share_clock(self._group, self._merged, *self._clock_and_overhead())
        own, reason = self._own, self._slowdown
        self._unpublished, self._own, self._merged, self._slowdown = False, None, None, None
        with warn_on_failure("save the profile"):
            if own is not None:
                self.recorder.complete(own)
        self.recorder.clock.reset()
        if profile is None:
            return
        with warn_on_failure("log the profile"):
            self.has_profile = True
            self._keep(profile)
            step = trainer_internals.logging_step(self._trainer, after_batch)
            good = self._monitor.last_good
            self._publisher.publish(self._monitor.review(profile, is_extra=reason is not None), step)
            if reason and good:
                self._publisher.announce([(None, slowdown.explain(good, profile, *reason))], step)
            advice = self._aftermath.judge(self._recent_work_ms(), profile)
            if advice and self._trainer.is_global_zero:
                warn(advice)

    def _look_for_slowdown(self, watch: SlowdownWatch) -> None:
        recorder = self.recorder
        is_slow = len(recorder.clock.recent) == RECENT_STEPS and watch.is_slow(
            wall for wall, _ in recorder.clock.recent
        )
        if not (watch.may_catch(recorder.step_number) and recorder.flowing):
            return
        wanted = is_slow and (self._monitor.last_good or self._merged) is not None
        reasons = [
            each for each in self._group.gather((watch.usual_ms, watch.slow_ms) if wanted else None) if each
        ]
        if reasons:
            self.settle(after_batch=True)
            self._slowdown = reasons[0]
            watch.caught(recorder.step_number)
            recorder.clock.reset()
            recorder.schedule(self._outlook(), wait=0)
