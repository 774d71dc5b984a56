"""Takes one window through its plan: wait, warm up, record, export."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from lt_modprof.errors import ProfilerBusy, describe, warn, warn_on_failure
from lt_modprof.profiles.schema import Run
from lt_modprof.recording.deadline import Deadline
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.machine import Capture
from lt_modprof.recording.pipeline.window_pipeline import Pipeline
from lt_modprof.recording.plan import step_weights
from lt_modprof.recording.timing.own_work import OwnWork
from lt_modprof.recording.window import State, Window


class WindowRunner:
    """If the profiler fails, the window runs its course without it, so that the ranks stay in step."""

    def __init__(
        self, capture: Capture, pipeline: Pipeline, own_work: OwnWork, deadline: Deadline, rank: Rank
    ) -> None:
        self.window: Window | None = None
        self.is_recording = False
        self._capture = capture
        self._pipeline = pipeline
        self._own_work = own_work
        self._deadline = deadline
        self._rank = rank

    @property
    def spans_epochs(self) -> bool:
        return self.window is not None and self.window.upcoming.spans_epochs

    @property
    def profiled_ms(self) -> list[float] | None:
        """Where the length of the running step belongs, if the profiler slows it on any rank."""
        window = self.window
        if window is None or window.position < window.plan.wait:
            return None
        return window.profiled_ms

    def open(self, window: Window) -> None:
        self.window = window
        # The other ranks only keep in step with those that record.
        records = self._rank.number in self._recording_ranks(window) and not self._pipeline.has_given_up
        with self._skipping_on_failure(window):
            self._enter(window, State.WAITING if records else State.SKIPPING)

    def take_back(self) -> Window | None:
        """The open window, if it is far from beginning."""
        window = self.window
        if window is None or window.capture_id or not self.steps_to_wait():
            return None
        window.move_to(State.REQUESTED)
        self.window = None
        return window

    def steps_to_wait(self) -> int | None:
        """So many may end with only `pass_over`. None for any number."""
        window = self.window
        return None if window is None else max(window.plan.wait - window.position - 2, 0)

    def pass_over(self, steps: int) -> None:
        if self.window is not None:
            self.window.position += steps

    def begin_step(self, number: int) -> None:
        window = self.window
        if window is None or window.state is State.SKIPPING:
            return
        if window.position == window.plan.wait - 1:  # the first profiled step's size is judged by this one
            self._capture.begin_step(number)
        if window.position < window.plan.wait:
            return
        with self._skipping_on_failure(window):
            if window.state is State.WAITING:
                self._enter(window, State.WARMING_UP)
                self._pipeline.prepare()
                self._capture.warm_up(self.skip, window.options, len(self._recording_ranks(window)))
                self._own_work.profiler_opened()
            steps_left = window.plan.length - window.position
            may_record = window.state is State.WARMING_UP and window.position >= window.plan.first_active
            if may_record and self._capture.has_room_for(steps_left):
                self._enter(window, State.RECORDING)
                self._capture.start_recording(steps_left)
            self._capture.begin_step(number)

    def end_step(self, window: Window, ran_optimizer: bool | None) -> bool:
        """Returns whether the window is complete."""
        if window.position < window.plan.wait - 1:
            window.position += 1
            return False
        if window.state is not State.SKIPPING:
            self._capture.end_step()
        is_active = window.position >= window.plan.first_active
        if self.is_recording or (window.state is State.SKIPPING and is_active):
            if ran_optimizer is None:
                ran_optimizer = window.upcoming.steps_optimizer(window.position)
            window.stepped.append(ran_optimizer)
        window.position += 1
        if window.position == window.plan.length:
            return True
        return self.is_recording and not self._capture.has_room_for(1)

    def begin_again(self, window: Window) -> None:
        """Throws away what has been recorded. The rest of the plan is recorded after a pause."""
        window.stepped.clear()
        if window.state in (State.WARMING_UP, State.RECORDING):
            with self._skipping_on_failure(window):
                self._enter(window, State.WAITING)

    def finish(self, window: Window, run: Run, cycle: int) -> None:
        """Exports the whole steps that it has, and hands it to the pipeline. `run` tells where they lie."""
        window.ended_at = time.time()
        self._pipeline.announce(window)
        with self._skipping_on_failure(window):
            self._capture.peak_memory_bytes(is_step_end=True)
            if self.is_recording and window.stepped and not self._deadline.is_interrupted():
                self._export(window, run, cycle)
            self._stop_profiler()  # frees torch's events, at a cost that is ours
        self._enter(window, State.ENDED)
        self.window = None
        self._pipeline.submit(window)

    def skip(self, error: Exception) -> None:
        """Also for the capture to call, from inside the user's code. So it never raises."""
        warn(f"skipped a window ({describe(error)}). Training goes on.")
        if not isinstance(error, ProfilerBusy):
            self._pipeline.count_failure()
        self._stop_profiler()
        if self.window is not None and self.window.state is not State.SKIPPING:
            with warn_on_failure("skip the window"):
                self._enter(self.window, State.SKIPPING)

    def close(self) -> None:
        """An open window is thrown away."""
        self.window = None
        self._stop_profiler()

    def _recording_ranks(self, window: Window) -> tuple[int, ...]:
        return window.options.recording_ranks(self._rank.world_size)

    def _enter(self, window: Window, state: State) -> None:
        window.move_to(state)
        self.is_recording = state is State.RECORDING
        if state not in (State.WARMING_UP, State.RECORDING):
            self._stop_profiler()

    def _stop_profiler(self) -> None:
        self.is_recording = False
        self._own_work.profiler_closed()
        with warn_on_failure("close the profiler"):
            self._capture.stop()

    def _export(self, window: Window, run: Run, cycle: int) -> None:
        if cycle > 1 and len(set(window.stepped)) == 1:
            warn(
                f"the optimizer runs once in {cycle} batches, but the window could hold only batches "
                f"{'with' if window.stepped[0] else 'without'} it, so its cost is not spread over them."
            )
        weights = tuple(step_weights(window.stepped, cycle, window.repeat, run.step or 0))
        self._pipeline.start_worker()
        with self._pipeline.files.temporary_path() as path:
            window.run = self._capture.export(path, run, weights, self._deadline.is_hurried)
        window.raw_trace = path
        self._own_work.emptied_the_gpus_queue()

    @contextmanager
    def _skipping_on_failure(self, window: Window) -> Iterator[None]:
        with self._own_work.on(window):
            try:
                yield
            except Exception as error:
                self.skip(error)
