"""The parts of a step that the user named: ranges, callbacks and loggers, and ranges in data loading."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from lt_modprof.profiles.folding import fold_ranges
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import CallbackRow, ProfileData, RangeRow
from lt_modprof.reporters.sections.blocks import Caption, Section, Table, cells_in, table_of
from lt_modprof.reporters.sections.values import clipped, count, listed, ms, printable, share, short

_NAME_LENGTH = 24


class RangeLine(Struct, frozen=True, kw_only=True):
    name: str
    module: str | None  # folded
    calls: float
    ms: dict[str, float]  # by measure
    backward_ms: dict[str, float]


class CallbackLine(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    calls: float
    ms: dict[str, float]  # by measure
    gpu_idle_ms: float | None


class LoaderLine(NamedTuple):
    where: str
    name: str
    calls: float
    ms: float  # per batch


def range_table(profile: ProfileData, ranges: Sequence[RangeRow], top_k: int) -> Section:
    rows = fold_ranges(ranges, profile.modules)
    on_gpu = profile.device == "cuda"
    lines = [
        {
            "range": row.name,
            "module": label(row.module),
            "calls": count(row.calls),
            "CPU": ms(row.cpu_ms),
            "GPU": ms(row.cuda_ms),
            "in backward": ms(row.backward_cuda_ms if on_gpu else row.backward_cpu_ms),
            "share": share(row.ms, profile.phases.total_ms),
        }
        for row in rows[:top_k]
    ]
    columns = ["range", "module", "calls", "CPU", "GPU", "in backward", "share"]
    if not profile.modules:
        columns.remove("module")
    if not on_gpu:
        columns.remove("GPU")
    table = table_of(columns, cells_in(columns, lines), text_columns=columns.index("calls"))
    if len(rows) > top_k:
        return table, Caption(f"({len(rows) - top_k} more ranges)")
    return (table,)


def range_sentence(profile: ProfileData, top_k: int) -> str:
    """The table's short form."""
    rows = fold_ranges(profile.ranges, profile.modules)
    named = [f"{clipped(row.name, _NAME_LENGTH)} {row.ms:,.2f} ms" for row in rows]
    return f"Ranges, with their backward: {listed(named, top_k)}." if rows else ""


def range_lines(profile: ProfileData, top_k: int) -> list[RangeLine]:
    """The costliest on either device."""
    rows = fold_ranges(profile.ranges, profile.modules)
    on_host = sorted(rows, key=lambda row: -row.cpu_ms)
    return [
        RangeLine(
            name=printable(row.name),
            module=row.module,
            calls=row.calls,
            ms=_by_device(row.cpu_ms, row.cuda_ms),
            backward_ms=_by_device(row.backward_cpu_ms, row.backward_cuda_ms),
        )
        for row in dict.fromkeys([*rows[:top_k], *on_host[:top_k]])
    ]


def costly_callbacks(profile: ProfileData, min_share: float) -> list[CallbackRow]:
    """Those that take this share of the step on either device, costliest first."""

    def step_share(row: CallbackRow) -> float:
        return max(row.cpu_ms, row.ms) / (profile.totals.wall_ms or 1.0)

    return sorted(
        (row for row in profile.callbacks if step_share(row) >= min_share), key=step_share, reverse=True
    )


def callback_lines(profile: ProfileData) -> list[CallbackLine]:
    return [
        CallbackLine(
            name=printable(row.name),
            kind=row.kind,
            calls=row.calls,
            ms=_by_device(row.cpu_ms, row.cuda_ms),
            gpu_idle_ms=row.gpu_idle_ms,
        )
        for row in profile.callbacks
    ]


def loader_lines(profile: ProfileData, top_k: int) -> list[LoaderLine]:
    lines = []
    for row in profile.loader_ranges[:top_k]:
        where = "training process" if row.loader is None else f"loader {row.loader} workers"
        lines.append(LoaderLine(where, row.name, row.calls, row.ms))
    return lines


def loader_table(profile: ProfileData, top_k: int) -> Table:
    rows = [[line.name, line.where, count(line.calls), ms(line.ms)] for line in loader_lines(profile, top_k)]
    return table_of(["data loading", "where", "calls", "ms per batch"], rows, text_columns=2)


def _by_device(cpu_ms: float, cuda_ms: float | None) -> dict[str, float]:
    times = {"cpu": short(cpu_ms)}
    if cuda_ms is not None:
        times["cuda"] = short(cuda_ms)
    return times
