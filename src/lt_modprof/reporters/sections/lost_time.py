"""Who owns the GPU's idle time, and its kernels by kind."""

from collections import defaultdict

from msgspec import Struct

from lt_modprof.profiles.schema import IdleCause, KernelKind, ProfileData
from lt_modprof.reporters.sections.blocks import Table, table_of
from lt_modprof.reporters.sections.values import clipped, count, ms

_CAUSES: dict[IdleCause, str] = {
    "data": "data",
    "preparation": "preparing the batch",
    "sync": "after a sync",
    "host": "slow host code",
    "launches": "small launches",
    "communication": "communication",
    "allocator": "allocation",
    "start_up": "start-up",
    "unrecorded": "unrecorded work",
}
_KINDS: dict[KernelKind, str] = {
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
_CAUSES_IN_A_LINE = 3
_MIN_CAUSE_SHARE = 0.05
_MIN_CAUSE_MS = 0.01
_NAME_LENGTH = 60


class ShareLine(Struct, frozen=True, kw_only=True):
    name: str
    module: str | None = None  # folded
    detail: str
    ms: float
    share: float | None


def idle_sentence(profile: ProfileData) -> str:
    if profile.totals.gpu_idle is None:
        return ""
    total = profile.totals.gpu_idle.total_ms
    least = max(_MIN_CAUSE_SHARE * total, _MIN_CAUSE_MS)
    by_cause: dict[IdleCause, float] = defaultdict(float)
    for row in profile.idle:
        by_cause[row.cause] += row.ms
    ranked = sorted(by_cause.items(), key=lambda item: -item[1])[:_CAUSES_IN_A_LINE]
    parts = [f"{_CAUSES[cause]} {value:,.2f}" for cause, value in ranked if value >= least]
    causes = f" ({', '.join(parts)})" if parts else ""
    return f"GPU idle: {total:,.2f} ms a profiled step{causes}."


def idle_lines(profile: ProfileData, top_k: int) -> list[ShareLine]:
    """By folded module, or by phase outside all modules. The largest first, as shares of the step."""
    groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}
    summed: dict[tuple[str, str | None, str], float] = defaultdict(float)
    for row in profile.idle:
        module = groups.get(row.module)
        if module is not None:
            place = profile.label(module)
        elif row.phase == "other":
            place = "(outside the model)"
        else:
            place = f"({row.phase} phase)"
        summed[place, module, _CAUSES[row.cause]] += row.ms
    ranked = sorted(summed.items(), key=lambda item: -item[1])
    shown, rest = ranked[:top_k], ranked[top_k:]
    if rest:
        shown.append(((f"({len(rest)} more)", None, ""), sum(value for _, value in rest)))
    wall_ms = profile.totals.wall_ms
    return [
        ShareLine(name=place, module=module, detail=cause, ms=value, share=_share(value, wall_ms))
        for (place, module, cause), value in shown
    ]


def kind_lines(profile: ProfileData) -> list[ShareLine]:
    """As shares of all kernel time."""
    total_ms = profile.phases.total_ms
    return [
        ShareLine(name=_KINDS[row.kind], detail=count(row.calls), ms=row.ms, share=_share(row.ms, total_ms))
        for row in profile.kernel_kinds
    ]


def idle_table(profile: ProfileData, top_k: int) -> Table:
    columns = ["GPU idle, with the host in", "cause", "ms", "of profiled step"]
    return table_of(columns, map(_cells, idle_lines(profile, top_k)), text_columns=2)


def kind_table(profile: ProfileData) -> Table:
    return table_of(["kernels by kind", "calls", "ms", "share"], map(_cells, kind_lines(profile)))


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _cells(line: ShareLine) -> list[str]:
    share = "" if line.share is None else f"{line.share:.1%}"
    return [clipped(line.name, _NAME_LENGTH), line.detail, ms(line.ms), share]
