"""Lightning's Trainer as a recorder sees it: its coming batches, and where metrics and alerts go."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lt_modprof.capture.tensors import as_tensors
from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.lightning import trackers
from lt_modprof.profiles.schema import ProfileData, Stage
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.schedule import UpcomingBatches
from lt_modprof.recording.training_loop import FrameworkLoop, Measurement
from lt_modprof.regression.alerts import AlertEvent
from lt_modprof.reporters.metrics import BUDGET_PREFIX, stage_of
from lt_modprof.storage import filesystem

if TYPE_CHECKING:
    import torch
    from lightning.pytorch import Trainer

_LOADERS: dict[Stage, str] = {
    "train": "train_dataloader",
    "validate": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}


class TrainerLoop(FrameworkLoop):
    """One call of `Trainer.fit`."""

    framework = "lightning"

    def __init__(
        self, trainer: "Trainer", stage: Stage, dirpath: str | None, keep: Callable[[ProfileData], None]
    ) -> None:
        rank = Rank.in_trainer(trainer.global_rank, trainer.world_size)
        folder = filesystem.absolute(dirpath or _default_folder(trainer))
        super().__init__(trainer.lightning_module, rank, folder, stage, keep)
        self.takes_rank_0s_folder = dirpath is None
        self.in_batch = False  # Lightning counts a step for its loggers only after the batch's hooks
        self.measurement: Measurement | None = None  # the newest
        self._trainer = trainer
        self._index = 0  # batches finished in this epoch
        self._last_epoch_length: int | None = None
        self._shown: set[str] = set()  # our keys in callback_metrics
        self._ever_shown: set[str] = set()
        # Under manual optimization only watching tells how many batches make an optimizer step.
        self._manual_cycle = 1
        self._manual_batches = self._global_step = 0

    def start(self) -> None:
        """Call when a checkpoint, if any, has been restored."""
        self.step = _finished_batches(self._trainer, "total")
        self._global_step = self._trainer.global_step

    @property
    def wrapper(self) -> "torch.nn.Module | None":
        return self._trainer.model

    @property
    def holders(self) -> Sequence[object]:
        return [self._trainer, *self._trainer.callbacks]  # type: ignore[attr-defined]

    @property
    def device(self) -> "torch.device":
        return self._trainer.strategy.root_device

    @property
    def optimizers(self) -> Sequence[object]:
        return self._trainer.optimizers

    @property
    def batch_sampler(self) -> object:
        """None for several loaders."""
        return getattr(getattr(self._trainer, _LOADERS[self.stage]), "batch_sampler", None)

    @property
    def cycle(self) -> int:
        return min(self._accumulate, self._epoch_length or self._accumulate)

    @property
    def epoch_may_never_end(self) -> bool:
        return self._epoch_length is None

    def begin_epoch(self) -> int:
        self._last_epoch_length = self._index or self._last_epoch_length
        self._index = _finished_batches(self._trainer, "current")
        return self._trainer.current_epoch

    def end_batch(self) -> bool | None:
        self.step += 1
        self._index += 1
        if self.model.automatic_optimization:
            return None
        self._manual_batches += 1
        if self._trainer.global_step == self._global_step:
            return False
        self._manual_cycle = max(self._manual_cycle, self._manual_batches)  # an epoch's last may be short
        self._global_step, self._manual_batches = self._trainer.global_step, 0
        return True

    def upcoming(self, within_epoch: bool) -> UpcomingBatches:
        trainer, index, length, accumulate = self._trainer, self._index, self._epoch_length, self._accumulate
        limits = []
        if length and within_epoch:
            limits.append(length - index)
        elif length and trainer.max_epochs is not None and trainer.max_epochs != -1:
            limits.append(length * (trainer.max_epochs - trainer.current_epoch) - index)
        if trainer.max_steps != -1:
            optimizers = 1 if self.model.automatic_optimization else max(len(trainer.optimizers), 1)
            steps_left = math.ceil((trainer.max_steps - trainer.global_step) / optimizers)
            limits.append(steps_left * accumulate - index % accumulate)
        validate_every = (
            _finite(getattr(trainer, "val_check_batch", None)) if trainer.enable_validation else None
        )
        across_epochs = trainer.check_val_every_n_epoch is None
        since_validation = self.step if across_epochs else None
        # A callback that monitors our keys has nothing to go by at a validation that comes before them.
        if validate_every and self.measurement is None and self.wants_metrics_early():
            limits.append(validate_every - (self.step if across_epochs else index) % validate_every)
        if length and validate_every == length and trainer.check_val_every_n_epoch:
            validate_every = length * trainer.check_val_every_n_epoch
            since_validation = length * trainer.current_epoch + index
        return UpcomingBatches(
            left=min(limits, default=None),
            index=index,
            epoch_length=length,
            validate_every=validate_every,
            since_validation=since_validation,
            accumulate=accumulate,
        )

    def is_running(self) -> bool:
        return not (self._trainer.validating or self._trainer.sanity_checking)

    def is_interrupted(self) -> bool:
        return self._trainer.received_sigterm

    def wants_metrics_early(self) -> bool:
        return bool(self.monitors())

    def monitors(self) -> list[Any]:
        """The callbacks, such as EarlyStopping and ModelCheckpoint, that look for a key of this stage."""
        return [
            callback
            for key, callbacks in _monitors(self._trainer, "modprof/").items()
            if self.is_profiled and not key.startswith(BUDGET_PREFIX) and stage_of(key) == self.stage
            for callback in callbacks
        ]

    def never_has(self, key: str) -> bool:
        """Whether a window with all the usual keys lacks it, as did all before."""
        return self.measurement is not None and self.measurement.is_whole and key not in self._ever_shown

    def show(self, metrics: dict[str, float], measurement: Measurement) -> None:
        """`self.log` would average over windows, keep stale keys, and refuse some hooks."""
        self.measurement = measurement
        self._ever_shown |= metrics.keys()
        monitored = {callback.monitor for callback in self.monitors()}  # a user's own may fail without it
        stale, tensors = self._shown - metrics.keys() - monitored, as_tensors(metrics)
        for shown in (self._trainer.callback_metrics, self._trainer.logged_metrics):
            for key in stale:
                shown.pop(key, None)
            shown.update(tensors)
        self._shown = set(metrics)

    def log(self, metrics: dict[str, float], epoch: int | None = None) -> None:
        epoch = self._trainer.current_epoch if epoch is None else epoch
        for logger in self._trainer.loggers:
            with warn_on_failure(f"log to {type(logger).__name__}"):
                logger.log_metrics({**metrics, "epoch": epoch}, self.logging_step())
                logger.save()

    def log_budget(self, epoch: int) -> None:
        self.in_batch = False
        self.log(metrics := self.budget.take_metrics(), epoch)
        if self.rank.world_size == 1:  # each rank has its own budget, and callbacks must act alike on all
            for shown in (self._trainer.callback_metrics, self._trainer.logged_metrics):
                shown.update(as_tensors(metrics))

    def show_monitored_budget(self) -> None:
        """Monitors look before the epoch's checkpoint is written, and so before its budget is logged."""
        if monitored := _monitors(self._trainer, BUDGET_PREFIX):
            so_far = self.budget.take_metrics(peek=True)
            self._trainer.callback_metrics.update(
                as_tensors({key: so_far[key] for key in so_far.keys() & monitored})
            )

    def tensorboard_folders(self) -> list[str]:
        return [*trackers.tensorboard_roots(self._trainer), self.dirpath]

    def send_alerts(self, events: Sequence[AlertEvent]) -> None:
        for logger in self._trainer.loggers:
            for event in events:
                with warn_on_failure(f"send an alert to {type(logger).__name__}"):
                    trackers.notify(logger, event, self.logging_step())

    def stop(self) -> None:
        self._trainer.should_stop = True

    @property
    def _accumulate(self) -> int:
        return (
            self._trainer.accumulate_grad_batches if self.model.automatic_optimization else self._manual_cycle
        )

    @property
    def _epoch_length(self) -> int | None:
        return _finite(self._trainer.num_training_batches) or self._last_epoch_length

    def logging_step(self) -> int:
        stepped = getattr(_epoch_loop(self._trainer), "_batches_that_stepped", None)  # private
        if stepped is None:
            return max(self._trainer.global_step - 1, 0)
        return max(int(stepped) - (not self.in_batch), 0)


