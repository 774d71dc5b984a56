"""The recorder: told of a loop's events, it runs a profiler window now and then.

It knows no framework. Each way in turns its loop's events into calls of its methods.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from time import perf_counter
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from lt_modprof.capture.batch_size import BatchMeter
from lt_modprof.capture.gpu_stream import GpuStream
from lt_modprof.capture.module_tree import batch_shapes, describe_shapes, gpus_of
from lt_modprof.capture.oom_site import watch_failed_allocations
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.profiler_run import ProfilerBusy, ProfilerRun
from lt_modprof.capture.torch_internals import next_sequence_number
from lt_modprof.errors import InputError, describe, warn, warn_on_failure
from lt_modprof.options import RecordingOptions
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.distributed.agreement import Action, Stop
from lt_modprof.recording.monitor import Monitor
from lt_modprof.recording.pacer import Pacer
from lt_modprof.recording.pipeline.exporter import Exporter
from lt_modprof.recording.pipeline.results import Results
from lt_modprof.recording.planner import PlannedWindow, Planner
from lt_modprof.recording.publisher import Publisher
from lt_modprof.recording.size_limit import SizeLimit
from lt_modprof.recording.states import TRANSITIONS, State
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.recording.timing.overhead import Stopwatch
from lt_modprof.recording.training_loop import TrainingLoop
from lt_modprof.trace.names import FETCH_RANGE, PREPARE_PREFIX

if TYPE_CHECKING:
    import torch

_LONGEST_DELAY = 1000  # batches, before publishing in an epoch that may never end
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _never_raises(
    method: Callable[Concatenate["Recorder", _Arguments], _Result],
) -> Callable[Concatenate["Recorder", _Arguments], _Result | None]:
    """The last line of defence. A failure that need cost only one window is caught further in."""

    @wraps(method)
    def guarded(self: "Recorder", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        try:
            return None if self.state is State.CLOSED else method(self, *args, **kwargs)
        except Exception as error:
            warn(f"stopped profiling after an unexpected error ({describe(error)}). Training goes on.")
            self.close(hurried=True)
            return None

    return guarded


class Recorder:
    """Make it on all ranks before any of them starts to train. No method raises, or issues a collective."""

    def __init__(self, loop: TrainingLoop, options: RecordingOptions, monitor: Monitor | None = None) -> None:
        self.state = State.IDLE
        self.clock = StepClock()
        self.results = Results(loop, options)
        self.publisher = Publisher(loop, self.results, self.clock, monitor, options)
        self.pacer = Pacer(loop, self.results.verdicts("pace"))
        self.missed_a_window = False  # batches ran out before its first recorded step
        self.batch_shapes: Sequence[Sequence[int]] = ()  # of the running batch
        self._loop = loop
        self._options = options
        self._process = os.getpid()
        self._recording_ranks = options.recording_ranks(loop.rank.world_size)
        self._size = SizeLimit(options, len(self._recording_ranks))
        self._batch_meter = BatchMeter()
        self._patches = Patches()
        self._planner = Planner(loop, options, self.publisher, self.pacer)
        self._planned: PlannedWindow | None = None
        self._window: ProfilerRun | None = None
        self._in_epoch = False
        self._budget = loop.budget if loop.leads_budget else None
        self._last_window_end = 0
        self._fetch_ranges: list[object] = []  # a dataset may have a loader of its own
        self._preparation_ranges: list[object] = []  # one of the user's methods may call another
        self._exporter = Exporter(loop, options, self._recording_ranks, self.results.files, self._patches)

    @property
    def loop(self) -> TrainingLoop:
        return self._loop

    def validation_turn(self, epoch: int) -> int:
        return self._planner.turn(epoch)

    @_never_raises
    def start(self) -> None:
        """Training begins: the model is on its device, and all ranks have made their recorders."""
        self._exporter.first_step = self._loop.step
        self._follow(gpus_of(self._loop.model, self._loop.device))
        if self._budget:
            self._budget.clock = self.clock
        self.results.start()
        self._planner.request_for_period()

    @_never_raises
    def resume(self) -> None:
        """A step begins here, after a pause. A fetch or a batch implies it."""
        if self.clock.running:
            return
        if not self._in_epoch:
            self._begin_epoch()
        self._plan_next_window(None)
        self.clock.start()
        self._begin_step()

    @_never_raises
    def fetch_started(self) -> None:
        if not self.clock.running:
            self.resume()
        if not self._fetch_ranges:
            if self._budget:
                self._budget.fetch_began()
            if self._preparation_ranges:
                self.clock.end_preparation()
            self.clock.begin_fetch()
        self._fetch_ranges.append(None if self._fetch_ranges else self.begin_range(FETCH_RANGE))

    @_never_raises
    def fetch_ended(self, batch: object = None, batch_sampler: object = None) -> None:
        if self._fetch_ranges:
            self.end_range(self._fetch_ranges.pop())
            if not self._fetch_ranges:
                self.clock.end_fetch()
                if self._preparation_ranges:
                    self.clock.begin_preparation()
                if self._budget:
                    self._budget.end(self._budget.data)
                if batch is not None:  # a loop that does not tell of its batches
                    self._note_batch(batch, batch_sampler)

    @_never_raises
    def preparation_started(self, method: str) -> None:
        """The user's own code begins to make a batch ready. A fetch inside it still counts as one."""
        if not self._preparation_ranges:
            self.clock.begin_preparation()
        self._preparation_ranges.append(self.begin_range(PREPARE_PREFIX + method))

    @_never_raises
    def preparation_ended(self) -> None:
        if self._preparation_ranges:
            self.end_range(self._preparation_ranges.pop())
            if not self._preparation_ranges:
                self.clock.end_preparation()

    def begin_range(self, name: str) -> object:
        return self._window.ranges.begin(name) if self._window and self.state is State.RECORDING else None

    def end_range(self, opened: object) -> None:
        if self._window is not None:
            self._window.ranges.end(opened)

    @_never_raises
    def batch_started(self, batch: object, is_last: bool = False) -> None:
        if not self.clock.running:
            self.resume()
        if self._budget:
            self._budget.step_began()
        planned = self._planned
        must_end = is_last and not self._options.every_n_train_steps and not self._spans_epochs
        if must_end and planned and planned.position < planned.plan.first_active:
            # Only now does an epoch of unknown length turn out to be shorter than the schedule.
            planned.shrink_to_last_batch(self._loop.upcoming(within_epoch=True))
            self._begin_step()
        self._note_batch(batch, self._loop.batch_sampler)

    def batch_ended(self, is_last: bool = False) -> None:
        """With `is_last`, no batch follows in this epoch."""
        self._exporter.batches += 1
        self._end_batch(is_last)
        # The other ranks stop there whatever has become of us, and this one would wait for them for ever.
        if self.publisher.agreement.stop_step == self._exporter.first_step + self._exporter.batches:
            self._loop.stop()

    @_never_raises
    def _end_batch(self, is_last: bool) -> None:
        if self.clock.is_capturing():  # nothing has run, so this was no step
            self._exporter.batches -= 1
            return
        self.batch_shapes = ()
        if self._budget:
            self._budget.step_ended()
        ran_optimizer, planned = self._loop.end_batch(), self._planned
        is_profiled = planned is not None and planned.position >= planned.plan.wait
        self.clock.lap(self._loop.step - 1, planned.result.profiled_ms if planned and is_profiled else None)
        if planned is not None:
            self._end_step(planned, ran_optimizer)
        step, period = self._loop.step, self._options.every_n_train_steps
        if period and step % period == 0:
            self._planner.request_for_period()
        if step == self._last_window_end + _LONGEST_DELAY and self._loop.epoch_may_never_end:
            self._settle(f"step {step}")
        self.publisher.batch_ended(step)
        for action in self.publisher.agreement.reach(step):
            self._carry_out(action)
        if is_last and self._spans_epochs:
            self.clock.stop()
        elif is_last:
            self.pause()
        else:
            self._go_on(step)

    def _go_on(self, step: int) -> None:
        """Another batch follows in this epoch."""
        self.publisher.log_early()
        self._planner.request_if_epoch_is_long()
        if self._planner.requested:
            self._plan_next_window(f"step {step}")
        self._begin_step()

    @property
    def _spans_epochs(self) -> bool:
        return self._planned is not None and self._planned.upcoming.spans_epochs

    @_never_raises
    def pause(self) -> None:
        """Something other than training comes next. That must not be recorded, or timed as a step."""
        self.clock.stop()
        if self._planned is None:
            return
        if any(self._planned.stepped):
            self._end_window(self._planned)
        else:  # it holds no optimizer step yet, so record the rest of the plan afterwards
            self._planned.stepped = []
            if self._window is not None:
                with self._own_work(self._planned):
                    self._enter(State.WAITING)

    @_never_raises
    def validation_ended(self, more_batches: bool) -> None:
        if self._options.every_n_train_steps or (more_batches and self._loop.epoch_may_never_end):
            self._settle(f"validation {self._loop.step}")
        elif self._loop.wants_metrics_early():
            self.preview()

    @_never_raises
    def preview(self) -> ProfileData | None:
        """The window that has ended and is not published yet, if there is one. Waits for its analysis."""
        return self.publisher.preview(self._loop.step)

    @_never_raises
    def epoch_ended(self, is_last: bool = False) -> None:
        """A window that has whole steps keeps them. With `is_last`, training has ended."""
        # If the clock still runs, the epoch has ended unforeseen, inside a step that had begun.
        if self._spans_epochs and not is_last and not self.clock.running:
            self._in_epoch = False
            return
        if self._planned is not None and (is_last or not self._options.every_n_train_steps):
            self.missed_a_window |= self._planned.position <= self._planned.plan.first_active
            self._end_window(self._planned)
        self.pause()
        self._in_epoch = False
        self._settle(f"epoch end {self._loop.step}")
        if is_last and self.results.channel:  # the store goes when rank 0's process ends
            self.results.channel.close()

    def keep_whole_steps(self, until: float) -> str:
        """After running out of memory, and before a hurried `close`. Returns what became of an open window.

        `until` is the `perf_counter()` up to which `close` may wait for analyses.
        """
        outcome, planned = "", self._planned
        if self.state is State.RECORDING and planned and planned.stepped and os.getpid() == self._process:
            steps = f"{len(planned.stepped)} whole step{'s' * (len(planned.stepped) > 1)} of the open window"
            outcome = f"Not kept, since saving would take seconds: {steps}."
            if self._size.is_quick_to_export(self._operations()):
                self._end_window(planned, hurried=True)
                outcome = f"Kept {steps}." if planned.result.run else ""
        self.publisher.keeps_unpublished = True
        self.results.hurried_wait_s = max(until - perf_counter(), 0.0)
        return outcome

    def close(self, hurried: bool = False) -> None:
        """Takes back every patch, and waits for the files: under two seconds if `hurried`."""
        if self.state is State.CLOSED or os.getpid() != self._process:  # all that is ours is the parent's
            return
        self._patches.undo()
        try:
            with warn_on_failure("close the profiler"):
                self._enter(State.CLOSED)
            with warn_on_failure("finish the last window"), self._loop.budget.profiler:
                self.results.finish_analyses(hurried)
        except BaseException:  # Ctrl-C
            hurried = True
            raise
        finally:
            self.state = State.CLOSED
            self._close_window()  # whatever has failed: a second profiler would crash on ours
            with warn_on_failure("save the last profile"):
                self.publisher.close()
            with warn_on_failure("finish writing files"):
                self.results.finish_files(hurried)

    def _enter(self, state: State) -> None:
        """The one place where the state changes, and with it the profiler."""
        assert state in TRANSITIONS[self.state], f"from {self.state} to {state}"
        self.state = state
        self._loop.budget.marks_everything = state in (State.WARMING_UP, State.RECORDING)
        if state is State.WARMING_UP:
            self.results.prepare()
            loop = self._loop
            self._window = ProfilerRun(
                loop.model,
                loop.wrapper,
                loop.holders,
                loop.device,
                loop.marks_root,
                self._options,
                self._give_up,
                self._check_size,
            )
            self._size.refresh(on_gpu=bool(self._window.gpus))
            self._follow(self._window.gpus)  # a plain loop may have moved its model since the start
        elif state is State.RECORDING and self._window is not None and (planned := self._planned):
            steps = planned.plan.length - planned.position
            self._window.start_recording(self._size.event_bytes(steps), self._size.most_events)
        else:
            self._close_window()

    def _follow(self, gpus: "Sequence[torch.device]") -> None:
        self.clock.gpu = self.clock.gpu or GpuStream.of_first_gpu(gpus)
        if gpus:
            watch_failed_allocations()
        if self._loop.leads_budget:  # the counter cannot tell validation from the training around it
            self._exporter.peak_memory.gpus = gpus

    def _close_window(self) -> None:
        window, self._window = self._window, None
        if window is not None:
            with warn_on_failure("close the profiler"):
                window.close()

    def _note_batch(self, batch: object, batch_sampler: object) -> None:
        window, planned = self._window, self._planned
        if size := self._batch_meter.measure(batch, window is not None, batch_sampler):
            self.clock.note_batch(size)
        try:
            self.batch_shapes = batch_shapes(batch)
        except Exception:  # a tensor subclass or a container with ways of its own
            self.batch_shapes = ()
        if window is not None and planned is not None:
            window.facts.note_batch(size)
            planned.batch_shape = planned.batch_shape or describe_shapes(self.batch_shapes)

    def _begin_epoch(self) -> None:
        self._in_epoch, self._exporter.epoch = True, self._loop.begin_epoch()
        if not self._spans_epochs:  # else first steps are the rule, and the clock covers all its epochs
            self.clock.ignore_next = True
            if not self._options.every_n_train_steps:
                self.clock.reset()
        if not self._options.every_n_train_steps:
            self._planner.request_for_epoch(self._exporter.epoch, self._planned)

    def _carry_out(self, action: Action) -> None:
        if isinstance(action, Stop):
            self._loop.stop()
        else:
            self._planner.request_extra(action, self._planned)

    def _plan_next_window(self, place: str | None) -> None:
        if self._planned is not None:
            return
        self._planned = self._planner.plan(partial(self._settle, place))
        if self._planned is None:
            return
        with self._own_work(self._planned, restart_clock=False):
            records = self._loop.rank.number in self._recording_ranks and not self.results.has_given_up
            self._enter(State.WAITING if records else State.SKIPPING)

    def _begin_step(self) -> None:
        if (planned := self._planned) is None or self.state is State.SKIPPING:
            return
        plan = planned.plan
        if planned.position >= plan.wait:
            with self._own_work(planned):
                if self.state is State.WAITING:
                    self._enter(State.WARMING_UP)
                is_active = planned.position >= plan.first_active
                if (
                    self.state is State.WARMING_UP
                    and is_active
                    and self._size.allows(plan.length - planned.position)
                ):
                    self._enter(State.RECORDING)
                if self._window is not None and self.state is State.RECORDING:
                    self._window.begin_step(self._loop.step)
        self._size.begin_step(self._operations())

    def _end_step(self, planned: PlannedWindow, ran_optimizer: bool | None) -> None:
        if self.state is State.RECORDING:
            self._check_size()
        is_recorded = self.state is State.RECORDING
        if is_recorded or (self.state is State.SKIPPING and planned.position >= planned.plan.first_active):
            foreseen = planned.upcoming.steps_optimizer(planned.position)
            planned.stepped.append(foreseen if ran_optimizer is None else ran_optimizer)
        if self._window is not None:
            self._window.end_step()
        self._size.end_step(self._operations(), is_recorded)
        planned.position += 1
        if planned.position == planned.plan.length or (is_recorded and not self._size.allows(1)):
            self._end_window(planned)

    def _end_window(self, planned: PlannedWindow, hurried: bool = False) -> None:
        result, raw_trace = planned.result, None
        result.recorded_steps = len(planned.stepped)
        result.recompiles_so_far = self._exporter.recompiles.so_far
        result.peak_memory_so_far = self._exporter.peak_memory.so_far
        self.results.announce(result)
        with self._own_work(planned):
            self._exporter.peak_memory.step_ended()
            if self._window is not None and planned.stepped and not self._loop.is_interrupted():
                raw_trace = self._exporter.export(planned, self._window, hurried)
                self.clock.ignore_next = self.clock.gpu is not None  # we have emptied the GPU's queue
            self._close_window()  # frees torch's events, at a cost that is ours
        self._enter(State.IDLE)
        self._planned, self._last_window_end = None, self._loop.step
        self.results.submit(result, raw_trace)
        self.publisher.add(result)
        if self._options.every_n_train_steps or result.extra or result.only_confirms:
            self.publisher.mark_due(reset_clock=not result.only_confirms)

    def _settle(self, place: str | None, reset_clock: bool = True) -> None:
        with self._loop.budget.profiler:
            self.publisher.settle(place, reset_clock)
        if self.clock.running:  # the wait was no part of a step
            self.clock.start()

    @contextmanager
    def _own_work(self, planned: PlannedWindow, restart_clock: bool = True) -> Iterator[None]:
        """Timed as overhead and kept off the step clock. A failure costs this window only."""
        stopwatch, window = Stopwatch(), self._window
        earlier_backlog_ms = window.backlog_ms if window else 0.0
        try:
            with self._loop.budget.profiler:
                yield
        except Exception as error:
            self._skip(error)
        window = window or self._window
        planned.result.own_ms += stopwatch.read_ms(window.backlog_ms - earlier_backlog_ms if window else 0.0)
        if restart_clock and self.clock.running:
            self.clock.start()

    def _skip(self, error: Exception) -> None:
        warn(f"skipped a window ({describe(error)}). Training goes on.")
        if not isinstance(error, ProfilerBusy):
            self.results.count_failure()
        if self.state is not State.SKIPPING:
            self._enter(State.SKIPPING)

    @_never_raises
    def _give_up(self, error: Exception) -> None:
        self._skip(error)

    @_never_raises
    def _check_size(self) -> None:
        try:
            self._size.check_running_step(self._operations())
        except InputError as error:
            self._skip(error)

    def _operations(self) -> int:
        return next_sequence_number() + (self._window.ranges.calls if self._window else 0)
