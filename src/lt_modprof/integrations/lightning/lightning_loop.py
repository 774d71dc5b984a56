"""What Lightning's loops have in common, as a session sees them."""

from typing import TYPE_CHECKING

from lt_modprof.capture.target import Target
from lt_modprof.profiles.schema import Stage
from lt_modprof.recording.protocols import Loop

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LOADERS: dict[Stage, str] = {
    "train": "train_dataloader",
    "validate": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}


class LightningLoop(Loop):
    def __init__(self, trainer: "Trainer", stage: Stage) -> None:
        self.stage = stage
        self._trainer = trainer
        self._model = trainer.lightning_module
        self._index = 0  # batches finished in this epoch
        self._last_epoch_length: int | None = None

    def target(self) -> Target:
        trainer = self._trainer
        return Target(
            self._model,
            wrapper=trainer.model,
            holders=[trainer, *trainer.callbacks],  # type: ignore[attr-defined]
            device=trainer.strategy.root_device,
            optimizers=trainer.optimizers,
            marks_root=True,
        )

    def is_interrupted(self) -> bool:
        return self._trainer.received_sigterm

    def stop(self) -> None:
        self._trainer.should_stop = True

    @property
    def batch_sampler(self) -> object:
        """None for several loaders."""
        return getattr(getattr(self._trainer, _LOADERS[self.stage]), "batch_sampler", None)


def epoch_loop_of(trainer: "Trainer") -> object:
    """It is private, and so may be missing."""
    return getattr(trainer.fit_loop, "epoch_loop", None)
