"""The trace lacks part of the GPU's work. During training, each of these messages is also a warning."""

from collections.abc import Iterator

from lt_modprof.schema import Finding, ProfileData, figure

MIN_SHARE = 0.05
MIN_STALLED_SHARE = 0.1
NO_KERNELS = (
    "A GPU was in use but no kernels were recorded, so these are CPU times. If this process ran a "
    "torch.profiler without CUDA activity earlier, torch records no kernels from then on. Otherwise CUPTI is "
    "missing, lacks permission, or is held by another tool (Nsight, DCGM): look for its message from torch."
)
_FULL_BUFFER = "The profiler's buffer probably filled up: lower active."


def find(profile: ProfileData) -> Iterator[Finding]:
    totals = profile.totals
    if profile.run.untraced_device:
        yield _finding(
            f"The model runs on {profile.run.untraced_device}, whose kernels are not recorded. These are "
            "the host's times: a module's time is how long it took to queue its work, or to wait for "
            "earlier work.",
        )
    if totals.cuda_ms is None:
        if profile.run.gpu_in_use and not profile.run.unread_categories:  # else a note names the cause
            yield _finding(NO_KERNELS)
        return
    if profile.lacks_kernels:
        yield _lost_kernels(profile)
        return
    if totals.skipped_steps:
        yield _finding(
            "The profiler lost GPU records in some steps. Those are left out, and only whole steps count. "
            + _FULL_BUFFER,
        )
    early = totals.no_launch_cuda_ms or 0.0
    if early > MIN_SHARE * totals.cuda_ms:
        cause = (
            "torch.profiler misses some launches, such as those of cooperative kernels."
            if profile.run.torch_version
            else "It was queued earlier: call torch.cuda.synchronize() before recording begins."
        )
        yield _finding(
            f"{figure(early)} ms of GPU work a step has no launch in the trace, and is not counted. {cause}",
        )
    if has_unrecorded_work(profile):
        stalled = totals.stalled_cuda_ms or 0.0
        yield _finding(
            f"For {figure(stalled)} ms a step, work was queued and the trace shows the GPU idle. It was "
            "probably busy with something unrecorded, such as a CUDA graph or another process: profile once "
            "without those.",
        )


def has_unrecorded_work(profile: ProfileData) -> bool:
    return (profile.totals.stalled_cuda_ms or 0.0) > MIN_STALLED_SHARE * profile.totals.wall_ms


def _lost_kernels(profile: ProfileData) -> Finding:
    launches, lost = profile.totals.launches or 0.0, profile.totals.lost_launches or 0.0
    effect = f"GPU times are too low, so they are not logged. {_FULL_BUFFER}"
    if not lost:
        return _finding(f"The GPU's records stop before the window's end. {effect}")
    return _finding(
        f"{figure(lost)} of {launches:.0f} launches a step have no kernel in the trace. {effect}",
        count=lost,
    )


def _finding(message: str, count: float | None = None) -> Finding:
    return Finding(code="incomplete-trace", count=count, cost_ms=0.0, message=message)
