"""The account of a step, which the headline, the page, the metrics and the findings all go by.

A trace gives that of the profiled step. Recording slows the host, so here it is fitted to the step clock.
"""

from msgspec.structs import asdict

from lt_modprof.analysis.step.coverage import untypical_size
from lt_modprof.profiles.schema import Account, Clock, Device, ProfileData, Totals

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


def profiled_account(totals: Totals, device: Device) -> Account:
    account = totals.cuda_account if device == "cuda" else totals.cpu_account
    assert account is not None, "the analysis and `upgrade` give one to each device that was recorded"
    return account


def _as_far_as_known(profile: ProfileData) -> Account:
    profiled = profiled_account(profile.totals, profile.device)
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
