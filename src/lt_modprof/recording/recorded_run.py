"""One call of a framework's `fit`, `test` or the like: a recorder for each stage that it profiles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import perf_counter

from lt_modprof.capture.dynamo import around_compilation
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.wrapped_methods import wrap_in_class
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.profiles.schema import BudgetKind, Stage
from lt_modprof.recording.out_of_memory import close_after
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.states import State
from lt_modprof.recording.timing.budget import Activity, Budget
from lt_modprof.recording.training_loop import TrainingLoop
from lt_modprof.trace import names

_BUDGET_LOG_SHARE = 0.01  # of the run's time, for logging the budgets of epochs that have no window


class RecordedRun:
    def __init__(
        self, loops: Sequence[TrainingLoop], new_recorder: Callable[[TrainingLoop], Recorder], began: float
    ) -> None:
        """Training's loop comes first, if there is one. `began` is when the user made the call."""
        self.loops = loops
        self.patches = Patches()
        self.recorders: dict[Stage, Recorder] = {}
        self.recorder: Recorder | None = None  # of the loop that runs now
        self.budget = budget = Budget(began)
        self._suspended: Recorder | None = None
        self._profiled_turn: int | None = None
        self._unlogged_epoch: int | None = None
        self._next_budget_log = 0.0
        for loop in loops:
            loop.budget, loop.worker, loop.leads_budget = budget, loops[0].worker, loop is loops[0]
            with warn_on_failure("set up the profiler"), budget.profiler:
                self.recorders[loop.stage] = new_recorder(loop)
        around_compilation(self.patches, budget.compilation.__enter__, budget.compilation.__exit__)

    @property
    def is_recording(self) -> bool:
        return self.recorder is not None and self.recorder.state is State.RECORDING

    def start(self) -> None:
        for recorder in self.recorders.values():
            recorder.start()
        self.recorder = self.recorders.get("train")

    @contextmanager
    def doing(self, activity: Activity | None, range_name: str | None) -> Iterator[None]:
        """Counts the block in the budget, and names it in a window."""
        recorder = self.recorder
        opened = recorder.begin_range(range_name) if recorder and range_name else None
        if activity:
            self.budget.begin(activity)
        try:
            yield
        finally:
            if activity:
                self.budget.end(activity)
            if recorder:
                recorder.end_range(opened)

    @contextmanager
    def preparing(self, method: str) -> Iterator[None]:
        """Around one of the user's methods that makes a batch ready."""
        recorder = self.recorder
        if recorder:
            recorder.preparation_started(method)
        try:
            yield
        finally:
            if recorder:
                recorder.preparation_ended()

    def time_methods(self, patch: Patch, owner: object, methods: Sequence[str], kind: BudgetKind) -> None:
        """Of a logger or a callback."""
        name = type(owner).__name__
        prefix = names.LOGGER_PREFIX if kind == "logger" else names.CALLBACK_PREFIX
        activity, range_name = self.budget.activity(kind, name), prefix + names.escape(name)
        for method in methods:
            wrap_in_class(
                self.patches, patch, owner, method, lambda *_, **__: self.doing(activity, range_name)
            )

    def epoch_began(self, epoch: int, starts_workers: bool) -> None:
        training = self.recorders.get("train")
        was_spared = training is not None and not training.pacer.has_granted_this_epoch
        if was_spared and perf_counter() < self._next_budget_log:
            self._forget_budget()
        else:
            self.log_budget()
        self._unlogged_epoch = epoch
        if starts_workers:
            self.budget.switch(self.budget.worker_start)

    def epoch_ended(self) -> None:
        """Its batches have run."""
        self.budget.switch(self.budget.activity("other"))

    def log_budget(self) -> None:
        """Only once the epoch is quite over: its checkpoint is written after all other hooks."""
        epoch, self._unlogged_epoch = self._unlogged_epoch, None
        if epoch is None:
            return
        began = perf_counter()
        with warn_on_failure("log the epoch's budget"), self.budget.profiler:
            self.loops[0].log_budget(epoch)
        self._next_budget_log = began + (perf_counter() - began) / _BUDGET_LOG_SHARE

    def _forget_budget(self) -> None:
        """Of the epoch that has ended: a tracker can take longer over it than the epoch took."""
        with warn_on_failure("time the epoch"), self.budget.profiler:
            self.budget.take_metrics()

    def before_validation(self) -> None:
        if self.loops[0].stage == "train" and self.budget.phase.kind != "validation":
            if training := self.recorders.get("train"):
                training.pause()
            self.budget.switch(self.budget.activity("validation"))

    def suspend(self) -> None:
        """One of the run's hooks has begun another call, such as `trainer.test()`."""
        self._suspended, self.recorder = self.recorder, None
        if self._suspended:
            self._suspended.pause()
        self.budget.begin_rare(self.budget.activity("validation"))

    def resume(self) -> None:
        self.budget.end(self.budget.activity("validation"))
        self.recorder = self._suspended

    def evaluation_started(self, epoch: int | None) -> None:
        """Only the first pass of each turn is profiled, and none without the `epoch` that it lies in."""
        self.before_validation()
        stage, self.recorder = self.loops[-1].stage, None
        if stage == "train" or epoch is None:
            return
        training = self.recorders.get("train")
        turn = training.validation_turn(epoch) if training else epoch
        if turn != self._profiled_turn:
            self.recorder, self._profiled_turn = self.recorders.get(stage), turn

    def evaluation_finished(self, more_batches: bool) -> None:
        """Its batches have run. `more_batches` tells whether the epoch of training around it goes on."""
        evaluating, self.recorder = self.recorder, self.recorders.get("train")
        if self.loops[0].stage != "train":
            self.finish()
        elif evaluating is not None and evaluating is not self.recorder:
            evaluating.epoch_ended()
        if self.recorder:
            self.recorder.validation_ended(more_batches)

    def finish(self) -> None:
        """No batch is to come in any stage."""
        self.epoch_ended()
        for recorder in self.recorders.values():
            recorder.epoch_ended(is_last=True)
        for loop in self.loops:
            missed = loop.stage in self.recorders and self.recorders[loop.stage].missed_a_window
            if missed and not loop.last_profile and loop.rank.number == 0:
                what = "training" if loop.stage == "train" else f"the {loop.stage} loop"
                warn(
                    f"{what} ended before the first window began, so nothing was recorded. "
                    "Lower wait or warmup."
                )

    def close_after(self, error: BaseException) -> None:
        for recorder in self.recorders.values():
            recorder.publisher.logs_unpublished = True
        close_after(error, list(self.recorders.values()), self.recorder, lambda: self.close(hurried=True))

    def close(self, hurried: bool) -> None:
        self.patches.undo()
        self.recorder = None
        began = perf_counter()

        def close(recorder: Recorder) -> None:
            """The stages share the worker, and so the time for it."""
            results = recorder.results
            results.hurried_wait_s = max(results.hurried_wait_s - (perf_counter() - began), 0.0)
            recorder.close(hurried)

        with ExitStack() as closing:  # the last one first, since their patches lie on top of each other
            for recorder in self.recorders.values():
                closing.callback(close, recorder)
