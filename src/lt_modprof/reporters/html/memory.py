"""The page's memory card."""

from collections.abc import Sequence

from lt_modprof.regression.memory import MemoryChange
from lt_modprof.reporters import memory
from lt_modprof.reporters.html.view import Memory, short
from lt_modprof.reporters.terminal import printable, size
from lt_modprof.schema import ProfileData

_MODULES_SHOWN = 15


def of_profile(profile: ProfileData) -> Memory | None:
    columns, rows = memory.holders(profile, _MODULES_SHOWN)
    if (peak := profile.memory_peak) is None and not rows:
        return None
    return Memory(
        peak=printable(memory.peak_place(profile)),
        parts=[(memory.KINDS[p.kind], size(p.bytes), short(p.bytes / peak.bytes)) for p in peak.parts]
        if peak
        else [],
        advice=list(map(printable, memory.checkpoint_advice(profile))),
        columns=columns,
        rows=[*rows],
        remark=f"Without child modules. {memory.ESTIMATED_GRADIENTS * profile.gradients_estimated}",
    )


def of_changes(changes: Sequence[MemoryChange]) -> Memory | None:
    rows = memory.change_rows(changes, _MODULES_SHOWN)
    remark = "Without child modules, and not scaled to the batch."
    return Memory(columns=["", "before", "after", "change"], rows=rows, remark=remark) if rows else None
