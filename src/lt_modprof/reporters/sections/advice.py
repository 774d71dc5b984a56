"""The findings, with what their fixes would save."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from lt_modprof.analysis.findings import is_caveat
from lt_modprof.profiles.schema import Finding, ProfileData
from lt_modprof.reporters.sections.blocks import BULLET, Section, paragraphs

_MIN_SHARE_IN_SUMMARY = 0.01


class Advice(Struct, frozen=True, kw_only=True):
    """A finding or, in a comparison, a change."""

    code: str | None = None
    is_caveat: bool = False
    verb: str = ""  # what the fix does with `cost_ms`
    cost_ms: float | None = None  # None where no gain is known
    message: str
    module: str | None = None
    outcome: Literal["slower", "unclear", "faster"] | None = None  # of a change


def advice(profile: ProfileData) -> list[Advice]:
    return list(map(_advice, profile.findings))


def advice_for_summary(profile: ProfileData) -> list[Advice]:
    """A caveat comes first, since it qualifies every figure."""
    least_ms = _MIN_SHARE_IN_SUMMARY * profile.wall_ms
    every = advice(profile)
    caveats = [each for each in every if each.is_caveat]
    gains = [each for each in every if each.cost_ms and each.cost_ms >= least_ms]
    return caveats[:1] + gains + caveats[1:]


def advice_section(items: Iterable[Advice]) -> Section:
    return paragraphs(map(_sentence, items), BULLET)


def _advice(finding: Finding) -> Advice:
    has_gain = bool(finding.cost_ms) and not is_caveat(finding)
    return Advice(
        code=finding.code,
        is_caveat=is_caveat(finding),
        verb="saves up to" if finding.up_to else "saves",
        cost_ms=finding.cost_ms if has_gain else None,
        message=finding.message,
        module=finding.module,
    )


def _sentence(item: Advice) -> str:
    if item.cost_ms is None:
        return f"{item.code}: {item.message}"
    return f"{item.code} ({item.verb} {item.cost_ms:,.2f} ms a step): {item.message}"
