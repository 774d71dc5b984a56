"""One line of code runs in every module of its class, so one fix mends them all, folded or not."""

from collections.abc import Iterable

from msgspec.structs import replace

from lt_modprof.analysis.findings.gain import place
from lt_modprof.profiles.schema import Phase, ProfileData, WhatIf


class SameCode:
    def __init__(self, profile: ProfileData) -> None:
        self._rows = {row.name: row for row in profile.modules}
        self._order = {row.group: index for index, row in enumerate(profile.modules)}

    def key(self, module: str | None) -> str | None:
        """Equal for modules that run the same code."""
        row = None if module is None else self._rows.get(module)
        return None if row is None else row.code_of or row.type or row.group

    def placed(self, what_if: WhatIf, modules: Iterable[str | None]) -> WhatIf:
        """It names the first of them in the model, so that all ranks name the same."""
        groups = {self._rows[name].group for name in set(modules) if name is not None and name in self._rows}
        if not groups:
            return what_if
        return replace(what_if, module=min(groups, key=self._order.__getitem__), more_modules=len(groups) - 1)


def places(profile: ProfileData, what_if: WhatIf, phase: Phase | None) -> str:
    first, more = place(profile, what_if.module, phase), what_if.more_modules
    if not more:
        return first
    return f"{first} and {more} more {'modules' if more > 1 else 'module'} with the same code"
