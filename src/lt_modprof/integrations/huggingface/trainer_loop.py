"""A loop of the Trainer as a recorder sees it. A batch is one forward pass, also under accumulation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lt_modprof.integrations.huggingface.trainer_logs import TrainerLogs
from lt_modprof.profiles.schema import ProfileData, Stage
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.schedule import UpcomingBatches
from lt_modprof.recording.training_loop import FrameworkLoop
from lt_modprof.regression.alerts import AlertEvent
from lt_modprof.reporters.sections.values import printable
from lt_modprof.storage import filesystem

if TYPE_CHECKING:
    import torch


class TrainerLoop(FrameworkLoop):
    framework = "huggingface"

    def __init__(
        self,
        trainer: Any,
        logs: TrainerLogs,
        stage: Stage,
        dirpath: str | None,
        keep: Callable[[ProfileData], None],
    ) -> None:
        arguments = trainer.args
        # The Trainer uploads its whole folder, but for names that begin with an underscore.
        default = filesystem.join(arguments.output_dir, "_modprof" if arguments.push_to_hub else "modprof")
        rank = Rank.in_trainer(arguments.process_index, arguments.world_size)
        super().__init__(trainer.model, rank, filesystem.absolute(dirpath or default), stage, keep)
        self._trainer = trainer
        self._logs = logs
        self._accumulate: int = arguments.gradient_accumulation_steps if stage == "train" else 1
        self._length: int | None = None
        self._batch_sampler: object = None
        self._index = 0  # batches finished in this epoch
        self.epoch = int(trainer.state.epoch or 0)
        if stage == "train":
            self.step = trainer.state.global_step * self._accumulate

    @property
    def wrapper(self) -> "torch.nn.Module | None":
        return self._trainer.model_wrapped  # type: ignore[no-any-return]

    @property
    def holders(self) -> Sequence[object]:
        return [self._trainer, *self._trainer.callback_handler.callbacks]

    @property
    def device(self) -> "torch.device":
        return self._trainer.args.device  # type: ignore[no-any-return]

    @property
    def optimizers(self) -> Sequence[object]:
        return [self._trainer.optimizer]

    @property
    def batch_sampler(self) -> object:
        return self._batch_sampler

    @property
    def cycle(self) -> int:
        return min(self._accumulate, self._length or self._accumulate)

    @property
    def epoch_may_never_end(self) -> bool:
        return self._length is None

    @property
    def batches_left(self) -> int | None:
        """In this epoch, the running one included."""
        return None if self._length is None else self._length - self._index

    def begin_pass(self, loader: Any, epoch: int, share_done: float = 0.0) -> None:
        # On several ranks, accelerate wraps it. With `split_batches` it makes the batches of all ranks.
        wrapped = getattr(loader, "batch_sampler", None)
        is_split = getattr(self._trainer.accelerator, "split_batches", False)
        self._batch_sampler = None if is_split else getattr(wrapped, "batch_sampler", wrapped)
        try:
            self._length = len(loader) or None
        except TypeError:
            self._length = None
        self.epoch, self._index = epoch, round(share_done * (self._length or 0))

    def begin_epoch(self) -> int:
        return self.epoch

    def end_batch(self) -> None:
        self.step += 1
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
        return self.leads_budget != (self.budget.phase.kind == "validation")

    def logging_step(self) -> int:
        return int(self._trainer.state.global_step)

    def tensorboard_folders(self) -> list[str]:
        return [filesystem.absolute(self._trainer.args.output_dir), self.dirpath]

    def log(self, metrics: dict[str, float]) -> None:
        self._logs.log(metrics)

    def log_early(self, metrics: dict[str, float]) -> None:
        """The history has each window once, and is the same on all ranks."""
        self._logs.log(metrics, to_history=False)

    def send_alerts(self, events: Sequence[AlertEvent]) -> None:
        for event in events:
            self._logs.alert(printable(event.message))

    def stop(self) -> None:
        self._trainer.control.should_training_stop = True