def check_budget_monitors(trainer: "Trainer") -> None:
    if not (keys := _monitors(trainer, BUDGET_PREFIX)):
        return
    interval = getattr(trainer, "val_check_interval", None)  # absent if it is a time
    if trainer.world_size > 1:
        reason = "on several ranks, since each has a budget of its own"
    elif not (isinstance(interval, float) and interval == 1):
        reason = "with val_check_interval, since it is known only when an epoch ends"
    else:
        return
    raise ValueError(f"{min(keys)} cannot be monitored {reason}. Monitor modprof/step/wall_ms instead")


def _monitors(trainer: "Trainer", prefix: str) -> dict[str, list[Any]]:
    monitors: dict[str, list[Any]] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if (key := str(getattr(callback, "monitor", ""))).startswith(prefix):
            monitors.setdefault(key, []).append(callback)
    return monitors


def _default_folder(trainer: "Trainer") -> str:
    folder = str(trainer.default_root_dir)
    if trainer.is_global_zero:  # the other ranks learn it from this one
        with warn_on_failure("find the logger's folder"):
            folder = trackers.run_folder(trainer)
    return filesystem.join(folder, "modprof")


def _epoch_loop(trainer: "Trainer") -> object:
    return getattr(trainer.fit_loop, "epoch_loop", None)


def _finished_batches(trainer: "Trainer", scope: str) -> int:
    """In the "current" epoch, or in "total". Without this private name, a resumed run counts from zero."""
    progress = getattr(_epoch_loop(trainer), "batch_progress", None)
    return 0 if progress is None else int(getattr(progress, scope).processed)


def _finite(count: float | None) -> int | None:
    return None if count is None or math.isinf(count) else int(count)
