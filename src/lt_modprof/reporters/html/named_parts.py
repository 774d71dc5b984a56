"""The page's lines for the run's budget, the user's ranges, and callbacks and loggers."""

from lt_modprof.analysis.folding import fold_ranges
from lt_modprof.reporters.budget import budget_parts, duration
from lt_modprof.reporters.html.view import Budget, BudgetLine, CallbackLine, RangeLine, short
from lt_modprof.reporters.terminal import printable
from lt_modprof.schema import ProfileData

_RANGES_SHOWN = 100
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


def _by_measure(cpu_ms: float, cuda_ms: float | None) -> dict[str, float]:
    return {"cpu": short(cpu_ms)} | ({} if cuda_ms is None else {"cuda": short(cuda_ms)})
