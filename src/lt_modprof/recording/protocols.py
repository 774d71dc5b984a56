"""What an integration supplies for each stage: a `Loop` to ask, and a `Sink` to tell.

Subclass them. Each default stands for a loop that does not know, or for a sink with no use for that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from lt_modprof.capture.target import Target
from lt_modprof.errors import warn
from lt_modprof.profiles.schema import Stage
from lt_modprof.recording.plan import UpcomingBatches
from lt_modprof.regression.alerts import AlertEvent


class Loop(Protocol):
    stage: Stage = "train"

    def target(self) -> Target:
        """The model as it is now. Trainers wrap and move it after a session has been made."""

    def start(self) -> int:
        """Returns the number of batches that a resumed run has behind it."""
        return 0

    def begin_epoch(self) -> int | None:
        """Called at an epoch's first step. Returns its number, or None for that of `epoch_began`."""
        return None

    def end_batch(self) -> bool | None:
        """Returns whether the batch ran the optimizer, if `upcoming` could not foresee that."""
        return None

    def upcoming(self, within_epoch: bool) -> UpcomingBatches:
        """Windows are placed by this alone, so it must be the same on all ranks.

        Without `within_epoch`, `left` counts to the end of the run.
        """
        return UpcomingBatches()

    def is_running(self) -> bool:
        """As opposed to another stage's loop. Tells whose DataLoader is being iterated."""
        return True

    def is_interrupted(self) -> bool:
        """Whether a signal has asked the run to end."""
        return False

    def stop(self) -> None:
        """Ends training, for an alert. Called on all ranks at one step."""
        warn("an alert asks to stop training, which this loop cannot do. Training goes on.")


@dataclass(frozen=True)
class Measurement:
    """What one window has measured."""

    window: str  # its label
    epoch: int | None
    metrics: dict[str, float]
    shown: dict[str, float]  # with an older value for a key that must never go missing
    is_whole: bool  # it has all the usual keys


class Sink(Protocol):
    def log(self, metrics: dict[str, float]) -> None:
        """Sends a window's metrics to the trackers."""

    def log_early(self, metrics: dict[str, float]) -> None:
        """Sends them before they are due, and so at a step that differs from rank to rank."""
        self.log(metrics)

    def log_budget(self, metrics: dict[str, float], epoch: int) -> None:
        self.log(metrics)

    def logging_step(self) -> int | None:
        """The step under which the user's own metrics are logged at this point."""
        return None

    def show(self, measurement: Measurement) -> None:
        """Lets other callbacks see the metrics, as for early stopping."""
        return None

    def send_alerts(self, events: Sequence[AlertEvent]) -> None:
        """Called on rank 0 only."""
        return None

    def send_findings(self, stage: Stage, text: Callable[[], str]) -> None:
        """The verdict and the findings, when they have changed. Called on rank 0 only."""
        return None

    def send_report(self, stage: Stage, html: Callable[[], str]) -> None:
        """For `log_report`, when the run ends. Called on rank 0 only."""
        return None
