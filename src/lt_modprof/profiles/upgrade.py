"""Brings a stored profile of any earlier release up to date, so that no other code need know of them.

A field that was merely added has a default in schema.py. Here are those that must be worked out.
"""

from collections import defaultdict

from msgspec.structs import replace

from lt_modprof.profiles.schema import PART_OF_CAUSE, Account, Breakdown, IdleRow, ProfileData, Totals

_WORK = ("forward_ms", "backward_ms", "optimizer_ms", "other_ms")


def upgrade(profile: ProfileData) -> ProfileData:
    """A profile of this release stays as it is."""
    profile = replace(
        profile,
        totals=_with_accounts(profile.totals, profile.idle),
        ranks=tuple(replace(row, totals=_with_accounts(row.totals, ())) for row in profile.ranks),
    )
    if profile.device == "cuda" and profile.what_ifs is None:
        # 0.1.0 replayed nothing, and gave the time that a cause took. A fix may save less.
        profile = replace(profile, findings=tuple(replace(each, up_to=True) for each in profile.findings))
    if profile.run.stage == "train" and 0 < profile.budget_steps < (profile.run.step or 0):
        # 0.2.0 did not mark a resume, but steps before the window are missing from its budget.
        profile = replace(profile, budget_is_resumed=True)
    if profile.has_host_times_only:
        # 0.2.0 took the time of launching an operator for the time of its FLOPs.
        profile = replace(profile, modules=tuple(replace(row, flops_ms=None) for row in profile.modules))
    return profile


def _with_accounts(totals: Totals, idle: tuple[IdleRow, ...]) -> Totals:
    """0.1.0 and 0.2.0 kept only each phase's sum."""
    if totals.cpu_account is None:
        wall_ms = totals.cpu.total_ms if totals.cuda else totals.wall_ms
        totals = replace(totals, cpu_account=_account(wall_ms, _host_waits(totals), totals.cpu))
    if totals.cuda and totals.cuda_account is None:
        waits = _gpu_waits(totals, totals.cuda, idle)
        totals = replace(totals, cuda_account=_account(totals.wall_ms, waits, totals.cuda))
    return totals


def _account(wall_ms: float, waits: dict[str, float], phases: Breakdown) -> Account:
    """Overlap is shared among the phases by their sums."""
    waits = _at_most(waits, wall_ms)
    left_ms = wall_ms - sum(waits.values())
    work = _at_most({name: getattr(phases, name) for name in _WORK}, left_ms)
    work["other_ms"] += max(left_ms - sum(work.values()), 0.0)
    return Account(**waits, **work)


def _host_waits(totals: Totals) -> dict[str, float]:
    fetching_ms = min(totals.data_wait_ms or 0.0, totals.cpu.data_ms)
    return {
        "data_wait_ms": fetching_ms,
        "preparation_wait_ms": totals.cpu.data_ms - fetching_ms,
        "communication_ms": totals.cpu.communication_ms,
    }


def _gpu_waits(totals: Totals, kernels: Breakdown, idle: tuple[IdleRow, ...]) -> dict[str, float]:
    waits: dict[str, float] = defaultdict(float, copy_ms=kernels.data_ms)
    for row in idle:
        waits[PART_OF_CAUSE[row.cause]] += row.ms
    by_phase = totals.gpu_idle
    if by_phase and not idle:
        waits["data_wait_ms"] = by_phase.data_ms
        waits["communication_wait_ms"] = by_phase.communication_ms
        waits["host_wait_ms"] = max(by_phase.total_ms - by_phase.data_ms - by_phase.communication_ms, 0.0)
    if totals.communication_ms == kernels.communication_ms:
        waits["communication_ms"] = totals.exposed_communication_ms
    else:  # gloo
        waits["communication_ms"] = kernels.communication_ms + waits.pop("communication_wait_ms", 0.0)
    return waits


def _at_most(parts: dict[str, float], limit_ms: float) -> dict[str, float]:
    total_ms, limit_ms = sum(parts.values()), max(limit_ms, 0.0)
    scale = limit_ms / total_ms if total_ms > limit_ms else 1.0
    return {name: ms * scale for name, ms in parts.items()}
