"""The table of a step: modules, then the other parts, adding up to the total."""

from collections.abc import Sequence

from msgspec.structs import replace

from lt_modprof.profiles.folding import fold, sum_rows, top
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import CallbackRow, ModuleRow, ProfileData
from lt_modprof.reporters.sections.blocks import Caption, Section, Table, cells_in, table_of
from lt_modprof.reporters.sections.module_groups import Grouping, by_type, to_depth
from lt_modprof.reporters.sections.values import count, ms, printable, share

_MIN_PREPARATION_SHARE = 0.01  # less than that stays in the remainder
_LARGE_REST = 0.2  # of the step
_COLUMNS = (
    "module",
    "type",
    "calls",
    "preparation",
    "forward",
    "backward",
    "recompute",
    "self",
    "share",
    "fused",
    "estimated",
    "slowest rank",
)

_Line = dict[str, str]  # by column


class ModuleTable(Table, frozen=True, kw_only=True):
    modules: tuple[str, ...]  # those of the first rows
    first_other_row: int  # from here on, the rows are the step's other parts and its total


def module_table(profile: ProfileData, top_k: int, callbacks: Sequence[CallbackRow]) -> ModuleTable:
    """`callbacks` get lines of their own, and any others stay in the remainder."""
    shown = top(profile.modules, top_k)
    module_lines = _module_lines(profile, shown)
    lines = module_lines + _other_lines(profile, callbacks)
    has_backward = profile.run.stage == "train" or profile.phases.backward_ms > 0
    columns = [name for name in _COLUMNS if any(line.get(name) for line in lines)]
    if not has_backward:
        columns.remove("backward")
    if not any(row.times.self_recompute_ms for row in profile.modules):
        columns.remove("recompute")
    if not any(row.preparation_ms for row in profile.modules):
        columns.remove("preparation")
    return ModuleTable(
        columns=tuple(columns),
        rows=cells_in(columns, lines),
        text_columns=2 if "type" in columns else 1,
        modules=tuple(row.name for row in shown),
        first_other_row=len(module_lines),
    )


def grouped_table(
    profile: ProfileData, top_k: int, callbacks: Sequence[CallbackRow], grouping: Grouping
) -> Section:
    if grouping is None:
        return (module_table(profile, top_k, callbacks),)
    if grouping == "type":
        rows = [replace(row, type=f"{row.instances:,}", compiled=False) for row in by_type(profile.modules)]
        table = module_table(replace(profile, modules=tuple(rows)), top_k, callbacks)
        titles = {"module": "type", "type": "modules"}
        return (replace(table, columns=tuple(titles.get(name, name) for name in table.columns), modules=()),)
    cut = replace(profile, modules=tuple(to_depth(profile.modules, grouping)))
    return Caption(f"Modules at depth {grouping} include all below them"), module_table(cut, top_k, callbacks)


def hint_on_rest(profile: ProfileData, top_k: int) -> str:
    """For a model whose time is spread over many small modules."""
    rest_ms = sum(row.mean_rank_ms for row in top(profile.modules, len(profile.modules))[top_k:])
    if rest_ms <= _LARGE_REST * profile.phases.total_ms:
        return ""
    return "Much time is in small modules. To sum them, use lt-modprof report with --by-type or --depth N."


def phase_table(profile: ProfileData, callbacks: Sequence[CallbackRow]) -> Table:
    """For a trace with no modules."""
    rows = cells_in(["module", "self", "share"], _other_lines(profile, callbacks))
    return table_of(["phase", "time", "share"], rows)


