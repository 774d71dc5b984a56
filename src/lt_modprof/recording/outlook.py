"""What the Trainer can tell of the coming batches."""

import math
from typing import Any

from lt_modprof.recording.schedule import UpcomingBatches


def epoch_length(trainer: Any) -> int | None:
    return _finite(trainer.num_training_batches)


def look_ahead(
    trainer: Any,
    *,
    index: int,
    step: int,
    length: int | None,
    period: int | None,
    accumulate: int,
    before_validation: bool,
) -> UpcomingBatches:
    """`index` and `step` count the finished batches of the epoch and of the run."""
    limits = [period] if period else []
    if length and not period:
        limits.append(length - index)
    elif length and trainer.max_epochs not in (None, -1):
        limits.append(length * (trainer.max_epochs - trainer.current_epoch) - index)
    if trainer.max_steps != -1:
        optimizers = 1 if trainer.lightning_module.automatic_optimization else max(len(trainer.optimizers), 1)
        steps_left = math.ceil((trainer.max_steps - trainer.global_step) / optimizers)
        limits.append(steps_left * accumulate - index % accumulate)
    validate_every = _finite(getattr(trainer, "val_check_batch", None)) if trainer.enable_validation else None
    across_epochs = trainer.check_val_every_n_epoch is None
    if before_validation and validate_every:
        limits.append(validate_every - (step if across_epochs else index) % validate_every)
    return UpcomingBatches(
        left=min(limits, default=None),
        index=index,
        epoch_length=length,
        validate_every=validate_every,
        since_validation=step if across_epochs else None,
        accumulate=accumulate,
    )


class ManualSteps:
    """Under manual optimization only watching tells how many batches make an optimizer step."""

    def __init__(self, trainer: Any) -> None:
        self.cycle = 1
        self._trainer = trainer
        self._global_step = trainer.global_step
        self._batches = 0

    def observe(self) -> bool:
        """Whether the batch that has just ended ran an optimizer."""
        self._batches += 1
        if self._trainer.global_step == self._global_step:
            return False
        self.cycle = max(self.cycle, self._batches)  # an epoch's last cycle may be short
        self._global_step, self._batches = self._trainer.global_step, 0
        return True


def _finite(count: float | None) -> int | None:
    return None if count is None or math.isinf(count) else int(count)
