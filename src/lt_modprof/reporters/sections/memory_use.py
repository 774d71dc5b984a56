"""Who holds the memory, what its peak consists of, and what to checkpoint."""

from collections.abc import Sequence

from msgspec import Struct

from lt_modprof.profiles.folding import MEMORY_FIELDS, fold, own_memory
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import CheckpointOption, MemoryKind, MemoryPeak, ProfileData
from lt_modprof.regression.memory_diff import MemoryChange
from lt_modprof.reporters.sections.blocks import (
    BULLET,
    Caption,
    Report,
    Section,
    Table,
    paragraphs,
    report_of,
    table_of,
)
from lt_modprof.reporters.sections.values import clipped, printable, short, size

_QUANTITIES = {
    "peak": "peak",
    "saved_bytes": "for backward",
    "parameter_bytes": "parameters",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer",
}
_KINDS: dict[MemoryKind, str] = {
    "activations": "kept for backward",
    "parameters": "parameters and buffers",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "temporaries": "temporaries",
    "batch": "the batch",
    "communication": "communication",
    "earlier": "other, from before the window",
}
_ESTIMATED_GRADIENTS = (
    "~ The gradients were gone when the window ended, and count as large as their parameters."
)
_MIN_SHARE_OF_PEAK = 0.005
_NAME_LENGTH = 38
_CHANGE_COLUMNS = ("", "before", "after", "change")

_Row = tuple[str | None, tuple[str, ...]]  # a folded module or None for all, and its cells


class MemoryCard(Struct, frozen=True, kw_only=True):
    """All of it in one place, for the page."""

    peak: str = ""
    parts: tuple[tuple[str, str, float], ...] = ()  # name, size and share of the peak
    advice: tuple[str, ...] = ()
    columns: tuple[str, ...]
    rows: tuple[_Row, ...]
    remark: str


def run_peak(profile: ProfileData) -> str:
    return f"Peak GPU memory: {size(profile.gpu_peak_bytes)}." if profile.gpu_peak_bytes else ""


def memory_sections(profile: ProfileData, top_k: int) -> Report:
    columns, rows = _holders(profile, top_k)
    lines = [[clipped(profile.label(name), _NAME_LENGTH), *cells] for name, cells in rows]
    holders: Section = (table_of(["memory, without children", *columns], lines),)
    if profile.gradients_estimated:
        holders += (Caption(_ESTIMATED_GRADIENTS),)
    knows_saved = any(row.saved_bytes for row in profile.modules)
    return report_of(
        holders,
        () if knows_saved else _allocations(profile, top_k),
        paragraphs([_peak_with_parts(profile)]),
        paragraphs(_checkpoint_advice(profile), BULLET),
    )


def memory_card(profile: ProfileData, top_k: int) -> MemoryCard | None:
    columns, rows = _holders(profile, top_k)
    peak = profile.memory_peak
    if peak is None and not rows:
        return None
    remark = "Without child modules."
    if profile.gradients_estimated:
        remark += f" {_ESTIMATED_GRADIENTS}"
    if peak is None:
        return MemoryCard(columns=columns, rows=rows, remark=remark)
    return MemoryCard(
        peak=printable(_peak_place(profile, peak)),
        parts=tuple(
            (_KINDS[each.kind], size(each.bytes), short(each.bytes / peak.bytes)) for each in peak.parts
        ),
        advice=tuple(map(printable, _checkpoint_advice(profile))),
        columns=columns,
        rows=rows,
        remark=remark,
    )


def memory_change_table(changes: Sequence[MemoryChange], top_k: int) -> Table:
    rows = [["(all)" if name is None else label(name), *cells] for name, cells in _changes(changes, top_k)]
    return table_of(["memory", *_CHANGE_COLUMNS], rows, text_columns=2)


def memory_change_card(changes: Sequence[MemoryChange], top_k: int) -> MemoryCard | None:
    if not changes:
        return None
    remark = "Without child modules, and not scaled to the batch."
    return MemoryCard(columns=_CHANGE_COLUMNS, rows=_changes(changes, top_k), remark=remark)