def _module_lines(profile: ProfileData, shown: Sequence[ModuleRow]) -> list[_Line]:
    lines = []
    for row in shown:
        line = _sum_line(profile, label(row.name), [row])
        line["type"] = printable(f"{row.type} [compiled]" if row.compiled else row.type)
        line["calls"] = count(row.calls)
        if profile.ranks and row.slowest_rank is not None:
            line["slowest rank"] = f"{ms(row.slowest_rank_ms)} on {row.slowest_rank}"
        elif profile.ranks:
            line["slowest rank"] = "varies"
        lines.append(line)
    names = {row.name for row in shown}
    rest = [row for row in fold(profile.modules) if row.name not in names and row.times.self_ms]
    if rest:
        lines.append(_sum_line(profile, f"({len(rest)} more)", rest))
    # The total is a mean over all ranks, and a module's time only over those that have it.
    absent = [sum_rows([row], row.rank_share - 1) for row in profile.modules if row.rank_share < 1]
    if absent:
        lines.append(_sum_line(profile, "(not on all ranks)", absent) | {"share": ""})
    return lines


def _sum_line(profile: ProfileData, name: str, rows: Sequence[ModuleRow]) -> _Line:
    preparing = sum(row.preparation_ms or 0.0 for row in rows)
    return _line(profile, name, sum(row.times.self_ms for row in rows)) | {
        "share": share(sum(row.mean_rank_ms for row in rows), profile.phases.total_ms),
        "preparation": ms(preparing),
        "forward": ms(round(sum(row.times.self_forward_ms for row in rows) - preparing, 4) or 0.0),
        "backward": ms(sum(row.times.self_backward_ms for row in rows)),
        "recompute": ms(sum(row.times.self_recompute_ms for row in rows)),
        "fused": ms(sum(row.fused_ms or 0.0 for row in rows) or None),
        "estimated": ms(sum(row.estimated_ms or 0.0 for row in rows) or None),
    }


def _other_lines(profile: ProfileData, callbacks: Sequence[CallbackRow]) -> list[_Line]:
    phases, is_training = profile.phases, profile.run.stage == "train"
    graph = profile.totals.graph_cuda_ms or 0.0
    # The modules that prepare a batch have their own lines.
    in_modules = sum((row.preparation_ms or 0.0) * row.rank_share for row in profile.modules)
    moving, preparing = 0.0, 0.0
    if preparation := profile.totals.preparation:
        moving, preparing = preparation.data_ms, preparation.data_ms + preparation.other_ms
    if not in_modules and preparing < _MIN_PREPARATION_SHARE * phases.total_ms:
        preparing = 0.0

    lines = []
    if not profile.modules:
        lines.append(_line(profile, "forward", phases.forward_ms))
        if phases.backward_ms or is_training:
            lines.append(_line(profile, "backward", phases.backward_ms))
    if graph:
        lines.append(_line(profile, "graph (phase unknown)", graph))
    if phases.optimizer_ms or (is_training and not profile.run.unmarked_optimizer):
        lines.append(_line(profile, "optimizer", phases.optimizer_ms))
    if phases.communication_ms:
        lines.append(_line(profile, "communication", phases.communication_ms))
    data = max(phases.data_ms - moving, 0.0)
    if data or profile.totals.data_wait_ms is not None:
        lines.append(_line(profile, "data", data))
    if preparing:
        lines.append(_line(profile, "preparation", preparing) | {"preparation": ms(preparing)})
    for row in callbacks:
        lines.append(_line(profile, row.name, row.ms) | {"type": row.kind})

    rest = phases.remainder_ms if profile.modules else phases.other_ms
    rest += moving - preparing - graph - sum(row.ms for row in callbacks)
    remainder = _line(profile, "remainder", max(rest, 0.0))
    remainder["forward"] = ms(phases.unattributed_forward_ms)
    remainder["backward"] = ms(phases.unattributed_backward_ms)

    recompute = sum(row.times.self_recompute_ms * row.rank_share for row in profile.modules)
    total = _line(profile, "total", phases.total_ms)
    total["preparation"] = ms(preparing + in_modules)
    total["forward"] = ms(max(phases.forward_ms - in_modules, 0.0))
    total["backward"] = ms(max(phases.backward_ms - recompute, 0.0))
    total["recompute"] = ms(recompute)
    return [*lines, remainder, total]


def _line(profile: ProfileData, name: str, value: float) -> _Line:
    return {"module": printable(name), "self": ms(value), "share": share(value, profile.phases.total_ms)}
