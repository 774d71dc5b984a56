"""The GPU finishes small kernels faster than the host launches them."""

from collections.abc import Iterator

from lt_modprof.analysis.folding import fold
from lt_modprof.schema import Finding, ProfileData, label

MIN_SHARE = 0.2
MIN_KERNELS = 20
SMALL_KERNEL_MS = 0.1


def find(profile: ProfileData) -> Iterator[Finding]:
    totals, idle = profile.totals, profile.totals.gpu_idle
    if idle is None or totals.cuda is None or (totals.launches or 0) < MIN_KERNELS:
        return
    start_up = sum(start_up.duration_ms for start_up in profile.start_ups) / profile.steps
    recorded = idle.forward_ms + idle.backward_ms + idle.optimizer_ms
    in_model = recorded - start_up
    # Recording slows the host. What the unprofiled steps do not show is our doing.
    cost = in_model - max(totals.wall_ms - profile.wall_ms, 0)
    kernel_ms = (totals.cuda.total_ms - totals.cuda.communication_ms) / (totals.launches or 1)
    if cost <= MIN_SHARE * profile.wall_ms or kernel_ms > SMALL_KERNEL_MS:
        return
    scale = cost / recorded  # so that the parts shrink with their whole
    rows = [row for row in fold(profile.modules) if row.kernels]
    worst = max(rows, key=lambda row: row.gpu_idle_ms or 0, default=None)
    where, advice = "", "Try torch.compile, CUDA graphs or a larger batch."
    if any(operator.name == "CompiledFunctionBackward" for operator in profile.operators):
        advice = "Try CUDA graphs (mode='reduce-overhead'), compiling more of the step, or a larger batch."
    if idle.optimizer_ms > max(in_model / 2, (worst.gpu_idle_ms or 0) if worst else 0):
        worst, where = None, f" Most of it ({idle.optimizer_ms * scale:.3g} ms) is in the optimizer."
        advice = "Try the optimizer's fused=True."
    elif worst:
        where = (
            f" The largest part ({(worst.gpu_idle_ms or 0) * scale:.3g} ms) is in {label(worst.name)}, "
            f"around {worst.kernels:.3g} kernels."
        )
    yield Finding(
        code="launch-bound",
        module=worst.name if worst else None,
        count=totals.launches,
        cost_ms=cost,
        message=f"The GPU idles {cost:.3g} ms a step while the host makes {totals.launches:.0f} launches "
        f"of {kernel_ms * 1e3:.0f} us on average.{where} {advice}",
    )
