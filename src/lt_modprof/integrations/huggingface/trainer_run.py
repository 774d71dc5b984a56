"""One call of the Trainer's `train`, `evaluate` or `predict`.

Its callbacks hear nothing of fetches, forward, backward, the start of an evaluation or an exception. So
for the length of the call, methods of this one Trainer are wrapped. One that is missing is passed over.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from lt_modprof.capture.dataloader import time_fetches
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.wrapped_methods import wrap_in_class, wrap_method
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.integrations.huggingface.trainer_logs import TrainerLogs, is_tracker
from lt_modprof.integrations.huggingface.trainer_loop import TrainerLoop
from lt_modprof.profiles.schema import ROOT
from lt_modprof.recording.recorded_run import RecordedRun
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.training_loop import TrainingLoop
from lt_modprof.trace import names

_EPOCH = "_run_epoch"
_OUTERMOST = (
    _EPOCH,
    "_maybe_log_save_evaluate",
    "get_batch_samples",
    "training_step",
    "prediction_step",
)
# What a subclass overrides to make its batches: trl's trainers sample and score completions there.
_PREPARING = ("get_batch_samples", "_prepare_inputs", "_prepare_input")
_ROOT_RANGE = names.module_range(ROOT)


class TrainerRun(RecordedRun):
    loops: Sequence[TrainerLoop]

    def __init__(
        self,
        trainer: Any,
        logs: TrainerLogs,
        loops: Sequence[TrainerLoop],
        new_recorder: Callable[[TrainingLoop], Recorder],
    ) -> None:
        super().__init__(loops, new_recorder, perf_counter())
        self.trainer = trainer
        self.is_closed = False
        self._logs = logs
        self._is_alone = self._is_evaluating = loops[0].stage != "train"
        self._expects_fetch = self._is_evaluating  # other DataLoaders are part of whatever runs them
        self._has_finished = False

    def attach(self, others: Sequence[object]) -> None:
        """`others` are the callbacks to time."""
        self.start()
        trainer, patches = self.trainer, self.patches
        time_fetches(patches, self._fetch_started, self._fetch_ended)
        for name in _PREPARING:
            if getattr(getattr(trainer, name, None), "__module__", None) != "transformers.trainer":
                wrap_method(
                    patches,
                    Patch.TRAINER_METHODS,
                    trainer,
                    name,
                    lambda *_, _name=name, **__: self.preparing(_name),
                )
        for name, around in {
            "get_batch_samples": self._fetching,
            "training_step": self._training_step,
            "prediction_step": self._prediction_step,
            "evaluation_loop": self._evaluation,
            "_save_checkpoint": self._saving,
            "log": self._logging,
            "compute_loss": lambda *_, **__: self.doing(None, None if self._is_evaluating else _ROOT_RANGE),
            "_prepare_inputs": lambda *_, **__: self.doing(None, names.TRANSFER_RANGE),
        }.items():
            wrap_method(patches, Patch.TRAINER_METHODS, trainer, name, around)
        for name, range_name in (
            ("backward", names.BACKWARD_RANGE),
            ("clip_grad_norm_", names.OPTIMIZER_RANGE),
        ):
            wrap_method(
                patches,
                Patch.TRAINER_METHODS,
                trainer.accelerator,
                name,
                lambda *_, _name=range_name, **__: self.doing(None, _name),
            )
        for name in _OUTERMOST:
            wrap_method(patches, Patch.TRAINER_METHODS, trainer, name, self._closing_on_exception)
        # Before transformers 5 no method lies around an epoch.
        wrap_method(
            patches, Patch.TRAINER_METHODS, trainer.callback_handler, "call_event", self._closing_on_exception
        )
        wrap_method(
            patches, Patch.TRAINER_METHODS, trainer.accelerator, "clip_grad_norm_", self._closing_on_exception
        )
        if not (self._is_alone or hasattr(trainer, _EPOCH)):
            for stepper in (trainer.optimizer, trainer.lr_scheduler):
                wrap_in_class(patches, Patch.TRAINER_METHODS, stepper, "step", self._closing_on_exception)
        if self._is_alone:
            wrap_method(
                patches, Patch.TRAINER_METHODS, trainer, "compute_metrics", self._closing_on_exception
            )
        for callback in others:
            kinds = [kind for kind in type(callback).__mro__ if kind.__name__ != "TrainerCallback"]
            hooks = {name for kind in kinds for name in vars(kind) if name.startswith("on_")}
            self.time_methods(
                Patch.CALLBACK_HOOKS,
                callback,
                sorted(hooks),
                "logger" if is_tracker(callback) else "callback",
            )

    def begin_epoch(self) -> None:
        loop, arguments, done = self.loops[0], self.trainer.args, self.trainer.state.epoch or 0
        is_first = not self.budget.steps
        epoch = int(done) if is_first else loop.epoch + 1
        keeps_workers = arguments.dataloader_persistent_workers and not is_first
        self.epoch_began(epoch, starts_workers=arguments.dataloader_num_workers > 0 and not keeps_workers)
        resumes_inside = is_first and not arguments.ignore_data_skip
        loop.begin_pass(
            self.trainer.callback_handler.train_dataloader, epoch, done % 1 if resumes_inside else 0
        )

    def end_batch(self) -> None:
        if recorder := self.recorder:
            stops = self.trainer.control.should_training_stop and not self._is_evaluating
            with self.budget.profiler:
                recorder.batch_ended(stops or self._is_last_batch)

    def finish(self) -> None:
        if not self._has_finished:
            self._has_finished = True
            super().finish()
            self.log_budget()
            if self._is_alone and not self.budget.steps and self.loops[0].rank.number == 0:
                warn(
                    "nothing was recorded: the Trainer tells of an evaluation only after its first batch, "
                    "and this one had no other. Use more data, or smaller batches."
                )

    def close(self, hurried: bool) -> None:
        if not self.is_closed:
            self.is_closed = True
            super().close(hurried)
            with warn_on_failure("add the last metrics to log_history"):
                self._logs.add_to_history(before_last=True)

    @property
    def _is_last_batch(self) -> bool:
        return self.loops[-1 if self._is_evaluating else 0].batches_left == 1

    def _fetch_started(self) -> None:
        if self._expects_fetch and self.recorder:
            self.recorder.fetch_started()

    def _fetch_ended(self, batch: object, batch_sampler: object) -> None:
        if self._expects_fetch and self.recorder:
            self.recorder.fetch_ended()  # without the batch, which is a later step's
        # No method of ours lies around the running call, and the profiler may be open.
        if self._is_alone and batch is None and not isinstance(sys.exc_info()[1], StopIteration | None):
            self.close(hurried=True)

    def _begin_batch(self, batch: object) -> None:
        if recorder := self.recorder:
            with self.budget.profiler:
                recorder.batch_started(batch, self._is_last_batch)

    @contextmanager
    def _closing_on_exception(self, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self.is_closed:  # by a method further in
                self.close_after(error)
            raise

    @contextmanager
    def _fetching(self, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        self._expects_fetch = True
        yield
        self._expects_fetch = False

    @contextmanager
    def _training_step(
        self, /, model: object = None, inputs: object = None, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        self._begin_batch(inputs)
        yield

    @contextmanager
    def _prediction_step(
        self, /, model: object = None, inputs: object = None, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        if self._is_evaluating:  # else the user's own code calls it in a training step
            self._begin_batch(inputs)
        with self.doing(None, _ROOT_RANGE if self._is_evaluating else None):
            yield

    @contextmanager
    def _evaluation(self, /, dataloader: object = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        training = self.loops[0]
        if self._is_alone:  # ours has ended with no hook, so this one gets a run of its own
            self.finish()
            self.close(hurried=False)
            yield
            return
        with warn_on_failure("follow the evaluation"):
            self.evaluation_started(training.epoch)
            if self.recorder:
                self.loops[-1].begin_pass(dataloader, training.epoch)
        self._is_evaluating = self._expects_fetch = True
        try:
            yield
        finally:
            self._is_evaluating = self._expects_fetch = False
        self.evaluation_finished(more_batches=training.batches_left != 0)

    @contextmanager
    def _saving(self, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        if self.recorder:
            self.recorder.pause()
        with self.budget.activity("checkpoint"):
            yield

    @contextmanager
    def _logging(self, /, logs: Any = (), *args: Any, **kwargs: Any) -> Iterator[None]:
        with warn_on_failure("add our metrics to log_history"):
            if "train_runtime" in logs:  # at `on_train_end`, trackers have closed before our turn comes
                self.finish()
            self._logs.add_to_history()
        yield
