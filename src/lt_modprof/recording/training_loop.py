"""What a recorder needs of the loop that it watches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lt_modprof.recording.ranks import Rank
from lt_modprof.recording.schedule import UpcomingBatches
from lt_modprof.regression.alerts import AlertEvent
from lt_modprof.schema import ProfileData

if TYPE_CHECKING:
    import torch


class TrainingLoop:
    """A plain PyTorch loop, which tells nothing and logs nothing. A framework overrides what it can."""

    # Whether the framework puts the root module's range around its own step function.
    marks_root = False
    # Whether only rank 0 knows `dirpath`, as with a logger's folder.
    takes_rank_0s_folder = False

    def __init__(self, model: "torch.nn.Module", rank: Rank, dirpath: str) -> None:
        self.model = model
        self.rank = rank
        self.dirpath = dirpath
        self.last_profile: ProfileData | None = None
        self.step = 0  # batches finished, over the whole run

    @property
    def device(self) -> "torch.device | None":
        """Where it computes, if the model's parameters may not tell."""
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

    def is_training(self) -> bool:
        """As opposed to validating. Tells which DataLoaders to follow."""
        return True

    def is_interrupted(self) -> bool:
        """Whether a signal has asked the run to end."""
        return False

    def wants_metrics_early(self) -> bool:
        """Whether something looks at our metrics after each validation."""
        return False

    def keep(self, profile: ProfileData) -> None:
        """Takes each window's result, with its ranks merged."""
        self.last_profile = profile

    def show(self, metrics: dict[str, float]) -> None:
        """Lets other callbacks see metrics. They are empty if a window has brought none."""

    def log(self, metrics: dict[str, float]) -> None:
        """Sends metrics to the experiment trackers."""

    def send_alerts(self, events: Sequence[AlertEvent]) -> None:
        """Called on rank 0 only."""

    def stop(self) -> None:
        """Ends training. Called on all ranks at one step."""
