"""Memory in words and tables, for the text reports and the page."""

from collections.abc import Sequence

from lt_modprof.profiles.folding import MEMORY_FIELDS, fold, own_memory
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import CheckpointOption, MemoryKind, ProfileData
from lt_modprof.regression.memory_diff import MemoryChange
from lt_modprof.reporters.terminal import clipped, paragraph, sections, size, table

QUANTITIES = {
    "peak": "peak",
    "saved_bytes": "for backward",
    "parameter_bytes": "parameters",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer",
}
KINDS: dict[MemoryKind, str] = {
    "activations": "kept for backward",
    "parameters": "parameters and buffers",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "temporaries": "temporaries",
    "batch": "the batch",
    "communication": "communication",
    "earlier": "other, from before the window",
}
ESTIMATED_GRADIENTS = (
    "~ The gradients were gone when the window ended, and count as large as their parameters."
)
_MIN_SHARE_OF_PEAK = 0.005
_NAME_WIDTH = 38


def memory_report(profile: ProfileData, top_k: int) -> str:
    headers, rows = holders(profile, top_k)
    lines = [[clipped(profile.label(name), _NAME_WIDTH), *cells] for name, cells in rows]
    holding = table(["memory, without children", *headers], lines) if lines else ""
    if profile.gradients_estimated:
        holding += f"\n{ESTIMATED_GRADIENTS}"
    return sections(
        holding,
        "" if any(row.saved_bytes for row in profile.modules) else _allocations(profile, top_k),
        paragraph(_window_peak(profile)),
        "\n".join(paragraph(each, first="* ") for each in checkpoint_advice(profile)),
    )


def holders(profile: ProfileData, count: int) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """The columns that were measured, and the folded modules that hold most. The last row is their sum."""
    columns = {field: column for field in MEMORY_FIELDS if (column := own_memory(profile.modules, field))}
    sizes = {row.group: [each.get(row.group) for each in columns.values()] for row in profile.modules}
    totals = {name: sum(filter(None, values)) for name, values in sizes.items()}
    largest = sorted(filter(totals.__getitem__, totals), key=lambda name: -totals[name])[:count]
    marks = ["~" * (field == "gradient_bytes" and profile.gradients_estimated) for field in columns]

    def cells(values: Sequence[float | None]) -> list[str]:
        shown = [mark * bool(value) + size(value) for mark, value in zip(marks, values, strict=True)]
        return [*shown, size(sum(filter(None, values)))]

    rows = [(name, cells(sizes[name])) for name in largest]
    if rows:
        rows.append(("(all modules)", cells([sum(each.values()) for each in columns.values()])))
    return [*(QUANTITIES[field] for field in columns), "together"], rows


def run_peak(profile: ProfileData) -> str:
    return f"Peak GPU memory: {size(peak)}." if (peak := profile.gpu_peak_bytes) else ""


def peak_place(profile: ProfileData) -> str:
    if (peak := profile.memory_peak) is None:
        return ""
    scope = "" if profile.device == "cuda" else " On a CPU, it counts only what the window allocated."
    return f"The window's peak: {size(peak.bytes)}, in {profile.label(peak.module)} ({peak.phase}).{scope}"


def checkpoint_advice(profile: ProfileData) -> list[str]:
    if (peak := profile.memory_peak) is None:
        return []

    def sentence(option: CheckpointOption, start: str) -> str:
        which = option.modules[0] if len(option.modules) == 1 else f"each {option.type}"
        which += f" ({option.instances} modules)" if option.instances > 1 else ""
        return (
            f"{start} {which}: the peak falls by about {size(option.peak_saving_bytes)} "
            f"({option.peak_saving_bytes / peak.bytes:.0%}), and a step takes about "
            f"{option.added_ms:,.2f} ms more {'GPU ' * (profile.device == 'cuda')}time."
        )

    if not peak.checkpointing and any(row.saved_bytes for row in profile.modules):
        if any(row.compiled and row.saved_bytes for row in profile.modules):
            return [
                "What compiled code keeps is not split by module. For advice on it, pass force_eager=True."
            ]
        return ["Checkpointing one module, or all blocks of one class, would lower this peak by under 5%."]
    return [sentence(each, "Or only" if at else "Checkpoint") for at, each in enumerate(peak.checkpointing)]


def change_rows(changes: Sequence[MemoryChange], count: int) -> list[tuple[str | None, list[str]]]:
    """The whole, and the first modules: what, before, after and the change."""
    whole = sum(change.module is None for change in changes)
    rows = []
    for change in changes[: whole + count]:
        before, after = change.before_bytes, change.after_bytes
        moved = (
            f"{'+' if after > before else '-'}{size(abs(after - before))}" if abs(after - before) >= 1 else ""
        )
        rows.append((change.module, [QUANTITIES[change.quantity], size(before), size(after), moved]))
    return rows


def change_table(changes: Sequence[MemoryChange], count: int) -> str:
    lines = [
        ["(all)" if name is None else label(name), *cells] for name, cells in change_rows(changes, count)
    ]
    return table(["memory", "", "before", "after", "change"], lines, text_columns=2) if lines else ""


def _window_peak(profile: ProfileData) -> str:
    if (peak := profile.memory_peak) is None:
        return ""
    parts = [part for part in peak.parts if part.bytes >= _MIN_SHARE_OF_PEAK * peak.bytes]
    listed = "; ".join(f"{size(part.bytes)} {KINDS[part.kind]}" for part in parts)
    return peak_place(profile) + (f" It consists of: {listed}." if parts else "")


def _allocations(profile: ProfileData, top_k: int) -> str:
    """What there is to say where nothing is known to be kept for backward."""
    rows = [row for row in fold(profile.modules) if row.allocated_bytes]
    rows.sort(key=lambda row: (-(row.held_bytes or 0), -(row.allocated_bytes or 0)))
    lines = [
        [profile.label(row.name), size(row.allocated_bytes), size(row.held_bytes)] for row in rows[:top_k]
    ]
    return table(["memory in forward, with children", "allocated", "still held"], lines) if lines else ""
