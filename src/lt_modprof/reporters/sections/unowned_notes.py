"""Names the operators of a large share that no module owns, since the table has only one line for it."""

from collections import defaultdict

from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import ROOT, OperatorRow, ProfileData
from lt_modprof.reporters.sections.values import cut_off

MIN_SHARE = 0.25
_OPERATORS_NAMED = 3
_NAME_LENGTH = 50


def unowned_notes(profile: ProfileData) -> list[str]:
    if not profile.modules and not profile.run.torch_version:  # another tool's, which has no modules at all
        return []
    phases = ("forward", "backward", "recompute", "other")
    rows = [
        row for row in profile.operators if row.phase in phases and not (row.callback or row.other_thread)
    ]
    found = _note(profile, [row for row in rows if row.module is None], "outside all modules' calls")
    if not any(row.name == ROOT and row.compiled for row in profile.modules):
        found += _note(profile, [row for row in rows if row.module == ROOT], "in (root)'s own code")
    return found


def _note(profile: ProfileData, rows: list[OperatorRow], where: str) -> list[str]:
    """The operators of merged ranks are one rank's, so their share is of that rank's time."""
    rank = rows[0].rank if rows else None
    totals = next((each.totals for each in profile.ranks if each.rank == rank), profile.totals)
    total_ms, unowned_ms = (totals.cuda or totals.cpu).total_ms, sum(row.ms for row in rows)
    if unowned_ms <= MIN_SHARE * total_ms:
        return []
    by_name: dict[str, float] = defaultdict(float)
    for row in rows:
        by_name[_name(row)] += row.ms
    costliest = sorted(by_name.items(), key=lambda item: -item[1])[:_OPERATORS_NAMED]
    named = ", ".join(f"{name} ({figure(ms)} ms)" for name, ms in costliest if ms)
    return [
        f"Operators {where} take {unowned_ms / total_ms:.0%} of the {profile.device.upper()} time: {named}."
    ]


def _name(row: OperatorRow) -> str:
    name = f"backward of {row.forward_op}" if row.forward_op else row.name
    return cut_off(name, _NAME_LENGTH)
