"""Lightning's validation, test or predict loop. One pass over all its dataloaders counts as an epoch."""

import math
from typing import Any

from lt_modprof.integrations.lightning.lightning_loop import LightningLoop
from lt_modprof.recording.plan import UpcomingBatches

_LENGTHS = {"validate": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}


class EvaluationLoop(LightningLoop):
    @property
    def is_last_batch(self) -> bool:
        """Known when the batch has been fetched."""
        if length := self._epoch_length:
            return self._index + 1 >= length
        progress = getattr(getattr(self._trainer, "_active_loop", None), "batch_progress", None)  # private
        return bool(getattr(progress, "is_last_batch", False))

    def is_running(self) -> bool:
        return self._trainer.state.stage == self.stage

    def begin_epoch(self) -> int:
        self._last_epoch_length, self._index = self._index or None, 0
        return self._trainer.current_epoch

    def end_batch(self) -> None:
        self._index += 1

    def upcoming(self, within_epoch: bool) -> UpcomingBatches:
        length = self._epoch_length
        left = length - self._index if length else length
        return UpcomingBatches(left=left, index=self._index, epoch_length=length)

    @property
    def _epoch_length(self) -> int | None:
        lengths: Any = getattr(self._trainer, _LENGTHS[self.stage])
        total = sum(lengths) if isinstance(lengths, list) else lengths
        return self._last_epoch_length if math.isinf(total) else int(total)
