"""The modules that a name or glob on the command line stands for."""

from lt_modprof.errors import InputError
from lt_modprof.profiles.folding import select
from lt_modprof.profiles.schema import ModuleRow, ProfileData
from lt_modprof.reporters.sections.notes import NO_MODULES


def matching_modules(profile: ProfileData, pattern: str) -> list[ModuleRow]:
    """The costliest first. There is at least one."""
    rows = select(profile.modules, pattern)
    if not rows:
        hint = "" if profile.modules else NO_MODULES
        raise InputError(f"no module matches {pattern!r}. {hint}")
    return sorted(rows, key=lambda row: -row.times.total_ms)


def costliest_match(profile: ProfileData, pattern: str) -> str:
    return matching_modules(profile, pattern)[0].name


def selected_modules(profile: ProfileData, pattern: str) -> set[str]:
    """The instances that match, with everything below them."""
    chosen = {row.name for row in matching_modules(profile, pattern)}
    names: set[str] = set()
    for row in profile.modules:
        if row.name in chosen or row.group in chosen or row.parent in names:
            names.add(row.name)
    return names
