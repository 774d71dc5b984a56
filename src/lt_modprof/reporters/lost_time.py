"""What bounds the step, who owns the GPU's idle time, and its kernels by kind, for all reports."""

from collections import defaultdict
from typing import NamedTuple

from lt_modprof.analysis.bound import idle_by_cause, lost_ms
from lt_modprof.reporters.terminal import clipped, count, ms, share, table
from lt_modprof.schema import Bound, Finding, IdleCause, KernelKind, ProfileData, label

CAUSES: dict[IdleCause, str] = {
    "data": "data",
    "sync": "after a sync",
    "host": "slow host code",
    "launches": "small launches",
    "communication": "communication",
    "allocator": "allocation",
    "start_up": "start-up",
    "unrecorded": "unrecorded work",
}
KINDS: dict[KernelKind, str] = {
    "matmul": "matrix products",
    "convolution": "convolution",
    "attention": "attention",
    "elementwise": "elementwise",
    "reduction": "norms and reductions",
    "copy": "copies",
    "layout": "layout transposes",
    "communication": "communication",
    "other": "other",
}
_WAITS_FOR: dict[Bound, str] = {"host": "the host", "input": "input", "communication": "communication"}
_CAUSES_IN_A_LINE = 3
_MIN_CAUSE_SHARE = 0.05
_MIN_CAUSE_MS = 0.01
_NAME_LENGTH = 60


class IdleLine(NamedTuple):
    module: str | None  # folded
    place: str
    cause: IdleCause
    ms: float


def bound_sentence(profile: ProfileData) -> str:
    """Empty where it is unknown, and for a CPU that just computes."""
    losses, bound = lost_ms(profile), profile.bound
    if losses is None or bound is None or not profile.wall_ms:
        return ""
    if bound == "gpu":
        busy = 1 - sum(losses.values()) / profile.wall_ms
        return f"The step is bound by the GPU, which computes for {busy:.0%} of the time."
    if bound not in losses:
        return ""
    waits = f"the {'GPU' if profile.device == 'cuda' else 'CPU'} waits for it"
    part = min(losses[bound] / profile.wall_ms, 1.0)
    return f"The step is bound by {_WAITS_FOR[bound]}: {waits} {part:.0%} of the time."


def gain_text(finding: Finding) -> str:
    if finding.is_caveat or not finding.cost_ms:
        return ""
    return f"saves {'up to ' * finding.up_to}{finding.cost_ms:,.2f} ms"


def idle_sentence(profile: ProfileData) -> str:
    if profile.totals.gpu_idle is None:
        return ""
    total = profile.totals.gpu_idle.total_ms
    least = max(_MIN_CAUSE_SHARE * total, _MIN_CAUSE_MS)
    ranked = sorted(idle_by_cause(profile).items(), key=lambda item: -item[1])[:_CAUSES_IN_A_LINE]
    parts = [f"{CAUSES[cause]} {value:,.2f}" for cause, value in ranked if value >= least]
    return f"GPU idle: {total:,.2f} ms a step" + (f" ({', '.join(parts)})." if parts else ".")


def idle_lines(profile: ProfileData) -> list[IdleLine]:
    """By folded module, or by phase outside all modules. The largest first."""
    groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}
    summed: dict[tuple[str | None, str, IdleCause], float] = defaultdict(float)
    for row in profile.idle:
        module = groups.get(row.module)
        outside = "(outside the model)" if row.phase == "other" else f"({row.phase} phase)"
        place = outside if module is None else label(module)
        summed[module, place, row.cause] += row.ms
    return sorted((IdleLine(*key, value) for key, value in summed.items()), key=lambda line: -line.ms)


def idle_table(profile: ProfileData, top_k: int) -> str:
    lines, wall_ms = idle_lines(profile), profile.totals.wall_ms
    rows = [(clipped(line.place, _NAME_LENGTH), CAUSES[line.cause], line.ms) for line in lines[:top_k]]
    if rest := lines[top_k:]:
        rows.append((f"({len(rest)} more)", "", sum(line.ms for line in rest)))
    cells = [[place, cause, ms(value), share(value, wall_ms)] for place, cause, value in rows]
    return (
        table(["GPU idle, with the host in", "cause", "ms", "of step"], cells, text_columns=2)
        if cells
        else ""
    )


def kind_table(profile: ProfileData) -> str:
    total = profile.phases.total_ms
    cells = [
        [KINDS[row.kind], count(row.calls), ms(row.ms), share(row.ms, total)] for row in profile.kernel_kinds
    ]
    return table(["kernels by kind", "calls", "ms", "share"], cells) if cells else ""
