"""The callback for Hugging Face's `Trainer`. It turns the Trainer's events into calls of a `Recorder`."""

import atexit
import json
import os
import sys
from types import FrameType
from typing import Any

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(f"lt_modprof.huggingface needs the package transformers ({error})") from error

from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.callback_base import CallbackBase
from lt_modprof.integrations.huggingface.trainer_logs import TrainerLogs
from lt_modprof.integrations.huggingface.trainer_loop import TrainerLoop
from lt_modprof.integrations.huggingface.trainer_run import TrainerRun
from lt_modprof.profiles.schema import Stage
from lt_modprof.storage import filesystem
from lt_modprof.trace import names

__all__ = ["ModuleProfilerCallback"]
_STATE_FILE = "modprof_state.json"


class ModuleProfilerCallback(CallbackBase, TrainerCallback):
    """`ModuleProfiler` for `transformers.Trainer`, with the same arguments, keys and files.

    Batches are counted as forward passes, so an optimizer step has `gradient_accumulation_steps` of them.
    The stage "validate" is `Trainer.evaluate`, and "predict" is `Trainer.predict`.
    """

    _run: TrainerRun | None = None  # for the length of a call of the Trainer
    _is_unfollowed = False  # a lone evaluation runs, and we have found that it is not for us
    _optimizer_range: object = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "test" in self._stages:
            raise ValueError(
                "Hugging Face's Trainer has no test loop: its stages are train, validate and predict"
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_init_end(args, state, control)
        if frames := _trainers_frames():
            self._begin("train", frames[0].f_locals["self"])
            if checkpoint := frames[0].f_locals.get("resume_from_checkpoint"):
                with warn_on_failure("restore the baseline from the checkpoint"):
                    if os.path.exists(path := os.path.join(checkpoint, _STATE_FILE)):
                        with open(path, "rb") as file:
                            self._load_state(json.load(file))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if run := self._running:
            with warn_on_failure("time the epoch"):
                run.begin_epoch()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run and self._run.recorder:
            self._optimizer_range = self._run.recorder.begin_range(names.OPTIMIZER_RANGE)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run and self._run.recorder:
            self._run.recorder.end_range(self._optimizer_range)
        self._optimizer_range = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.end_batch()

    on_substep_end = on_step_end

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if run := self._running:
            run.epoch_ended()
            if run.recorder:
                run.recorder.epoch_ended()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and os.path.isdir(folder):
            with (
                warn_on_failure("save the baseline in the checkpoint"),
                filesystem.write_whole(os.path.join(folder, _STATE_FILE)) as file,
            ):
                file.write(json.dumps(self._state()).encode())

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if run := self._running:
            run.end_batch()
        elif not self._is_unfollowed and (frames := _trainers_frames()):
            # Of an evaluation outside training, the end of its first batch is the first that we hear.
            is_prediction = any(frame.f_code.co_name == "predict" for frame in frames)
            if not (trainer := frames[0].f_locals["self"]).is_in_train:
                self._begin("predict" if is_prediction else "validate", trainer)
            self._is_unfollowed = self._running is None

    def on_evaluate(self, args: Any, state: Any, control: Any, *metrics: Any, **kwargs: Any) -> None:
        self._is_unfollowed = False
        if self._run and self._run.loops[0].stage != "train":
            self._end()

    on_predict = on_evaluate

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a running call."""
        return {**vars(self), "_run": None, "_optimizer_range": None}

    @property
    def _running(self) -> TrainerRun | None:
        return None if self._run is None or self._run.is_closed else self._run

    def _begin(self, call: Stage, trainer: Any) -> None:
        self._abandon()
        callbacks = trainer.callback_handler.callbacks
        if sum(isinstance(each, ModuleProfilerCallback) for each in callbacks) > 1:
            raise ValueError(
                "a Trainer can have only one ModuleProfilerCallback: two profilers at once crash torch"
            )
        self._begin_call(trainer.model, call, trainer.args.process_index, trainer.args.world_size)
        if not (stages := self._stages_in(call)):
            return
        with warn_on_failure("set up the profiler"):
            logs = TrainerLogs(trainer)
            loops = [TrainerLoop(trainer, logs, stage, self._dirpath, self._keep) for stage in stages]
            run = self._run = TrainerRun(trainer, logs, loops, self._new_recorder)
            atexit.register(self._abandon)  # an exception may pass none of the methods that we wrap
            run.attach([each for each in callbacks if each is not self])
            if call != "train":
                loops[0].begin_pass(trainer.callback_handler.eval_dataloader, loops[0].epoch)
                loops[0].end_batch()
                run.evaluation_started(loops[0].epoch)
            elif trainer.args.process_index == 0:
                self._check_patterns(loops[0])

    def _end(self) -> None:
        if run := self._running:
            run.finish()
            run.close(hurried=False)
            self._conclude(run.loops)
        self._abandon()

    def _abandon(self) -> None:
        run, self._run = self._run, None
        atexit.unregister(self._abandon)
        if run:
            run.close(hurried=True)


def _trainers_frames() -> list[FrameType]:
    """Innermost first. Callbacks are not told which Trainer calls them."""
    frames = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainer):
            frames.append(frame)
        frame = frame.f_back
    return frames
