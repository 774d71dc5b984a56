"""One run of a loop, such as a call of `fit`. An integration turns its events into these calls."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ParamSpec, TypeVar

from lt_modprof.capture.patches import Patches
from lt_modprof.errors import describe, warn, warn_on_failure
from lt_modprof.options import Options
from lt_modprof.profiles.schema import ProfileData, Stage
from lt_modprof.recording import out_of_memory
from lt_modprof.recording.distributed.verdicts import Verdicts
from lt_modprof.recording.job import Job, Shared
from lt_modprof.recording.live.heartbeat import Heartbeat
from lt_modprof.recording.machine import Machine
from lt_modprof.recording.pipeline.origin_reader import OriginReader
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.timing.budget import Activity, Budget
from lt_modprof.recording.timing.budget_log import BudgetLog

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Session:
    """It has a recorder for each stage, and passes each event to the one whose loop runs. No event raises."""

    count = 0  # of those that this process has made

    def __init__(
        self,
        job: Job,
        stages: Sequence[tuple[Loop, Sink]],
        options: Options,
        state: RunState,
        machine: Machine,
    ) -> None:
        """Make it on all ranks, before any of them runs a batch. The outermost loop comes first."""
        _check_stages([loop.stage for loop, _ in stages], options)
        Session.count += 1
        self.job = job
        self.budget = Budget(machine.now, job.began)
        self.patches = Patches()  # an integration's own, which `close` takes back
        self.is_closed = False
        self.has_failed = False  # the user's code has raised
        self._has_finished = False
        self._outermost, self._outermost_sink = stages[0]
        self._innermost = stages[-1][0]
        self._budget_log = BudgetLog(self.budget, self._outermost_sink)
        self._analyser = machine.new_analyser()
        self._process = os.getpid()
        self._recorders: dict[Stage, Recorder] = {}
        self._current: Recorder | None = None
        self._suspended: Recorder | None = None
        self._profiled_turn: int | None = None
        state.identity.writes_to(job.dirpath)
        # A merged profile has its lowest rank's origin, so a shared disk is spared the other ranks' git.
        asks_git = job.rank.number in options.recording_ranks(job.rank.world_size)[:1] or not job.rank.number
        self._origin_reader = OriginReader(job.framework_version, machine.code_path if asks_git else None)
        self._heartbeat: Heartbeat | None = None
        self._fetches = 0  # in any loop, followed or not
        self._shared = shared = Shared(job, state, machine, self.budget, self._analyser, self._origin_reader)
        for loop, sink in stages:
            with warn_on_failure("set up the profiler"), self.budget.profiler:
                stages_options, is_outermost = options.for_stage(loop.stage), loop is self._outermost
                self._recorders[loop.stage] = Recorder(loop, sink, stages_options, shared, is_outermost)

    # The run and its epochs

    def start(self) -> None:
        """The model is on its device, and a checkpoint has been restored. Training's loop runs from here."""
        for recorder in self._recorders.values():
            self._safely(recorder, recorder.start)
        self._current = self._recorders.get("train")
        if self._current is not None:
            self.budget.is_resumed = self._current.step > 0
            with warn_on_failure("watch the job"):
                sink = self._outermost_sink
                self._heartbeat = Heartbeat(self._current, sink, self._shared, lambda: self._fetches)

    def epoch_began(self, epoch: int | None, starts_workers: bool = False) -> None:
        """Before its first fetch. Logs the budget of the epoch before."""
        training = self._recorders.get("train")
        if training:
            training.announced_epoch = epoch
        was_spared = training is not None and training.parts.schedule.spares_this_epoch
        self._budget_log.epoch_began(epoch or 0, last_had_window=not was_spared)
        if starts_workers:
            self.budget.switch(self.budget.worker_start)

    def epoch_ended(self) -> None:
        """After its validation, if that follows. Publishes its window, which it may have to wait for."""
        self.budget.leave_epoch()
        if recorder := self._current:
            self._safely(recorder, recorder.epoch_ended, is_last_epoch=False)

    def finish(self) -> None:
        """No batch is to come in any stage. Publishes all that is left, while the trackers are open."""
        if self._has_finished:
            return
        self._has_finished, self._current = True, None
        if self._heartbeat:
            self._heartbeat.end()
        self.budget.leave_epoch()
        for recorder in self._recorders.values():
            self._safely(recorder, recorder.epoch_ended, is_last_epoch=True)
        self._budget_log.flush()
        for recorder in self._recorders.values():
            self._safely(recorder, recorder.parts.publisher.finish)

    def end(self, error: BaseException | None = None) -> None:
        """`finish` and `close`, or else `close_after`, for a loop that needs nothing between them."""
        if error is not None:
            self.close_after(error)
            return
        try:
            self.finish()
        except BaseException:  # Ctrl-C, while we wait for an analysis
            self.close(hurried=True)
            raise
        self.close()

    def close(self, hurried: bool = False) -> None:
        """Takes back every patch, and waits for the files: under two seconds if `hurried`. Safe to repeat."""
        if hurried:
            for recorder in self._recorders.values():
                recorder.parts.deadline.hurry()
        self._close(hurried)

    def note_failure(self, error: BaseException) -> None:
        """For the job's status. No batch is to come."""
        if self._heartbeat:
            self._heartbeat.end(error)

    def close_after(self, error: BaseException) -> None:
        """In place of `finish` and `close`. The error is only read."""
        self.has_failed = True
        self.note_failure(error)
        running = [self._current] if self._current else []
        recorders = [
            each for each in dict.fromkeys([*running, *self._recorders.values()]) if not each.is_closed
        ]
        report = None
        try:
            if recorders and os.getpid() == self._process:
                report = out_of_memory.salvage(error, self.job, recorders)
        finally:
            self.close(hurried=True)
        if report is not None:
            report()

    # A step

    def step_began(self) -> None:
        """A step begins. `fetch_started` and `batch_started` imply it."""
        if recorder := self._current:
            self._safely(recorder, recorder.step_began)

    def fetch_started(self) -> None:
        self._fetches += 1
        if recorder := self._current:
            self._safely(recorder, recorder.fetch_started)

    def fetch_ended(self, batch: object = None, batch_sampler: object = None) -> None:
        """Pass the batch only if `batch_started` is never called."""
        if recorder := self._current:
            self._safely(recorder, recorder.parts.step_parts.end_fetch, batch, batch_sampler)

    def batch_started(self, batch: object, is_last: bool = False, batch_sampler: object = None) -> None:
        if recorder := self._current:
            self._safely(recorder, recorder.batch_started, batch, is_last, batch_sampler)

    def batch_ended(self, is_last: bool = False) -> None:
        """Once the optimizer has run and the loop has counted it. `is_last` is within the epoch."""
        if recorder := self._current:
            recorder.step += 1
            self._safely(recorder, recorder.batch_ended, is_last)
            if self._heartbeat and self._heartbeat.wants_visit and recorder.loop is self._outermost:
                self._safely(recorder, self._heartbeat.visit)
            # The other ranks stop there whatever has become of us, and this one would wait for them for ever.
            if recorder.parts.agreement.stop_step == recorder.step:
                recorder.loop.stop()

    def pause(self) -> None:
        """Something other than a step comes next, such as a checkpoint."""
        if recorder := self._current:
            self._safely(recorder, recorder.pause)

    def leave_out_step(self) -> None:
        """The running one is like no other. An open window begins again after it."""
        if recorder := self._current:
            self._safely(recorder, recorder.leave_out_step)

    def cycle_changed(self) -> None:
        """The loop has learned how many batches make an optimizer step. Call before `batch_ended`."""
        if recorder := self._current:
            self._safely(recorder, recorder.cycle_changed)

    @contextmanager
    def preparing(self, method: str) -> Iterator[None]:
        """Around one of the user's methods that makes a batch ready."""
        recorder = self._current
        if recorder:
            self._safely(recorder, recorder.parts.step_parts.begin_preparation, method)
        try:
            yield
        finally:
            if recorder:
                self._safely(recorder, recorder.parts.step_parts.end_preparation)

    @contextmanager
    def doing(self, activity: Activity | None, range_name: str | None) -> Iterator[None]:
        """Counts the block in the budget, and names it in a window."""
        opened = self.begin_range(range_name) if range_name else None
        if activity:
            self.budget.begin(activity)
        try:
            yield
        finally:
            if activity:
                self.budget.end(activity)
            self.end_range(opened)

    def begin_range(self, name: str) -> object:
        """For `end_range`. The names that mean something are in trace/names.py."""
        return self._current.parts.capture.begin_range(name) if self._current else None

    def end_range(self, opened: object) -> None:
        if opened is not None and self._current:
            self._current.parts.capture.end_range(opened)

    # Other loops inside the outermost

    def before_validation(self) -> None:
        """Call at its first sign, and at any further one. `evaluation_started` implies it."""
        self._fetches += 1
        if self._outermost.stage != "train" or self.budget.phase.kind == "validation":
            return
        if training := self._recorders.get("train"):
            self._safely(training, training.pause)
        self.budget.switch(self.budget.activity("validation"))

    def evaluation_started(self, epoch: int | None) -> None:
        """One pass in each interval of the schedule is profiled, and none without the `epoch` around it."""
        self.before_validation()
        self._current = None
        if self._innermost.stage == "train" or epoch is None:
            return
        training = self._recorders.get("train")
        turn = training.parts.schedule.turn(epoch, training.step) if training else epoch
        if turn != self._profiled_turn:
            self._profiled_turn = turn
            self._current = self._recorders.get(self._innermost.stage)

    def evaluation_finished(self, more_batches: bool) -> None:
        """Its batches have run. `more_batches` tells whether the epoch of training around it goes on."""
        evaluating, training = self._current, self._recorders.get("train")
        self._current = training
        if self._outermost.stage != "train":
            self.finish()
        elif evaluating is not None and evaluating is not training:
            self._safely(evaluating, evaluating.epoch_ended, is_last_epoch=False)
        if training:
            self._safely(training, training.validation_ended, more_batches)

    def suspend(self) -> None:
        """One of the run's hooks has begun another call, such as `trainer.test()`, with its own session."""
        self.pause()
        self._suspended, self._current = self._current, None
        self.budget.begin_rare(self.budget.activity("validation"))

    def unsuspend(self) -> None:
        self.budget.end(self.budget.activity("validation"))
        self._current = self._suspended

    # Questions

    @property
    def running_stage(self) -> Stage | None:
        """None while a loop runs that is not followed."""
        return self._current.loop.stage if self._current else None

    @property
    def is_recording(self) -> bool:
        return self._current is not None and self._current.parts.runner.is_recording

    def step_held_a_pass_without_grad(self) -> bool:
        """Beyond those of the step before, as an evaluation does. That shows only inside a window."""
        return self._current is not None and self._current.parts.capture.step_held_a_pass_without_grad()

    def last_profiles(self) -> list[ProfileData]:
        """Of each stage that has one, the outermost first."""
        profiles = (recorder.parts.publisher.last_profile for recorder in self._recorders.values())
        return [profile for profile in profiles if profile is not None]

    def unrecorded_stages(self) -> dict[Stage, int]:
        """Those whose batches ran out before their first window began, each with its number of batches."""
        return {
            stage: recorder.step
            for stage, recorder in self._recorders.items()
            if recorder.missed_a_window and recorder.parts.publisher.last_profile is None
        }

    def preview(self, stage: Stage, unless_shown: bool = False) -> ProfileData | None:
        """Waits for a window that has ended and is not published, and shows it to the sink. No findings."""
        recorder = self._recorders.get(stage)
        if recorder is None or (unless_shown and not recorder.parts.delivery.has_unshown_window):
            return None
        return self._safely(recorder, recorder.parts.delivery.preview, recorder.step)

    def verdicts(self, stage: Stage, topic: str) -> Verdicts | None:
        """For an integration whose ranks must decide alike. None if this rank could not set the stage up."""
        recorder = self._recorders.get(stage)
        return recorder.parts.pipeline.verdicts(topic) if recorder else None

    def _safely(
        self,
        recorder: Recorder,
        event: Callable[_Arguments, _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result | None:
        """The last line of defence. A failure that need cost only one window is caught further in."""
        if recorder.is_closed:
            return None
        try:
            return event(*args, **kwargs)
        except Exception as error:
            warn(f"stopped profiling after an unexpected error ({describe(error)}). Training goes on.")
            if os.getpid() == self._process:
                recorder.parts.deadline.hurry()
                recorder.close(after_exception=False)
            return None

    def _close(self, hurried: bool) -> None:
        self.patches.undo()
        self._current = None
        if self.is_closed or os.getpid() != self._process:  # in a forked child, all else is the parent's
            return
        self.is_closed = True
        with ExitStack() as closing:  # the last one first, since their patches lie on top of each other
            closing.callback(self._origin_reader.close)
            closing.callback(self._analyser.close)
            if self._heartbeat:
                closing.callback(self._heartbeat.close, hurried)
            for recorder in self._recorders.values():
                closing.callback(recorder.close, after_exception=self.has_failed)
            if self._heartbeat:
                self._heartbeat.await_last_beat(hurried)


def _check_stages(stages: Sequence[Stage], options: Options) -> None:
    if len(set(stages)) < len(stages):
        raise ValueError(f"each loop needs a `stage` of its own, and these have {stages}")
    for stage in stages:
        if stage != "train" and stage not in options.stages:
            raise ValueError(f"there is a loop for {stage!r}, which the option `stages` lacks")
