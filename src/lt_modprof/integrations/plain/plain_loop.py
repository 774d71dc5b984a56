"""A loop without a trainer as a session sees it, and the function that takes its metrics."""

from collections.abc import Callable

from lt_modprof.capture.target import Target
from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.open_trackers import open_mlflow_page, open_wandb_page
from lt_modprof.integrations.plain.period import Period
from lt_modprof.integrations.tracker_pages import TrackerPage, TrackerSink
from lt_modprof.recording.plan import UpcomingBatches
from lt_modprof.recording.protocols import Loop

Log = Callable[[dict[str, float], int], object]


class PlainLoop(Loop):
    """All that it knows, it has been told by a `PlainCall`."""

    def __init__(self, target: Callable[[], Target]) -> None:
        self.length: int | None = None  # of the epoch
        self.index = 0  # batches finished in it
        self.step = 0  # and in all
        self.period = Period()
        self.should_stop = False
        self._target = target

    def target(self) -> Target:
        return self._target()

    def end_batch(self) -> bool | None:
        if self.period.length == 1:  # also if the loop has no optimizer, or one that we cannot see
            return None
        return self.period.position == 0

    def upcoming(self, within_epoch: bool) -> UpcomingBatches:
        knows_its_end = within_epoch and self.length is not None
        return UpcomingBatches(
            left=(self.length or 0) - self.index if knows_its_end else None,
            index=self.index,
            epoch_length=self.length,
            accumulate=self.period.length,
            since_optimizer=self.period.position,
        )

    def stop(self) -> None:
        self.should_stop = True


class FunctionSink(TrackerSink):
    """Metrics go to the function. Text goes to the runs that the script has open in W&B or MLflow."""

    def __init__(self, log: Log | None, loop: PlainLoop) -> None:
        self._log = log
        self._loop = loop
        self._mlflow = open_mlflow_page()  # kept, since the script may end its run before we end ours

    def pages(self) -> list[tuple[str, TrackerPage]]:
        self._mlflow = open_mlflow_page() or self._mlflow
        found = {"W&B": open_wandb_page(), "MLflow": self._mlflow}
        return [(name, page) for name, page in found.items() if page]

    def log(self, metrics: dict[str, float]) -> None:
        if self._log is not None:
            with warn_on_failure("log the metrics"):
                self._log(dict(metrics), self.logging_step())

    def logging_step(self) -> int:
        """The batches so far: a tracker drops what comes under an earlier step than the user's last."""
        return self._loop.step
