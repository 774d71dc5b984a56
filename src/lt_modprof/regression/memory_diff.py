"""How the memory of two profiles differs. Sizes have no noise, so there is nothing to test."""

from typing import Literal

from msgspec import Struct

from lt_modprof.profiles.folding import MEMORY_FIELDS, MemoryField, own_memory
from lt_modprof.profiles.schema import ProfileData

_MIN_CHANGE = 0.01


class MemoryChange(Struct, frozen=True):
    module: str | None  # folded, and without its children. None for the whole
    quantity: Literal["peak"] | MemoryField
    before_bytes: float
    after_bytes: float


def compare_memory(before: ProfileData, after: ProfileData) -> tuple[MemoryChange, ...]:
    """All that both sides measured of the whole, and then the modules that changed, largest first."""
    whole, modules = [], []
    if before.memory_peak and after.memory_peak:  # a window's peak is free of validation and start-up
        whole.append(MemoryChange(None, "peak", before.memory_peak.bytes, after.memory_peak.bytes))
    elif before.peak_memory_bytes and after.peak_memory_bytes:
        whole.append(MemoryChange(None, "peak", before.peak_memory_bytes, after.peak_memory_bytes))
    old_names, new_names = ({row.group for row in side.modules} for side in (before, after))
    for field in MEMORY_FIELDS:
        old, new = own_memory(before.modules, field), own_memory(after.modules, field)
        if not (old and new):
            continue
        whole.append(MemoryChange(None, field, sum(old.values()), sum(new.values())))
        # A module that is absent holds nothing. One that is there without a figure is unknown.
        old, new = (
            dict.fromkeys(new_names - old_names, 0.0) | old,
            dict.fromkeys(old_names - new_names, 0.0) | new,
        )
        modules += [
            MemoryChange(name, field, old[name], new[name])
            for name in sorted(old.keys() & new.keys())
            if abs(new[name] - old[name]) > max(_MIN_CHANGE * old[name], 1)
        ]
    return (*whole, *sorted(modules, key=lambda change: -abs(change.after_bytes - change.before_bytes)))
