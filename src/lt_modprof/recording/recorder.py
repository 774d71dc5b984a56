"""The life of a window, for the callback and for `profile()` alike.

Where a window lies depends only on the calls made here, never on what failed or which rank this is.
So all ranks agree on when there is a result to exchange.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from msgspec.structs import replace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.analysis.findings.incomplete_trace import NO_KERNELS
from lt_modprof.capture.dataloader import WorkerTap
from lt_modprof.capture.distributed import Group
from lt_modprof.capture.module_tree import describe_batch
from lt_modprof.capture.window import ProfilerBusy, Subject, Window
from lt_modprof.errors import describe, warn, warn_on_failure
from lt_modprof.options import RecordingOptions
from lt_modprof.recording.clock import StepClock
from lt_modprof.recording.delivery import Delivery, KeptTraces
from lt_modprof.recording.schedule import UpcomingBatches, Plan, plan_window, step_weights
from lt_modprof.reporters.notes import COLD
from lt_modprof.schema import Clock, ProfileData, Run
from lt_modprof.trace.names import FETCH_RANGE

_FAILURES_BEFORE_GIVING_UP = 3
_DELIVERIES_AT_ONCE = 2
PATIENCE_AFTER_EXCEPTION_S = 5.0


@dataclass
class _Progress:
    """How far a plan has come."""

    outlook: UpcomingBatches
    skipping: bool = False  # this process records nothing of it
    position: int = 0  # batches since it was made
    stepped: list[bool] = field(default_factory=list)  # for each recorded batch, whether it ran the optimizer
    batch_shape: str | None = None
    own_ms: float = 0.0
    profiled_ms: list[float] = field(default_factory=list)


class Recorder:
    def __init__(
        self,
        subject: Subject,
        group: Group,
        options: RecordingOptions,
        dirpath: str,
        workers: WorkerTap | None,
        step: int = 0,
    ) -> None:
        self.group = group
        self.clock = StepClock()
        self.step_number = step  # of the batch that runs now or next
        self.cycle = 1  # batches per optimizer step
        self.epoch: int | None = None
        self.plan: Plan | None = None
        self.flowing = False  # batches follow one another, with no validation or epoch end between
        self.has_result = False  # a window has ended, and `collect` has not been called since
        self.plan_was_cut = False  # batches ran out before a window's first recorded step
        self.dirpath = dirpath
        self._subject = subject
        self._options = options
        self._workers = workers
        self._first_step = step
        self._records_here = options.ranks is None or self.group.rank in options.ranks
        self._window: Window | None = None
        self._filling: Delivery | None = None  # of the open window
        self._result: Delivery | None = None  # of the window that ended last
        self._deliveries: list[Delivery] = []
        self._failures = 0
        self._fetch_range: object = None
        self._fetch_depth = 0
        self._kept_traces = KeptTraces(options.keep_last)
        self._now = _Progress(UpcomingBatches())
        self._ended = _Progress(UpcomingBatches())  # of the window that ended last

    def schedule(self, outlook: UpcomingBatches, wait: int | None = None) -> None:
        options = self._options
        wanted = Plan(options.wait if wait is None else wait, options.warmup, options.active)
        self.follow(plan_window(wanted, outlook), outlook)

    def follow(self, plan: Plan, outlook: UpcomingBatches) -> None:
        self._discard_window()
        self.plan, self.cycle = plan, outlook.cycle
        self._now = _Progress(outlook, skipping=not self._records_here)
        if self.flowing:
            self._begin_step()

    @property
    def is_recording(self) -> bool:
        """Whether the batch that runs now is one of the plan's active ones."""
        return self.plan is not None and self._now.position >= self.plan.first_active

    def resume(self) -> None:
        self.flowing = True
        self.clock.begin()
        if self.plan is not None:
            self._begin_step()

    def begin_fetch(self) -> None:
        self._fetch_depth += 1
        if self._fetch_depth == 1:  # a dataset may have a loader of its own
            self.clock.begin_fetch()
            if self._window is not None and self._window.ranges is not None:
                self._fetch_range = self._window.ranges.begin(FETCH_RANGE)

    def end_fetch(self) -> None:
        if self._fetch_depth == 1:
            self.clock.end_fetch()
            if self._window is not None and self._window.ranges is not None:
                self._window.ranges.end(self._fetch_range)
        self._fetch_depth = max(self._fetch_depth - 1, 0)

    def note_batch(self, batch: object) -> None:
        if self._window is not None and self._now.batch_shape is None:
            with warn_on_failure("read the batch's shape"):
                self._now.batch_shape = describe_batch(batch)

    def step(self, pausing: bool = False, stepped: bool | None = None) -> None:
        """A batch has ended. With `pausing`, something other than a batch comes next.

        `stepped` says whether it ran the optimizer, where the outlook cannot.
        """
        plan = self.plan
        profiled = plan is not None and self._now.position >= plan.wait
        elapsed_ms = self.clock.lap(profiled)
        self.step_number += 1
        if plan is not None:
            if profiled:
                self._now.profiled_ms.append(elapsed_ms)
            if self.is_recording and self.flowing:
                foreseen = self._now.outlook.steps_optimizer(self._now.position)
                self._now.stepped.append(foreseen if stepped is None else stepped)
                if self._window is not None:
                    self._window.end_step()
            self._now.position += 1
            if self._now.position == plan.length:
                self._finish()
            elif not pausing:
                self._begin_step()
        if pausing:
            self.pause()

    def pause(self) -> None:
        """Nothing but training may be recorded: end the window early, or put it off."""
        self.flowing = False
        if self.plan is not None and any(self._now.stepped):
            self._finish()
        else:  # it holds no optimizer step yet, so record the rest of the plan afterwards
            self._discard_window()
            self._now.stepped = []

    def end_window(self) -> None:
        """No more batches will come for this plan. Keep whatever whole steps it has."""
        if self.plan is not None and self._now.stepped:
            self._finish()
        self._discard_window()
        self.plan_was_cut |= self.plan is not None
        self.plan = None

    @property
    def result_is_ready(self) -> bool:
        return self._result is None or self._result.answered

    def collect(self) -> ProfileData | None:
        """This rank's profile of the window that ended last. Waits for the helper, for a bounded time."""
        self.has_result = False
        if self._result is None:
            return None
        with self.holding_up():
            profile = self._result.profile()
        if profile is None:
            self._count_failure()
            return None
        self._failures = 0
        if profile.run.gpu_in_use and profile.device != "cuda":
            warn(NO_KERNELS)
        if profile.run.cold:
            warn(f"{COLD} More batches, or a larger wait, would avoid that.")
        return profile

    @contextmanager
    def holding_up(self) -> Iterator[None]:
        """Count the time towards the last window's overhead."""
        began = perf_counter()
        yield
        self._ended.own_ms += (perf_counter() - began) * 1e3

    def unprofiled(self) -> Clock | None:
        return self.clock.summary(self.cycle)

    def overhead_ms(self) -> float:
        """Our own calls, and how much longer the profiled steps took than the others."""
        clock = self.unprofiled()
        stretch = (
            sum(self._ended.profiled_ms) - len(self._ended.profiled_ms) * clock.wall_ms if clock else 0.0
        )
        return max(self._ended.own_ms + stretch, 0.0)  # steps are short while the host runs ahead

    def complete(self, profile: ProfileData) -> ProfileData:
        """Add what only the steps around the window could tell, to the saved profile too."""
        profile = with_findings(replace(profile, clock=self.unprofiled(), overhead_ms=self.overhead_ms()))
        if self._result is not None:
            self._result.save_again(profile)
        return profile

    def close(self, patience_s: float | None = None) -> None:
        self.plan = None
        self.flowing = False
        self._discard_window()
        while self._deliveries:
            with warn_on_failure("finish writing a window"):
                self._deliveries.pop(0).close(patience_s)

    def _begin_step(self) -> None:
        if self.plan is None or self._now.position < self.plan.wait or self._now.skipping:
            return
        with self._own_work():
            if self._window is None:
                self._make_room()
                self._window = Window(self._subject, self._options, self._give_way)
                self._filling = Delivery(self.dirpath, self._kept_traces)
            if self.is_recording:
                self._window.begin_step(self.step_number)

    def _finish(self) -> None:
        self.plan, self.has_result, self._result = None, True, None
        window, delivery = self._window, self._filling
        if window is not None and delivery is not None:
            with self._own_work():
                self._now.own_ms -= window.backlog_ms
                run = window.describe(self._describe_run())
                lanes = self._workers.lanes(window.began_ns) if self._workers else []
                window.export(delivery.raw_trace, run, step_weights(self._now.stepped, self.cycle), lanes)
                window = self._window = None  # frees torch's events, at a cost that is ours
                delivery.send(run)
                self._result, self._filling = delivery, None
                self._deliveries.append(delivery)
        self._ended = self._now

    def _describe_run(self) -> Run:
        first, cycle, ranks = (
            self.step_number - len(self._now.stepped),
            self.cycle,
            self._options.ranks,
        )
        if cycle > 1 and len(set(self._now.stepped)) == 1:
            warn(
                f"the optimizer runs once in {cycle} batches, but the window could hold only batches "
                f"{'with' if self._now.stepped[0] else 'without'} it, so its cost is not spread over them."
            )
        return Run(
            epoch=self.epoch,
            step=first,
            rank=self.group.rank,
            world_size=self.group.world_size,
            expected_ranks=ranks and tuple(rank for rank in ranks if rank < self.group.world_size),
            batch_shape=self._now.batch_shape,
            cold=first == self._first_step,
        )

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Timed as overhead and kept off the step clock. A failure costs this window only."""
        began = perf_counter()
        try:
            yield
        except Exception as error:
            self._skip(error)
        self._now.own_ms += (perf_counter() - began) * 1e3
        self.clock.begin()

    def _give_way(self) -> None:
        self._skip(ProfilerBusy())

    def _skip(self, error: Exception) -> None:
        self._now.skipping = True
        self._discard_window()
        warn(f"skipped a window ({describe(error)}). Training goes on.")
        if not isinstance(error, ProfilerBusy):
            self._count_failure()

    def _count_failure(self) -> None:
        self._failures += 1
        if self._failures == _FAILURES_BEFORE_GIVING_UP:
            self._records_here = False
            warn(f"{self._failures} windows in a row failed, so this process records no more of them.")

    def _discard_window(self) -> None:
        window, delivery, self._window, self._filling = self._window, self._filling, None, None
        for part in (window, delivery):
            if part is not None:
                with warn_on_failure("close the profiler"):
                    part.close()

    def _make_room(self) -> None:
        while self._deliveries and (
            self._deliveries[0].finished or len(self._deliveries) >= _DELIVERIES_AT_ONCE
        ):
            self._deliveries.pop(0).close()
