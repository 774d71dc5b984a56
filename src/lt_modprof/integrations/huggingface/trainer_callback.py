"""The callback for Hugging Face's `Trainer`. It turns the Trainer's events into calls of a `Session`."""

import json
import os
from functools import partial
from typing import Any

try:
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint
except ImportError as error:
    raise ImportError(f"lt_modprof.huggingface needs the package transformers ({error})") from error

from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.integrations.callback_base import CallbackBase
from lt_modprof.integrations.huggingface.running_calls import RunningCall, calls_with, follow_calls
from lt_modprof.integrations.huggingface.trainer_call import TrainerCall
from lt_modprof.profiles.schema import Stage
from lt_modprof.storage import filesystem
from lt_modprof.trace import names

_STATE_FILE = "modprof_state.json"


class ModuleProfilerCallback(CallbackBase, TrainerCallback):
    """`ModuleProfiler` for `transformers.Trainer`, with the same arguments, keys and files.

    Batches are counted as forward passes, so an optimizer step has `gradient_accumulation_steps` of them.
    The stage "validate" is `Trainer.evaluate`, and "predict" is `Trainer.predict`.
    """

    _call: TrainerCall | None = None
    _is_unfollowed = False  # a lone evaluation runs, and we have found that it is not for us
    _optimizer_range: object = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "test" in self._options.stages:
            raise ValueError(
                "Hugging Face's Trainer has no test loop: its stages are train, validate and predict"
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_init_end(args, state, control)
        calls = [call for call in calls_with(self) if call.method == "train"]
        if not calls:
            warn("nothing is profiled, since this training did not begin in transformers' Trainer.train().")
            return
        self._begin("train", calls[-1])
        with warn_on_failure("restore the baseline from the checkpoint"):
            self._restore(calls[-1].arguments.get("resume_from_checkpoint"), args.output_dir)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._open_call:
            with warn_on_failure("time the epoch"):
                call.begin_epoch()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._call:
            self._optimizer_range = self._call.session.begin_range(names.OPTIMIZER_RANGE)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._call:
            self._call.session.end_range(self._optimizer_range)
        self._optimizer_range = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._call:
            self._call.end_batch()

    on_substep_end = on_step_end

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._open_call:
            call.session.epoch_ended()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and os.path.isdir(folder):
            with (
                warn_on_failure("save the baseline in the checkpoint"),
                filesystem.write_whole(os.path.join(folder, _STATE_FILE)) as file,
            ):
                file.write(json.dumps(self._state.state_dict()).encode())

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._open_call:
            call.end_batch()
        elif not self._is_unfollowed and (calls := calls_with(self)):
            # Of an evaluation outside training, the end of its first batch is the first that we hear.
            if not calls[0].trainer.is_in_train:
                self._begin("predict" if any(map(_is_prediction, calls)) else "validate", calls[0])
            self._is_unfollowed = self._open_call is None
            calls[0].on_exit.callback(setattr, self, "_is_unfollowed", False)

    def on_evaluate(self, args: Any, state: Any, control: Any, *metrics: Any, **kwargs: Any) -> None:
        if self._call and not self._call.is_training:
            self._end()

    on_predict = on_evaluate

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a running call."""
        return {**vars(self), "_call": None, "_optimizer_range": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._was_made()  # perhaps in another process

    def _was_made(self) -> None:
        follow_calls(Trainer)

    @property
    def _open_call(self) -> TrainerCall | None:
        return None if self._call is None or self._call.session.is_closed else self._call

    def _begin(self, stage: Stage, running: RunningCall) -> None:
        trainer = running.trainer
        if self._call:  # `auto_find_batch_size` begins again inside one call
            self._call.close(hurried=True)
            self._call = None
        others = [each for each in trainer.callback_handler.callbacks if each is not self]
        if any(isinstance(each, ModuleProfilerCallback) for each in others):
            raise ValueError(
                "a Trainer can have only one ModuleProfilerCallback: two profilers at once crash torch"
            )
        stages = self._begin_call(trainer.model, stage, trainer.args.process_index, trainer.args.world_size)
        if not stages:
            return
        with warn_on_failure("set up the profiler"):
            call = self._call = TrainerCall(trainer, stages, self._options.dirpath, self._new_session)
            running.on_exit.push(partial(self._exit, call))
            call.start(others)
            if stage == "train" and trainer.args.process_index == 0:
                self._check_patterns(call.loops[0])

    def _restore(self, checkpoint: Any, output_dir: str) -> None:
        if checkpoint is True:
            checkpoint = get_last_checkpoint(output_dir)  # type: ignore[no-untyped-call]
        if checkpoint and os.path.exists(path := os.path.join(checkpoint, _STATE_FILE)):
            with open(path, "rb") as file:
                self._state.load_state_dict(json.load(file))

    def _exit(self, call: TrainerCall, kind: object, error: BaseException | None, traceback: object) -> None:
        """The Trainer's call is over, perhaps with no hook."""
        if call is self._call:
            self._end(error)

    def _end(self, error: BaseException | None = None) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        try:
            if error is None:
                call.finish()
        except BaseException as interruption:  # Ctrl-C, while we wait for an analysis
            error = interruption
            raise
        finally:
            call.close(error)
        self._conclude(call.session, lambda: [filesystem.absolute(call.trainer.args.output_dir)])


def _is_prediction(call: RunningCall) -> bool:
    """A subclass's own `predict` shows only in what it tells the evaluation loop."""
    return call.method == "predict" or call.arguments.get("description") == "Prediction"
