"""The page's lines for the run's budget, the user's ranges, callbacks, idle time and kinds of kernels."""

from lt_modprof.profiles.folding import fold_ranges
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.reporters.budget_text import budget_parts, duration
from lt_modprof.reporters.html.view import Budget, BudgetLine, CallbackLine, RangeLine, ShareLine, short
from lt_modprof.reporters.lost_time import CAUSES, KINDS, idle_lines
from lt_modprof.reporters.terminal import count, printable

_RANGES_SHOWN = 100
_IDLE_SHOWN = 9
_MIN_BUDGET_SHARE = 0.002


def budget(profile: ProfileData) -> Budget | None:
    parts = budget_parts(profile)
    total = sum(part.seconds for part in parts)
    shown: list[tuple[str, str, float]] = [p for p in parts if p.seconds >= _MIN_BUDGET_SHARE * total]
    if len(shown) < len(parts):
        shown.append(("rest", "the rest", sum(part.seconds for part in parts if part not in shown)))
    lines = [
        BudgetLine(kind, label, duration(seconds), short(seconds / total)) for kind, label, seconds in shown
    ]
    return Budget(duration(total), lines) if lines else None


def ranges(profile: ProfileData) -> list[RangeLine]:
    rows = fold_ranges(profile.ranges, profile.modules)
    # The page can show either device, and their costliest ranges differ.
    on_host = sorted(rows, key=lambda row: -row.cpu_ms)
    return [
        RangeLine(
            name=printable(row.name),
            module=row.module,
            calls=row.calls,
            ms=_by_measure(row.cpu_ms, row.cuda_ms),
            backward_ms=_by_measure(row.backward_cpu_ms, row.backward_cuda_ms),
        )
        for row in dict.fromkeys([*rows[:_RANGES_SHOWN], *on_host[:_RANGES_SHOWN]])
    ]


def callbacks(profile: ProfileData) -> list[CallbackLine]:
    return [
        CallbackLine(
            name=printable(row.name),
            kind=row.kind,
            calls=row.calls,
            ms=_by_measure(row.cpu_ms, row.cuda_ms),
            gpu_idle_ms=row.gpu_idle_ms,
        )
        for row in profile.callbacks
    ]


def idle(profile: ProfileData) -> list[ShareLine]:
    lines, wall_ms = idle_lines(profile), profile.totals.wall_ms or 1.0
    shown = [(line.place, line.module, CAUSES[line.cause], line.ms) for line in lines[:_IDLE_SHOWN]]
    if rest := lines[_IDLE_SHOWN:]:
        shown.append((f"({len(rest)} more)", None, "", sum(line.ms for line in rest)))
    return [
        ShareLine(name=place, module=module, detail=cause, ms=short(ms), share=short(ms / wall_ms))
        for place, module, cause, ms in shown
    ]


def kernel_kinds(profile: ProfileData) -> list[ShareLine]:
    total = profile.phases.total_ms or 1.0
    return [
        ShareLine(
            name=KINDS[row.kind], detail=count(row.calls), ms=short(row.ms), share=short(row.ms / total)
        )
        for row in profile.kernel_kinds
    ]


def _by_measure(cpu_ms: float, cuda_ms: float | None) -> dict[str, float]:
    return {"cpu": short(cpu_ms)} | ({} if cuda_ms is None else {"cuda": short(cuda_ms)})
