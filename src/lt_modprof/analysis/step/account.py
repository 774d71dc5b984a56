"""The account of a step, which the headline, the page, the metrics and the findings all go by.

A trace gives that of the profiled step. Recording slows the host, so here it is fitted to the step clock.
"""

from collections import defaultdict

from msgspec.structs import asdict

from lt_modprof.analysis.step.coverage import untypical_size
from lt_modprof.analysis.step.step_split import PART_OF_CAUSE
from lt_modprof.profiles.schema import Account, Breakdown, Clock, Device, IdleRow, ProfileData, Totals

_GPU_WORK = ("forward_ms", "backward_ms", "optimizer_ms", "preparation_ms", "other_ms", "unrecorded_ms")


def step_account(profile: ProfileData) -> Account | None:
    """It adds up to `profile.wall_ms`. None where the device's records are missing, or lost too much."""
    if profile.idle_is_in_doubt or profile.has_host_times_only:
        return None
    return _as_far_as_known(profile)


def account_parts(profile: ProfileData) -> dict[str, float]:
    """The main parts of `step_account` that this device and this loop can have."""
    account = step_account(profile)
    if account is None:
        return {}
    unseen = {"copy", "host"} if profile.device == "cpu" else set()
    if profile.data_wait_ms is None:
        unseen.add("data_wait")
    if profile.run.framework is None:  # nothing marks these in a plain loop
        unseen |= {"preparation", "copy"}
    return {name: ms for name, ms in account.main_parts.items() if ms or name not in unseen}


def step_name(profile: ProfileData) -> str:
    """Which step `step_account` and `profile.wall_ms` are of."""
    return "an unprofiled step" if profile.clock else "a profiled step"


def data_wait_ms(profile: ProfileData) -> float | None:
    """In the step that `step_account` is of. None if no fetch was seen."""
    if profile.clock and profile.clock.data_wait_ms is not None and step_account(profile) is None:
        return profile.clock.data_wait_ms
    return None if profile.data_wait_ms is None else _as_far_as_known(profile).data_wait_ms


def profiled_account(totals: Totals, device: Device, idle: tuple[IdleRow, ...] = ()) -> Account:
    saved = totals.cuda_account if device == "cuda" else totals.cpu_account
    return saved or _from_sums(totals, device, idle)


def _as_far_as_known(profile: ProfileData) -> Account:
    profiled = profiled_account(profile.totals, profile.device, profile.idle)
    if profile.clock is None:
        return profiled
    return _fit_to_clock(profiled, profile.clock, profile.device, untypical_size(profile) or 1.0)


def _fit_to_clock(profiled: Account, clock: Clock, device: Device, batch_size: float) -> Account:
    """Hands out the clock's step, first to the surest parts. None gets more than it was seen to take.

    `batch_size` is the window's mean batch as a multiple of the clock's. Work is taken to follow it.
    """
    parts: dict[str, float] = asdict(profiled)
    parts["start_up_ms"] = 0.0
    for name in (*_GPU_WORK, "copy_ms"):
        parts[name] /= batch_size
    clocked = []
    if clock.data_wait_ms is not None:
        parts["data_wait_ms"] = clock.data_wait_ms
        clocked.append("data_wait_ms")
    if clock.preparation_ms is not None:
        parts["preparation_ms"] = min(parts["preparation_ms"], clock.preparation_ms)
        wait_ms = clock.preparation_ms - parts["preparation_ms"]
        parts["preparation_wait_ms"] = max(wait_ms - parts["copy_ms"], 0.0)  # that code may make the copy
        clocked.append("preparation_wait_ms")
    # Recording does not slow kernels. On a CPU it slows everything that the clock did not time.
    turns = [clocked, list(_GPU_WORK), ["copy_ms", "communication_ms"]] if device == "cuda" else [clocked]
    turns.append([name for name in parts if not any(name in turn for turn in turns)])
    left_ms = clock.wall_ms
    for turn in turns:
        wanted_ms = sum(parts[name] for name in turn)
        if wanted_ms > left_ms:
            parts |= {name: parts[name] * left_ms / wanted_ms for name in turn}
        left_ms = max(left_ms - wanted_ms, 0.0)
    if clock.preparation_ms is not None:  # it times the user's code, and not the trainer's move of the batch
        moving_ms = min(max(profiled.preparation_wait_ms - parts["preparation_wait_ms"], 0.0), left_ms)
        parts["preparation_wait_ms"] += moving_ms
        left_ms -= moving_ms
    parts["unexplained_ms"] = left_ms
    return Account(**parts)


def _from_sums(totals: Totals, device: Device, idle: tuple[IdleRow, ...]) -> Account:
    """For a profile that release 0.1.0 or 0.2.0 saved. Overlap is shared among the phases by their sums."""
    if device == "cuda" and totals.cuda:
        phases, wall_ms, waits = totals.cuda, totals.wall_ms, _gpu_waits(totals, totals.cuda, idle)
    else:
        phases, wall_ms = totals.cpu, totals.cpu.total_ms if totals.cuda else totals.wall_ms
        fetching_ms = min(totals.data_wait_ms or 0.0, phases.data_ms)
        waits = {
            "data_wait_ms": fetching_ms,
            "preparation_wait_ms": phases.data_ms - fetching_ms,
            "communication_ms": phases.communication_ms,
        }
    waits = _at_most(waits, wall_ms)
    work = {name: getattr(phases, name) for name in ("forward_ms", "backward_ms", "optimizer_ms", "other_ms")}
    work = _at_most(work, wall_ms - sum(waits.values()))
    work["other_ms"] += max(wall_ms - sum(waits.values()) - sum(work.values()), 0.0)
    return Account(**waits, **work)


def _gpu_waits(totals: Totals, kernels: Breakdown, idle: tuple[IdleRow, ...]) -> dict[str, float]:
    waits: dict[str, float] = defaultdict(float, copy_ms=kernels.data_ms)
    for row in idle:
        waits[PART_OF_CAUSE[row.cause]] += row.ms
    if not idle and (by_phase := totals.gpu_idle):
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
