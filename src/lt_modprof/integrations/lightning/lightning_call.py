"""One call of the Trainer's `fit`, `validate`, `test` or `predict`: its session, loops and sinks."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.tensors import as_tensors
from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.class_names import framework_version
from lt_modprof.integrations.lightning import trackers
from lt_modprof.integrations.lightning.evaluation_loop import EvaluationLoop
from lt_modprof.integrations.lightning.fit_loop import FitLoop
from lt_modprof.integrations.lightning.lightning_loop import LightningLoop
from lt_modprof.integrations.lightning.logger_sink import LoggerSink, monitors_by_key
from lt_modprof.integrations.lightning.monitor_gate import MonitorGate
from lt_modprof.integrations.lightning.profiler_proxy import stand_in
from lt_modprof.integrations.this_machine import rank_in_trainer
from lt_modprof.integrations.timed_methods import time_methods
from lt_modprof.options import Options
from lt_modprof.profiles.schema import Stage
from lt_modprof.recording.job import Job
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.session import Session
from lt_modprof.reporters.metrics import BUDGET_PREFIX
from lt_modprof.storage import filesystem

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LOGGERS_METHODS = ("log_metrics", "save", "after_save_checkpoint")


class LightningCall:
    def __init__(
        self,
        trainer: "Trainer",
        callback: object,
        stages: Sequence[Stage],
        options: Options,
        new_session: Callable[[Job, Sequence[tuple[Loop, Sink]]], Session],
    ) -> None:
        """Training comes first among the `stages`, if it is one of them."""
        self.trainer = trainer
        self.has_started = False
        self.is_fit = stages[0] == "train"
        self._callback = callback
        self._sinks = [LoggerSink(trainer, stage, stage in options.stages) for stage in stages]
        self.loops: list[LightningLoop] = [
            FitLoop(trainer, sink.is_awaited)
            if sink.stage == "train"
            else EvaluationLoop(trainer, sink.stage)
            for sink in self._sinks
        ]
        job = Job(
            dirpath=filesystem.absolute(options.dirpath or _default_folder(trainer)),
            rank=rank_in_trainer(trainer.global_rank, trainer.world_size),
            framework="lightning",
            framework_version=framework_version(trainer),
            takes_rank_0s_folder=options.dirpath is None,
        )
        self.session = new_session(job, list(zip(self.loops, self._sinks, strict=True)))

    def start(self) -> None:
        """Call when a checkpoint, if any, has been restored."""
        self.has_started = True
        session = self.session
        with warn_on_failure("follow the callbacks that monitor our keys"):
            self._gate_monitors()
        with warn_on_failure("start the profiler"), session.budget.profiler:
            session.start()
            users_profiler = self.trainer.profiler  # type: ignore[attr-defined]
            session.patches.set(
                Patch.TRAINER_PROFILER, self.trainer, "profiler", stand_in(users_profiler, self)
            )
            for logger in self.trainer.loggers:
                time_methods(session, Patch.LOGGER_METHODS, logger, _LOGGERS_METHODS, "logger")

    def before_epoch(self) -> None:
        if self._is_attached:
            self.session.epoch_began(self.trainer.current_epoch, self._starts_workers(self.trainer.fit_loop))

    def fetch_started(self) -> None:
        if not self._is_attached:
            return
        if self.session.running_stage == "train":
            self._sinks[0].in_batch = False
        self.session.fetch_started()

    def training_batch_started(self, batch: object) -> None:
        self.session.batch_started(batch, self.trainer.is_last_batch, self.loops[0].batch_sampler)

    def training_batch_ended(self) -> None:
        self._sinks[0].in_batch = True
        self.session.batch_ended(self.trainer.is_last_batch)

    def after_epochs_batches(self) -> None:
        if self._is_attached:
            self.session.budget.leave_epoch()

    def epoch_ended(self) -> None:
        self._sinks[0].in_batch = False
        self.session.epoch_ended()
        self._show_monitored_budget()

    def evaluation_started(self) -> None:
        if not self.is_fit and self._starts_workers(getattr(self.trainer, "_active_loop", None)):  # private
            self.session.budget.switch(self.session.budget.worker_start)
        # A callback may run any loop at any time, the sanity check too.
        is_wanted = self.has_started and self.loops[-1].is_running()
        self.session.evaluation_started(self.trainer.current_epoch if is_wanted else None)

    def evaluation_batch_started(self, batch: object) -> None:
        loop = self.loops[-1]
        if isinstance(loop, EvaluationLoop) and self.session.running_stage == loop.stage:
            self.session.batch_started(batch, loop.is_last_batch, loop.batch_sampler)

    def evaluation_batch_ended(self) -> None:
        loop = self.loops[-1]
        if isinstance(loop, EvaluationLoop) and self.session.running_stage == loop.stage:
            self.session.batch_ended(loop.is_last_batch)

    def evaluation_finished(self) -> None:
        self.session.evaluation_finished(more_batches=not self.trainer.is_last_batch)
        if not self.is_fit:
            return
        if self._sinks[0].monitors():  # they look after each validation
            self.session.preview("train")
        if self.trainer.is_last_batch:
            self._show_monitored_budget()

    def callback_named(self, state_key: str) -> object:
        return next((each for each in self._callbacks if each.state_key == state_key), None)

    def _starts_workers(self, lightnings_loop: object) -> bool:
        loaders = getattr(getattr(lightnings_loop, "_combined_loader", None), "flattened", ())  # private
        with_workers = [loader for loader in loaders if getattr(loader, "num_workers", 0)]
        if not self.session.budget.steps:
            return bool(with_workers)
        return not all(getattr(loader, "persistent_workers", False) for loader in with_workers)

    def _show_monitored_budget(self) -> None:
        """Monitors look before the epoch's checkpoint is written, and so before its budget is logged."""
        with warn_on_failure("show the epoch's budget"):
            if monitored := monitors_by_key(self.trainer, BUDGET_PREFIX):
                so_far = self.session.budget.take_metrics(peek=True)
                wanted = {key: seconds for key, seconds in so_far.items() if key in monitored}
                self.trainer.callback_metrics.update(as_tensors(wanted))

    def _gate_monitors(self) -> None:
        if not self.is_fit:  # they act only there
            return
        for sink in self._sinks:
            for number, monitor in enumerate(sink.monitors()):
                MonitorGate(monitor, f"monitor {number}", sink, self.session).install()

    @property
    def _callbacks(self) -> list[Any]:
        return self.trainer.callbacks  # type: ignore[attr-defined, no-any-return]

    @property
    def _is_attached(self) -> bool:
        """The Tuner trains with the callbacks taken out."""
        return self._callback in self._callbacks


def _default_folder(trainer: "Trainer") -> str:
    folder = str(trainer.default_root_dir)
    if trainer.is_global_zero:  # the other ranks learn it from this one
        with warn_on_failure("find the logger's folder"):
            folder = trackers.run_folder(trainer)
    return filesystem.join(folder, "modprof")
