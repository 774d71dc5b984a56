"""Builds a recorder's parts. Each is given only parts that were built before it, so none calls back."""

from collections.abc import Callable

from lt_modprof.options import Options
from lt_modprof.profiles.schema import Clock
from lt_modprof.recording.deadline import Deadline
from lt_modprof.recording.delivery import Delivery
from lt_modprof.recording.distributed.agreement import Agreement
from lt_modprof.recording.ended_windows import EndedWindows
from lt_modprof.recording.follow_ups import FollowUps
from lt_modprof.recording.job import Shared
from lt_modprof.recording.pacer import Pacer
from lt_modprof.recording.pipeline.window_pipeline import Pipeline
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.publisher import Publisher
from lt_modprof.recording.schedule import Schedule
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.recording.timing.lasting_cost import LastingCost
from lt_modprof.recording.timing.own_work import OwnWork
from lt_modprof.recording.timing.rank_history import RankHistory
from lt_modprof.recording.timing.step_parts import StepParts
from lt_modprof.recording.window_runner import WindowRunner


class Parts:
    def __init__(
        self,
        loop: Loop,
        sink: Sink,
        options: Options,
        shared: Shared,
        is_outermost: bool,
        step: Callable[[], int],
    ) -> None:
        """`is_outermost` is false for validation inside training, whose batches the budget does not count.

        `step` tells how many batches have finished.
        """
        rank = shared.job.rank
        is_training = loop.stage == "train"
        steps_budget = shared.budget if is_outermost else None
        self.options = options
        self.budget = shared.budget
        self.monitor = shared.state.monitors[loop.stage]
        self.deadline = Deadline(loop.is_interrupted)
        self._is_outermost = is_outermost

        self.clock = StepClock(shared.machine.now)
        self.pipeline = Pipeline(loop.stage, options, shared, self.deadline)
        channel = self.pipeline.channel if is_training else None  # no other stage has anything to agree on
        self.agreement = Agreement(channel, self.pipeline.background, step)
        self.capture = shared.machine.new_capture(loop, options)
        self.step_parts = StepParts(self.clock, steps_budget, self.capture)
        if is_outermost:
            self.capture.time_compilation(self.budget.compilation.__enter__, self.budget.compilation.__exit__)
        self.history: RankHistory | None = None
        if rank.connect is not None and loop.stage == "train":
            self.history = RankHistory(self.clock, self.capture.time_waits(), rank.world_size)
        own_work = OwnWork(self.clock, self.budget, self.capture)

        def batches_left() -> int | None:
            return loop.upcoming(within_epoch=True).left

        def clock_so_far() -> Clock | None:
            return self.clock.summary(loop.upcoming(within_epoch=True).cycle, options.active)

        pacer = Pacer(shared.job.pace, self.budget, rank, self.pipeline.verdicts("pace"), batches_left)
        self.schedule = Schedule(loop, options, pacer)
        self.runner = WindowRunner(self.capture, self.pipeline, own_work, self.deadline, rank)
        lasting_cost = LastingCost(self.clock, steps_budget, self.capture, own_work, self.deadline)
        ended = EndedWindows(
            self.pipeline, self.capture, self.clock, lasting_cost, steps_budget, clock_so_far
        )
        self.publisher = Publisher(shared, self.pipeline.files, sink, self.monitor, options.log_report)
        self.follow_ups = FollowUps(self.agreement, self.monitor, self.clock, options, shared, is_training)
        self.delivery = Delivery(ended, self.publisher, self.follow_ups, own_work)

    def start(self, batches: Callable[[], int]) -> None:
        """`batches` tells how many have finished in this session."""
        self.capture.start(self._is_outermost, batches)
        self.clock.gpu = self.capture.gpu
        if self._is_outermost:
            self.budget.clock = self.clock
        self.pipeline.start()
