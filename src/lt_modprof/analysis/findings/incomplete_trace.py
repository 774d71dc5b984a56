"""The trace lacks part of the GPU's work, so the times are too low."""

from collections.abc import Iterator

from lt_modprof.schema import Finding, ProfileData

MIN_SHARE = 0.05
MIN_STALLED_SHARE = 0.1
NO_KERNELS = (
    "A GPU was in use but no kernels were recorded, so these are CPU times. CUPTI is probably missing, "
    "lacks permission, or is held by another tool (Nsight, DCGM): look for a CUPTI message from torch."
)


def find(profile: ProfileData) -> Iterator[Finding]:
    totals = profile.totals
    if totals.cuda_ms is None:
        if profile.run.gpu_in_use:
            yield Finding(code="incomplete-trace", cost_ms=totals.wall_ms, message=NO_KERNELS)
        return
    early = totals.no_launch_cuda_ms or 0.0
    if early > MIN_SHARE * totals.cuda_ms:
        yield Finding(
            code="incomplete-trace",
            cost_ms=early,
            message=f"{early:.3g} ms of GPU work a step has no launch in the trace, and is not counted. "
            "It was queued earlier: call torch.cuda.synchronize() before recording begins.",
        )
    stalled = totals.stalled_cuda_ms or 0.0
    if stalled > MIN_STALLED_SHARE * totals.wall_ms:
        yield Finding(
            code="incomplete-trace",
            cost_ms=stalled,
            message=f"For {stalled:.3g} ms a step, work was queued and the trace shows the GPU idle. It was "
            "probably busy with something unrecorded, such as a CUDA graph or another process: profile once "
            "without those.",
        )
    launches, lost = totals.launches or 0.0, totals.lost_launches or 0.0
    if lost > MIN_SHARE * launches:
        yield Finding(
            code="incomplete-trace",
            count=lost,
            cost_ms=totals.cuda_ms * lost / max(launches - lost, 1),
            message=f"{lost:.0f} of {launches:.0f} launches a step have no kernel in the trace, so GPU times "
            "are too low (the cost is an estimate). The profiler's buffer probably filled up: lower active.",
        )
