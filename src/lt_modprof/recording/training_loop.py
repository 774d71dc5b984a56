"""What a recorder needs of the loop that it watches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lt_modprof.profiles.schema import BudgetRow, Framework, ProfileData, Stage
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.distributed.run_identity import RunIdentity
from lt_modprof.recording.pipeline.worker import Worker
from lt_modprof.recording.schedule import UpcomingBatches
from lt_modprof.recording.timing.budget import Budget
from lt_modprof.regression.alerts import AlertEvent

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Measurement:
    """What one window has measured."""

    window: str  # its label
    epoch: int | None
    metrics: dict[str, float]
    is_whole: bool  # it has all the usual keys


class TrainingLoop:
    """A plain PyTorch loop, which tells nothing and logs nothing. A framework overrides what it can."""

    framework: Framework | None = None
    # Whether the framework puts the root module's range around its own step function.
    marks_root = False
    # Whether only rank 0 knows `dirpath`, as with a logger's folder.
    takes_rank_0s_folder = False

    def __init__(self, model: "torch.nn.Module", rank: Rank, dirpath: str, stage: Stage = "train") -> None:
        self.model = model
        self.rank = rank
        self.dirpath = dirpath
        self.identity = RunIdentity()
        self.stage = stage
        self.is_profiled = True  # else it is only timed, for the budget
        self.budget, self.worker = Budget(), Worker()  # the loops of one run share these
        self.leads_budget = True  # its batches are the budget's steps; false for validation inside training
        self.last_profile: ProfileData | None = None
        self.step = 0  # batches finished, over the whole run

    @property
    def wrapper(self) -> "torch.nn.Module | None":
        """What the trainer has put around the model to distribute it."""
        return None

    @property
    def holders(self) -> Sequence[object]:
        """What may hold modules beside the model: the trainer, and then its callbacks."""
        return ()

    @property
    def device(self) -> "torch.device | None":
        """Where it computes, if the model's parameters may not tell."""
        return None

    @property
    def optimizers(self) -> Sequence[object] | None:
        """None if the loop does not tell."""
        return None

    @property
    def batch_sampler(self) -> object:
        """That of the DataLoader which makes its batches, if it is known."""
        return None

    @property
    def cycle(self) -> int:
        """Batches per optimizer step."""
        return 1

    @property
    def epoch_may_never_end(self) -> bool:
        return True

    def begin_epoch(self) -> int | None:
        """Returns its number."""
        return None

    def end_batch(self) -> bool | None:
        """Returns whether it ran the optimizer, if `upcoming` could not foresee that."""
        self.step += 1
        return None

    def upcoming(self, within_epoch: bool) -> UpcomingBatches:
        return UpcomingBatches()

    def is_running(self) -> bool:
        """As opposed to another stage's loop. Tells which DataLoaders to follow."""
        return True

    def is_interrupted(self) -> bool:
        """Whether a signal has asked the run to end."""
        return False

    def wants_metrics_early(self) -> bool:
        """Whether something looks at our metrics after each validation."""
        return False

    def budget_rows(self) -> tuple[BudgetRow, ...]:
        """A plain loop has none: it does not tell validation or checkpoints from training."""
        return ()

    def keep(self, profile: ProfileData) -> None:
        """Takes each window's result, with its ranks merged."""
        self.last_profile = profile

    def show(self, metrics: dict[str, float], measurement: Measurement) -> None:
        """Lets other callbacks see metrics, which may hold more than was measured this time."""

    def logging_step(self) -> int | None:
        """The step under which the user's own metrics are logged at this point."""
        return None

    def tensorboard_folders(self) -> list[str]:
        """What TensorBoard must be started on to show the run's curves, its windows and its sibling runs."""
        return [self.dirpath]

    def log(self, metrics: dict[str, float]) -> None:
        """Sends metrics to the experiment trackers."""

    def log_early(self, metrics: dict[str, float]) -> None:
        """Sends a window's metrics before they are due, and so at a step that differs from rank to rank."""
        self.log(metrics)

    def log_budget(self, epoch: int) -> None:
        self.log(self.budget.take_metrics())

    def send_alerts(self, events: Sequence[AlertEvent]) -> None:
        """Called on rank 0 only."""

    def stop(self) -> None:
        """Ends training. Called on all ranks at one step."""


class FrameworkLoop(TrainingLoop):
    """A loop of a trainer, which tells enough for a budget. `keep` is the callback's."""

    marks_root = True

    def __init__(
        self,
        model: "torch.nn.Module",
        rank: Rank,
        dirpath: str,
        stage: Stage,
        keep: Callable[[ProfileData], None],
    ) -> None:
        super().__init__(model, rank, dirpath, stage)
        self._keep = keep

    def budget_rows(self) -> tuple[BudgetRow, ...]:
        return self.budget.rows()

    def keep(self, profile: ProfileData) -> None:
        super().keep(profile)
        self._keep(profile)
