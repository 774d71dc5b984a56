"""One call of the Trainer's `fit`, `validate`, `test` or `predict`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lt_modprof.capture.patch_table import Patch
from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.lightning.evaluation_loop import EvaluationLoop
from lt_modprof.integrations.lightning.fit_loop import TrainerLoop
from lt_modprof.integrations.lightning.monitor_gate import MonitorGate
from lt_modprof.integrations.lightning.profiler_proxy import stand_in
from lt_modprof.recording.recorded_run import RecordedRun
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.training_loop import TrainingLoop

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LOGGERS_METHODS = ("log_metrics", "save", "after_save_checkpoint")


class TrainerRun(RecordedRun):
    loops: Sequence[TrainerLoop]

    def __init__(
        self,
        trainer: "Trainer",
        callback: object,
        loops: Sequence[TrainerLoop],
        new_recorder: Callable[[TrainingLoop], Recorder],
        began: float,
    ) -> None:
        super().__init__(loops, new_recorder, began)
        self.trainer = trainer
        self.has_started = False
        self._callback = callback

    def start(self) -> None:
        """Call when a checkpoint, if any, has been restored."""
        self.has_started = True
        with warn_on_failure("follow the callbacks that monitor our keys"):
            self._gate_monitors()
        with warn_on_failure("start the profiler"), self.budget.profiler:
            for loop in self.loops:
                loop.start()
            super().start()
            users_profiler = self.trainer.profiler  # type: ignore[attr-defined]
            self.patches.set(Patch.TRAINER_PROFILER, self.trainer, "profiler", stand_in(users_profiler, self))
            for logger in self.trainer.loggers:
                self.time_methods(Patch.LOGGER_METHODS, logger, _LOGGERS_METHODS, "logger")

    @property
    def is_last_evaluation_batch(self) -> bool:
        loop = self.loops[-1]
        return isinstance(loop, EvaluationLoop) and loop.is_last_batch

    def callback_named(self, state_key: str) -> object:
        return next((each for each in self._callbacks if each.state_key == state_key), None)

    def fetch_started(self) -> None:
        if (recorder := self.recorder) and (recorder.clock.running or self._is_attached):
            if recorder is self.recorders.get("train"):
                self.loops[0].in_batch = False
            recorder.fetch_started()

    def fetch_ended(self) -> None:
        if self.recorder:
            self.recorder.fetch_ended()

    def before_epoch(self) -> None:
        if self._is_attached:
            self.epoch_began(self.trainer.current_epoch, self.starts_workers(self.trainer.fit_loop))

    def after_epoch(self) -> None:
        if self._is_attached:
            self.epoch_ended()

    def starts_workers(self, lightnings_loop: object) -> bool:
        loaders = getattr(getattr(lightnings_loop, "_combined_loader", None), "flattened", ())  # private
        with_workers = [loader for loader in loaders if getattr(loader, "num_workers", 0)]
        return any(
            not (self.budget.steps and getattr(each, "persistent_workers", False)) for each in with_workers
        )

    def show_monitored_budget(self) -> None:
        if self.loops[0].stage == "train":
            with warn_on_failure("show the epoch's budget"):
                self.loops[0].show_monitored_budget()

    def _gate_monitors(self) -> None:
        if self.loops[0].stage != "train":  # they act only in a fit
            return
        for loop in self.loops:
            for number, monitor in enumerate(loop.monitors()):
                gate = MonitorGate(monitor, f"monitor {number}", loop, self.recorders.get(loop.stage))
                gate.install(self.patches)

    @property
    def _callbacks(self) -> list[Any]:
        return self.trainer.callbacks  # type: ignore[attr-defined, no-any-return]

    @property
    def _is_attached(self) -> bool:
        """The Tuner trains with the callbacks taken out."""
        return self._callback in self._callbacks
