"""Lightning's training loop: its coming batches, optimizer steps and validations."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from lt_modprof.integrations.lightning import lightning_loop
from lt_modprof.recording.plan import UpcomingBatches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class FitLoop(lightning_loop.LightningLoop):
    def __init__(self, trainer: "Trainer", metrics_are_awaited: Callable[[], bool]) -> None:
        super().__init__(trainer, "train")
        self._metrics_are_awaited = metrics_are_awaited
        self._step = 0  # batches finished, over the whole run
        # Under manual optimization only watching tells how many batches make an optimizer step.
        self._manual_cycle = 1
        self._manual_batches = 0
        self._global_step = 0

    def start(self) -> int:
        self._global_step = self._trainer.global_step
        self._step = self._finished_batches("total")
        return self._step

    def begin_epoch(self) -> int:
        self._last_epoch_length = self._index or self._last_epoch_length
        self._index = self._finished_batches("current")
        return self._trainer.current_epoch

    def end_batch(self) -> bool | None:
        self._step += 1
        self._index += 1
        if self._model.automatic_optimization:
            return None
        self._manual_batches += 1
        if self._trainer.global_step == self._global_step:
            return False
        self._manual_cycle = max(self._manual_cycle, self._manual_batches)  # an epoch's last may be short
        self._global_step, self._manual_batches = self._trainer.global_step, 0
        return True

    def upcoming(self, within_epoch: bool) -> UpcomingBatches:
        trainer, index, length = self._trainer, self._index, self._epoch_length
        limits = self._limits(within_epoch)
        validate_every = None
        if trainer.enable_validation:
            validate_every = _finite(getattr(trainer, "val_check_batch", None))
        counts_across_epochs = trainer.check_val_every_n_epoch is None
        since_validation = self._step if counts_across_epochs else None
        # A callback that monitors our keys has nothing to go by at a validation that comes before them.
        if validate_every and self._metrics_are_awaited():
            counted = self._step if counts_across_epochs else index
            limits.append(validate_every - counted % validate_every)
        if length and validate_every == length and trainer.check_val_every_n_epoch:
            validate_every = length * trainer.check_val_every_n_epoch
            since_validation = length * trainer.current_epoch + index
        return UpcomingBatches(
            left=min(limits, default=None),
            index=index,
            epoch_length=length,
            validate_every=validate_every,
            since_validation=since_validation,
            accumulate=self._accumulate,
        )

    def is_running(self) -> bool:
        return not (self._trainer.validating or self._trainer.sanity_checking)

    def _limits(self, within_epoch: bool) -> list[int]:
        """The batches that are left, by each of the Trainer's limits."""
        trainer, index, length = self._trainer, self._index, self._epoch_length
        limits = []
        if length and within_epoch:
            limits.append(length - index)
        elif length and trainer.max_epochs is not None and trainer.max_epochs != -1:
            limits.append(length * (trainer.max_epochs - trainer.current_epoch) - index)
        if trainer.max_steps != -1:
            optimizers = 1 if self._model.automatic_optimization else max(len(trainer.optimizers), 1)
            steps_left = math.ceil((trainer.max_steps - trainer.global_step) / optimizers)
            limits.append(steps_left * self._accumulate - index % self._accumulate)
        return limits

    @property
    def _accumulate(self) -> int:
        if self._model.automatic_optimization:
            return self._trainer.accumulate_grad_batches
        return self._manual_cycle

    @property
    def _epoch_length(self) -> int | None:
        return _finite(self._trainer.num_training_batches) or self._last_epoch_length

    def _finished_batches(self, scope: str) -> int:
        """In the "current" epoch, or in "total". Without this private name, a resumed run counts from 0."""
        progress = getattr(lightning_loop.epoch_loop_of(self._trainer), "batch_progress", None)
        return 0 if progress is None else int(getattr(progress, scope).processed)


def _finite(count: float | None) -> int | None:
    return None if count is None or math.isinf(count) else int(count)
