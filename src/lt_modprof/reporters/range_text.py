"""Text for the user's own ranges, and for callbacks and loggers."""

from collections.abc import Sequence

from lt_modprof.profiles.folding import fold_ranges
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import CallbackRow, ProfileData, RangeRow
from lt_modprof.reporters.terminal import clipped, count, ms, paragraph, printable, share, table

_NAME_LENGTH = 24


def range_table(
    profile: ProfileData, ranges: Sequence[RangeRow], top_k: int, width: int | None = None
) -> str:
    rows = fold_ranges(ranges, profile.modules)
    if not rows:
        return ""
    on_gpu, has_modules = profile.device == "cuda", bool(profile.modules)
    headers = ["range", *["module"] * has_modules, "calls", "CPU", *["GPU"] * on_gpu, "in backward", "share"]
    lines = [
        [row.name, *[label(row.module)] * has_modules, count(row.calls), ms(row.cpu_ms)]
        + [ms(row.cuda_ms)] * on_gpu
        + [
            ms(row.backward_cuda_ms if on_gpu else row.backward_cpu_ms),
            share(row.ms, profile.phases.total_ms),
        ]
        for row in rows[:top_k]
    ]
    if width and (excess := len(table(headers, lines).partition("\n")[0]) - width) > 0:
        length = max(len(printable(line[0])) for line in lines) - excess
        lines = [[clipped(printable(name), max(length, _NAME_LENGTH)), *cells] for name, *cells in lines]
    more = f"\n({len(rows) - top_k} more ranges)" if len(rows) > top_k else ""
    return table(headers, lines, text_columns=1 + has_modules) + more


def range_line(profile: ProfileData, top_k: int) -> str:
    """The table's short form."""
    rows = fold_ranges(profile.ranges, profile.modules)
    named = [f"{clipped(row.name, _NAME_LENGTH)} {row.ms:,.2f} ms" for row in rows[:top_k]]
    more = f" and {len(rows) - top_k} more" if len(rows) > top_k else ""
    return paragraph(f"Ranges, with their backward: {', '.join(named)}{more}.") if rows else ""


def host_time_of(callbacks: Sequence[CallbackRow]) -> str:
    """For beside a table of GPU times, where a callback that only computes on the host shows nothing."""
    named = ", ".join(f"{clipped(row.name, _NAME_LENGTH)} {row.cpu_ms:,.2f} ms" for row in callbacks)
    return f"On the CPU: {named}." if callbacks else ""
