"""What steps pay after a window because CUPTI is still attached. Where that matters, it is detached."""

from lt_modprof.capture import cupti
from lt_modprof.capture.profiler_run import any_profiler_is_open
from lt_modprof.errors import warn
from lt_modprof.profiles.schema import ProfileData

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


class CuptiCost:
    def __init__(self) -> None:
        self._obstacle: str | None = None  # to detaching

    def weigh(self, profile: ProfileData | None, step_ms: float) -> float | None:
        """Takes this rank's newest window, or None if that failed. Detaching waits for the GPU.

        Returns what each step since that window has paid, if the window tells.
        """
        if not cupti.is_attached():
            return None
        cost_ms = None
        if profile is not None and profile.device == "cuda":
            cost_ms = cost_per_step_ms(profile, step_ms, cupti.added_launch_ms())
            if profile.totals.graph_cuda_ms:  # it may be another library's
                self._obstacle = self._obstacle or cupti.GRAPHS
        elif profile is not None and profile.run.gpu_in_use:
            cupti.note_window_without_kernels()
        self._detach_if_worthwhile(is_costly=cost_ms is not None and cost_ms > _TOLERATED_SHARE * step_ms)
        return cost_ms

    def _detach_if_worthwhile(self, is_costly: bool) -> None:
        # Once it has been worth it, it is after any stage's window: they all slow the same steps.
        if not (is_costly or cupti.was_detached()) or any_profiler_is_open():
            return
        self._obstacle = self._obstacle or cupti.obstacle()
        if self._obstacle is None:
            cupti.detach()
        elif is_costly:
            warn(
                f"CUPTI stays attached after a window, since {self._obstacle}. It slows each step by over "
                f"{_TOLERATED_SHARE:.0%}, which overhead_ms and the budget count."
            )
