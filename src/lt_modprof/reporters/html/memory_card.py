"""The page's memory card."""

from collections.abc import Sequence

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.regression.memory_diff import MemoryChange
from lt_modprof.reporters import memory_text
from lt_modprof.reporters.html.view import Memory, short
from lt_modprof.reporters.terminal import printable, size

_MODULES_SHOWN = 15


def of_profile(profile: ProfileData) -> Memory | None:
    columns, rows = memory_text.holders(profile, _MODULES_SHOWN)
    if (peak := profile.memory_peak) is None and not rows:
        return None
    return Memory(
        peak=printable(memory_text.peak_place(profile)),
        parts=[(memory_text.KINDS[p.kind], size(p.bytes), short(p.bytes / peak.bytes)) for p in peak.parts]
        if peak
        else [],
        advice=list(map(printable, memory_text.checkpoint_advice(profile))),
        columns=columns,
        rows=[*rows],
        remark=f"Without child modules. {memory_text.ESTIMATED_GRADIENTS * profile.gradients_estimated}",
    )


def of_changes(changes: Sequence[MemoryChange]) -> Memory | None:
    rows = memory_text.change_rows(changes, _MODULES_SHOWN)
    remark = "Without child modules, and not scaled to the batch."
    return Memory(columns=["", "before", "after", "change"], rows=rows, remark=remark) if rows else None