def _holders(profile: ProfileData, top_k: int) -> tuple[tuple[str, ...], tuple[_Row, ...]]:
    """The columns that were measured, and the folded modules that hold most. The last row is their sum."""
    measured = {}
    for field in MEMORY_FIELDS:
        if by_module := own_memory(profile.modules, field):
            measured[field] = by_module
    sizes = {row.group: [each.get(row.group) for each in measured.values()] for row in profile.modules}
    totals = {name: sum(filter(None, values)) for name, values in sizes.items()}
    largest = sorted((name for name in totals if totals[name]), key=lambda name: -totals[name])[:top_k]

    def cells(values: Sequence[float | None]) -> tuple[str, ...]:
        shown = []
        for field, value in zip(measured, values, strict=True):
            is_estimate = value and field == "gradient_bytes" and profile.gradients_estimated
            shown.append(f"~{size(value)}" if is_estimate else size(value))
        return *shown, size(sum(filter(None, values)))

    rows = [(name, cells(sizes[name])) for name in largest]
    if rows:
        rows.append(("(all modules)", cells([sum(each.values()) for each in measured.values()])))
    return (*(_QUANTITIES[field] for field in measured), "together"), tuple(rows)


def _allocations(profile: ProfileData, top_k: int) -> Table:
    """What there is to say where nothing is known to be kept for backward."""
    rows = [row for row in fold(profile.modules) if row.allocated_bytes]
    rows.sort(key=lambda row: (-(row.held_bytes or 0), -(row.allocated_bytes or 0)))
    lines = [
        [profile.label(row.name), size(row.allocated_bytes), size(row.held_bytes)] for row in rows[:top_k]
    ]
    return table_of(["memory in forward, with children", "allocated", "still held"], lines)


def _peak_place(profile: ProfileData, peak: MemoryPeak) -> str:
    scope = "" if profile.device == "cuda" else " On a CPU, it counts only what the window allocated."
    return f"The window's peak: {size(peak.bytes)}, in {profile.label(peak.module)} ({peak.phase}).{scope}"


def _peak_with_parts(profile: ProfileData) -> str:
    peak = profile.memory_peak
    if peak is None:
        return ""
    parts = [part for part in peak.parts if part.bytes >= _MIN_SHARE_OF_PEAK * peak.bytes]
    if not parts:
        return _peak_place(profile, peak)
    named = "; ".join(f"{size(part.bytes)} {_KINDS[part.kind]}" for part in parts)
    return f"{_peak_place(profile, peak)} It consists of: {named}."


def _checkpoint_advice(profile: ProfileData) -> list[str]:
    peak = profile.memory_peak
    if peak is None:
        return []
    if peak.checkpointing:
        best, *others = (_checkpoint_effect(profile, peak, option) for option in peak.checkpointing)
        return [f"Checkpoint {best}", *(f"Or only {other}" for other in others)]
    if any(row.compiled and row.saved_bytes for row in profile.modules):
        return ["What compiled code keeps is not split by module. For advice on it, pass force_eager=True."]
    if any(row.saved_bytes for row in profile.modules):
        return ["Checkpointing one module, or all blocks of one class, would lower this peak by under 5%."]
    return []


def _checkpoint_effect(profile: ProfileData, peak: MemoryPeak, option: CheckpointOption) -> str:
    which = option.modules[0] if len(option.modules) == 1 else f"each {option.type}"
    if option.instances > 1:
        which += f" ({option.instances} modules)"
    time = "GPU time" if profile.device == "cuda" else "time"
    return (
        f"{which}: the peak falls by about {size(option.peak_saving_bytes)} "
        f"({option.peak_saving_bytes / peak.bytes:.0%}), and a step takes about "
        f"{option.added_ms:,.2f} ms more {time}."
    )


def _changes(changes: Sequence[MemoryChange], top_k: int) -> tuple[_Row, ...]:
    """The whole, and the first modules."""
    whole = sum(change.module is None for change in changes)
    rows = []
    for change in changes[: whole + top_k]:
        before, after = change.before_bytes, change.after_bytes
        moved = ""
        if abs(after - before) >= 1:
            sign = "+" if after > before else "-"
            moved = sign + size(abs(after - before))
        rows.append((change.module, (_QUANTITIES[change.quantity], size(before), size(after), moved)))
    return tuple(rows)
