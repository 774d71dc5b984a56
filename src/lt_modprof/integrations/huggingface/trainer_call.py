"""One call of the Trainer's `train`, `evaluate` or `predict`: its session, loops and sink.

Its callbacks hear nothing of fetches, forward, backward or the start of an evaluation. So for the length
of the call, methods of this one Trainer are wrapped. One that is missing is passed over.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lt_modprof.capture.dataloader import time_fetches
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.wrapped_methods import wrap_method
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.integrations.class_names import framework_version
from lt_modprof.integrations.huggingface.trainer_loop import TrainerLoop
from lt_modprof.integrations.huggingface.trainer_sink import TrainerSink, is_tracker
from lt_modprof.integrations.this_machine import rank_in_trainer
from lt_modprof.integrations.timed_methods import time_methods
from lt_modprof.profiles.schema import ROOT, CallbackKind, Stage
from lt_modprof.recording.job import Job
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.session import Session
from lt_modprof.storage import filesystem
from lt_modprof.trace import names

# What a subclass overrides to make its batches: trl's trainers sample and score completions there.
_PREPARING = ("get_batch_samples", "_prepare_inputs", "_prepare_input")
_ROOT_RANGE = names.module_range(ROOT)
_Around = Callable[..., AbstractContextManager[None]]


class TrainerCall:
    def __init__(
        self,
        trainer: Any,
        stages: Sequence[Stage],
        dirpath: str | None,
        new_session: Callable[[Job, Sequence[tuple[Loop, Sink]]], Session],
    ) -> None:
        """Training comes first among the `stages`, if it is one of them."""
        arguments = trainer.args
        self.trainer = trainer
        self.is_training = stages[0] == "train"
        self.loops = [TrainerLoop(trainer, stage, lambda: self._is_evaluating) for stage in stages]
        self._sink = TrainerSink(trainer)
        self._is_evaluating = not self.is_training
        self._expects_fetch = self._is_evaluating  # other DataLoaders are part of whatever runs them
        self._has_finished = False
        # The Trainer uploads its whole folder, but for names that begin with an underscore.
        default = filesystem.join(arguments.output_dir, "_modprof" if arguments.push_to_hub else "modprof")
        rank = rank_in_trainer(arguments.process_index, arguments.world_size)
        job = Job(
            filesystem.absolute(dirpath or default),
            rank,
            "huggingface",
            framework_version=framework_version(trainer),
        )
        self.session = new_session(job, [(loop, self._sink) for loop in self.loops])

    def start(self, other_callbacks: Sequence[object]) -> None:
        outermost = self.loops[0]
        if not self.is_training:  # its first batch has run
            outermost.begin_pass(self.trainer.callback_handler.eval_dataloader, outermost.epoch)
            outermost.end_batch()
        self.session.start()
        self._wrap_methods()
        time_fetches(self.session.patches, self._fetch_started, self._fetch_ended)
        for callback in other_callbacks:
            kinds = [kind for kind in type(callback).__mro__ if kind.__name__ != "TrainerCallback"]
            hooks = sorted({name for kind in kinds for name in vars(kind) if name.startswith("on_")})
            kind: CallbackKind = "logger" if is_tracker(callback) else "callback"
            time_methods(self.session, Patch.CALLBACK_HOOKS, callback, hooks, kind)
        if not self.is_training:
            self.session.evaluation_started(outermost.epoch)

    def begin_epoch(self) -> None:
        loop, arguments = self.loops[0], self.trainer.args
        epochs_done = self.trainer.state.epoch or 0
        is_first = not self.session.budget.steps
        epoch = int(epochs_done) if is_first else loop.epoch + 1
        keeps_workers = arguments.dataloader_persistent_workers and not is_first
        self.session.epoch_began(epoch, arguments.dataloader_num_workers > 0 and not keeps_workers)
        resumes_inside = is_first and not arguments.ignore_data_skip
        share_done = epochs_done % 1 if resumes_inside else 0
        loop.begin_pass(self.trainer.callback_handler.train_dataloader, epoch, share_done)

    def end_batch(self) -> None:
        if self.session.running_stage is None:
            return
        stops = self.trainer.control.should_training_stop and not self._is_evaluating
        with self.session.budget.profiler:
            self.session.batch_ended(stops or self._running_loop.batches_left == 1)

    def finish(self) -> None:
        if self._has_finished:
            return
        self._has_finished = True
        self.session.finish()
        if not self.is_training and not self.session.budget.steps and self.session.job.rank.number == 0:
            warn(
                "nothing was recorded: the Trainer tells of an evaluation only after its first batch, "
                "and this one had no other. Use more data, or smaller batches."
            )

    def close(self, error: BaseException | None = None, hurried: bool = False) -> None:
        if self.session.is_closed:
            return
        if error is None:
            self.session.close(hurried)
        else:
            self.session.close_after(error)
        with warn_on_failure("add the last metrics to log_history"):
            self._sink.add_to_history(before_last=True)

    @property
    def _running_loop(self) -> TrainerLoop:
        return self.loops[-1] if self._is_evaluating else self.loops[0]

    def _wrap_methods(self) -> None:
        session, trainer = self.session, self.trainer

        def wrap(owner: object, name: str, around: _Around) -> None:
            wrap_method(session.patches, Patch.TRAINER_METHODS, owner, name, around)

        def preparing(name: str) -> _Around:
            return lambda *_, **__: session.preparing(name)

        def in_range(name: str) -> _Around:
            return lambda *_, **__: session.doing(None, name)

        for name in _PREPARING:
            if getattr(getattr(trainer, name, None), "__module__", None) != "transformers.trainer":
                wrap(trainer, name, preparing(name))
        wrap(trainer, "get_batch_samples", self._fetching)
        wrap(trainer, "_prepare_inputs", in_range(names.TRANSFER_RANGE))
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer, "prediction_step", self._prediction_step)
        wrap(trainer, "compute_loss", self._computing_loss)
        wrap(trainer, "_save_checkpoint", self._saving)
        wrap(trainer, "log", self._logging)
        wrap(trainer.accelerator, "backward", in_range(names.BACKWARD_RANGE))
        wrap(trainer.accelerator, "clip_grad_norm_", in_range(names.OPTIMIZER_RANGE))
        if self.is_training:
            wrap(trainer, "_run_epoch", lambda *_, **__: self._closing_on_exception())
            wrap(trainer, "evaluation_loop", self._evaluation)

    def _fetch_started(self) -> None:
        if self._expects_fetch:
            self.session.fetch_started()

    def _fetch_ended(self, batch: object, batch_sampler: object) -> None:
        if self._expects_fetch:
            self.session.fetch_ended()  # without the batch, which is a later step's

    def _begin_batch(self, batch: object) -> None:
        if self.session.running_stage is None:
            return
        loop = self._running_loop
        with self.session.budget.profiler:
            self.session.batch_started(batch, loop.batches_left == 1, loop.batch_sampler)

    @contextmanager
    def _closing_on_exception(self) -> Iterator[None]:
        """For where it may be caught before it leaves the call, as `auto_find_batch_size` does."""
        try:
            yield
        except BaseException as error:
            self.close(error)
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
        with self._closing_on_exception():
            yield

    @contextmanager
    def _prediction_step(
        self, /, model: object = None, inputs: object = None, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        if self._is_evaluating:  # else the user's own code calls it in a training step
            self._begin_batch(inputs)
        with self.session.doing(None, _ROOT_RANGE if self._is_evaluating else None):
            yield

    def _computing_loss(self, /, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return self.session.doing(None, None if self._is_evaluating else _ROOT_RANGE)

    @contextmanager
    def _evaluation(self, /, dataloader: object = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        training = self.loops[0]
        with warn_on_failure("follow the evaluation"):
            self.session.evaluation_started(training.epoch)
            if self.session.running_stage is not None:
                self.loops[-1].begin_pass(dataloader, training.epoch)
        self._is_evaluating = self._expects_fetch = True
        with self._closing_on_exception():
            yield
        self._is_evaluating = self._expects_fetch = False
        self.session.evaluation_finished(more_batches=training.batches_left != 0)

    @contextmanager
    def _saving(self, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        self.session.pause()
        with self.session.budget.activity("checkpoint"):
            yield

    @contextmanager
    def _logging(self, /, logs: Any = (), *args: Any, **kwargs: Any) -> Iterator[None]:
        with warn_on_failure("add our metrics to log_history"):
            if "train_runtime" in logs:  # at `on_train_end`, trackers have closed before our turn comes
                self.finish()
            self._sink.add_to_history()
        yield
