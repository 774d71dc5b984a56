"""What steps pay after a window because CUPTI is still attached: ended if it matters, and else counted."""

from statistics import median

from lt_modprof.capture import cupti
from lt_modprof.capture.profiler_run import any_profiler_is_open
from lt_modprof.errors import warn
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.recording.timing.budget import Budget
from lt_modprof.recording.timing.clock import StepClock

_TOLERATED_SHARE = 0.02  # of a step


def cost_per_step_ms(profile: ProfileData, step_ms: float, added_launch_ms: float) -> float:
    """Slower launches cost nothing while the GPU has work queued, or while a worker is slower still."""
    totals = profile.totals
    if totals.gpu_idle is None or totals.launches is None:
        return 0.0
    idle_ms = step_ms - (totals.wall_ms - totals.gpu_idle.total_ms)
    if profile.batches_from_workers:
        idle_ms -= totals.data_wait_ms or 0.0
    return max(min(totals.launches * added_launch_ms, idle_ms), 0.0)


class LastingCost:
    def __init__(self, clock: StepClock, budget: Budget | None) -> None:
        """`budget` is None unless the clock's steps are its training."""
        self._clock = clock
        self._budget = budget
        self._cost_ms = 0.0  # of each step
        self._counted_steps = 0
        self._untaken_ms = 0.0
        self._obstacle: str | None = None

    def count(self) -> None:
        """Charges the steps since the last call."""
        ms = self._cost_ms * (self._clock.count - self._counted_steps)
        self._counted_steps = self._clock.count
        self._untaken_ms += ms
        if self._budget and ms:  # apart from the windows' cost, since fewer windows would not lower it
            self._budget.activity("profiler", "CUPTI").seconds += ms / 1e3

    def end_if_detached(self) -> None:
        """Call after each step, since any stage's window may have led to that."""
        if self._cost_ms and not cupti.is_attached():
            self.count()
            self._cost_ms = 0.0

    def take_ms(self) -> float:
        """The cost since the last call."""
        ms, self._untaken_ms = self._untaken_ms, 0.0
        return ms

    def weigh(self, profile: ProfileData | None) -> None:
        """Takes this rank's newest window, or None if that failed. Detaching waits for the GPU."""
        if not cupti.is_attached():
            return
        share = 0.0
        if profile is not None and profile.device == "cuda":
            step_ms = median([each.wall_ms for each in self._clock.recent] or [profile.totals.wall_ms])
            self._cost_ms = cost_per_step_ms(profile, step_ms, cupti.added_launch_ms())
            share = self._cost_ms / step_ms
            if profile.totals.graph_cuda_ms:  # it may be another library's
                self._obstacle = self._obstacle or cupti.GRAPHS
        elif profile is not None and profile.run.gpu_in_use:
            cupti.note_window_without_kernels()
        self.count()
        # Once it has been worth it, it is after any stage's window: they all slow the same steps.
        is_worth_it = share > _TOLERATED_SHARE or cupti.was_detached()
        if not is_worth_it or any_profiler_is_open():
            return
        self._obstacle = self._obstacle or cupti.obstacle()
        if self._obstacle is None:
            cupti.detach()
            self._cost_ms = 0.0
        elif share > _TOLERATED_SHARE:
            warn(
                f"CUPTI stays attached after a window, since {self._obstacle}. It slows each step by over "
                f"{_TOLERATED_SHARE:.0%}, which overhead_ms and the budget count."
            )
