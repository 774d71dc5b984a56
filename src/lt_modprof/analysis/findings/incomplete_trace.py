"""The trace lacks part of the GPU's work. During training, each of these messages is also a warning."""

from collections.abc import Iterator

from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import MAX_DOUBT, Finding, ProfileData

CODE = "incomplete-trace"
MIN_SHARE = 0.05
MIN_MODULE_SHARE = 0.01
MIN_STALLED_SHARE = 0.1
NO_KERNELS = (
    "A GPU was in use but no kernels were recorded, so these are CPU times. If this process ran a "
    "torch.profiler without CUDA activity earlier, torch records no kernels from then on. Otherwise CUPTI is "
    "missing, lacks permission, or is held by another tool (Nsight, DCGM): look for its message from torch."
)
_FULL_BUFFER = "The profiler's buffer probably filled up: lower active."
_WITHHELD = f"Times that could be over {MAX_DOUBT:.0%} off are not logged."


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
    if profile.idle_is_in_doubt:
        return
    if totals.skipped_steps:
        yield _finding(
            "The profiler lost too many GPU records in some steps. Those are left out, and only the others "
            "count. If this keeps happening, the profiler's buffer may be full: lower active."
        )
    if _has_modules_in_doubt(profile):
        yield _finding(f"The profiler lost some GPU records. {_WITHHELD}")
    early = totals.no_launch_cuda_ms or 0.0
    if early > MIN_SHARE * totals.cuda_ms:
        cause = (
            "torch.profiler misses some launches, such as those of cooperative kernels."
            if profile.run.torch_version
            else "If it was queued before recording began, call torch.cuda.synchronize() first."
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
    if profile.is_cut_off:
        effect = f"GPU times are too low, so they are not logged. {_FULL_BUFFER}"
    else:
        effect = _WITHHELD
    if lost:
        cause = f"{figure(lost)} of {launches:.0f} launches a step have no kernel in the trace."
    elif profile.is_cut_off:
        cause = "The GPU's records stop before the window's end."
    else:
        cause = "The GPU's records have gaps where a copy or a graph's kernels may have run."
    return _finding(f"{cause} {effect}", count=lost or None)


def _has_modules_in_doubt(profile: ProfileData) -> bool:
    """Of those that matter. The report's note names them all."""
    doubt = profile.totals.doubt
    if doubt is None or not doubt.total_ms or profile.lacks_kernels:
        return False
    least_ms = MIN_MODULE_SHARE * profile.phases.total_ms
    rows = [row for row in fold(profile.modules) if row.is_in_doubt]
    return any(row.times.self_ms + sum(row.as_one_row_doubt_ms) >= least_ms for row in rows)


def _finding(message: str, count: float | None = None) -> Finding:
    return Finding(code=CODE, count=count, cost_ms=0.0, message=message)


RULE = Rule(code=CODE, find=find, is_caveat=True, survives_lost_records=True)
