"""A loop of the Trainer as a session sees it. A batch is one forward pass, also under accumulation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lt_modprof.capture.target import Target
from lt_modprof.profiles.schema import Stage
from lt_modprof.recording.plan import UpcomingBatches
from lt_modprof.recording.protocols import Loop


class TrainerLoop(Loop):
    def __init__(self, trainer: Any, stage: Stage, is_evaluating: Callable[[], bool]) -> None:
        self.stage = stage
        self.epoch = int(trainer.state.epoch or 0)
        self.batch_sampler: object = None
        self._trainer = trainer
        self._is_evaluating = is_evaluating
        self._accumulate: int = trainer.args.gradient_accumulation_steps if stage == "train" else 1
        self._length: int | None = None
        self._index = 0  # batches finished in this epoch

    def target(self) -> Target:
        trainer = self._trainer
        return Target(
            trainer.model,
            wrapper=trainer.model_wrapped,
            holders=[trainer, *trainer.callback_handler.callbacks],
            device=trainer.args.device,
            optimizers=[trainer.optimizer],
            marks_root=True,
        )

    def start(self) -> int:
        if self.stage != "train":
            return self._index
        return int(self._trainer.state.global_step) * self._accumulate

    @property
    def batches_left(self) -> int | None:
        """In this epoch, the running one included."""
        return None if self._length is None else self._length - self._index

    def begin_pass(self, loader: Any, epoch: int, share_done: float = 0.0) -> None:
        # On several ranks, accelerate wraps it. With `split_batches` it makes the batches of all ranks.
        wrapped = getattr(loader, "batch_sampler", None)
        is_split = getattr(self._trainer.accelerator, "split_batches", False)
        self.batch_sampler = None if is_split else getattr(wrapped, "batch_sampler", wrapped)
        try:
            self._length = len(loader) or None
        except TypeError:
            self._length = None
        self.epoch, self._index = epoch, round(share_done * (self._length or 0))

    def begin_epoch(self) -> int:
        return self.epoch

    def end_batch(self) -> None:
        self._index += 1

    def upcoming(self, within_epoch: bool) -> UpcomingBatches:
        state, accumulate = self._trainer.state, self._accumulate
        if self.stage != "train":
            return UpcomingBatches(left=self.batches_left, index=self._index, epoch_length=self._length)
        done = state.global_step * accumulate + self._index % accumulate
        limits = [state.max_steps * accumulate - done, self.batches_left if within_epoch else None]
        upcoming = UpcomingBatches(
            left=min(limit for limit in limits if limit is not None),
            index=self._index,
            epoch_length=self._length,
            accumulate=accumulate,
        )
        arguments = self._trainer.args
        if arguments.eval_strategy == "steps":
            return replace(upcoming, validate_every=state.eval_steps * accumulate, since_validation=done)
        if "epoch" in (arguments.eval_strategy, arguments.save_strategy):  # saving ends a window too
            return replace(upcoming, validate_every=self._length)
        return upcoming

    def is_running(self) -> bool:
        return self._is_evaluating() != (self.stage == "train")

    def stop(self) -> None:
        self._trainer.control.should_training_stop = True
