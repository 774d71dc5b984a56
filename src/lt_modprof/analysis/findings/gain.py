"""What a fix would save in unprofiled steps, from its replays and the step clock."""

from collections.abc import Iterator
from itertools import pairwise

from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.step.account import data_wait_ms
from lt_modprof.analysis.step.coverage import untypical_size
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, Phase, ProfileData, WhatIf

Cause = tuple[WhatIf, Fix]

MIN_INPUT_SHARE = 0.1
_NOISE = 0.01  # of a step's time


def gains(
    profile: ProfileData, code: str, min_share: float = 0.0, up_to: bool = True
) -> Iterator[tuple[WhatIf, float]]:
    """A rule's causes whose fix saves at least that share of the step, each with the ms that it saves."""
    for what_if in profile.what_ifs or ():
        if what_if.code == code:
            gain = 0.0 if _waits_for_workers(profile) else saved_ms(profile, what_if, up_to)
            if gain >= min_share * profile.wall_ms and (gain or not min_share):
                yield what_if, gain


def saved_ms(profile: ProfileData, what_if: WhatIf, up_to: bool = False) -> float:
    """The replay's gain, and at most what the account leaves room for: its waits, and the fix's kernels."""
    account = profile.account
    if account is None:
        return 0.0
    kernel_ms = what_if.spent_ms if what_if.kernel_ms is None else what_if.kernel_ms
    room_ms = account.spare_ms + kernel_ms / (untypical_size(profile) or 1.0)
    return round(min(_replayed_ms(profile, what_if, up_to), room_ms, account.wall_ms), 6)


def _replayed_ms(profile: ProfileData, what_if: WhatIf, up_to: bool) -> float:
    """Recording slows the host. The replay to go by is the one whose step is as long as the clock's."""
    replays = [(b, max(b - a, 0.0)) for b, a in zip(what_if.before_ms, what_if.after_ms, strict=False)]
    if not replays or not replays[0][0]:
        return 0.0
    (before, gain), true_ms = replays[0], profile.wall_ms
    if profile.clock is None:  # the replay's own error must not make a gain longer than the step
        return gain * min(true_ms / before, 1.0)
    if untypical_size(profile):  # the clock's steps differ for another reason
        return gain * true_ms / before
    target = min(true_ms, before)
    if len(replays) == 1:  # another tool's trace was not replayed for a clock
        return max(gain - (before - target), 0.0)
    if before > target * (1 + _NOISE):
        return _interpolate(replays, target)
    # Where the GPU sets the pace, the clock fits several.
    if up_to:
        return max([gain, *(each for ms, each in replays[:-1] if ms >= before * (1 - _NOISE))])
    return min(gain, _interpolate(replays, target)) if before > target else gain


def _interpolate(replays: list[tuple[float, float]], step_ms: float) -> float:
    for (longer, gain), (shorter, next_gain) in pairwise(replays):
        if shorter <= step_ms < longer:
            return gain + (next_gain - gain) * (longer - step_ms) / (longer - shorter)
    shortest, gain = replays[-1]
    return gain * step_ms / shortest if shortest else 0.0


def _waits_for_workers(profile: ProfileData) -> bool:
    """Then the loader sets the pace, and a quicker step would only wait longer for it."""
    if not profile.batches_from_workers:
        return False
    waited_ms = data_wait_ms(profile) or 0.0
    fetching_ms = waited_ms if profile.clock else profile.totals.data_wait_ms or 0.0
    # With next to no wait, the GPU's work hides the fetch.
    return fetching_ms >= MIN_INPUT_SHARE * profile.wall_ms and waited_ms > _NOISE * profile.wall_ms


def finding(what_if: WhatIf, gain_ms: float, message: str, up_to: bool = True) -> Finding:
    return Finding(
        code=what_if.code,
        module=what_if.module,
        op=what_if.op,
        count=what_if.count,
        cost_ms=gain_ms,
        up_to=up_to,
        message=message,
    )


def host_time(profile: ProfileData, code: str) -> str:
    """What a cause takes the host, in words. That explains a gain beyond the GPU's mean wait for it."""
    causes = [each for each in profile.what_ifs or () if each.code == code]
    if not causes:
        return ""
    rank = f" on rank {causes[0].rank}" if profile.ranks and causes[0].rank is not None else ""
    return (
        f"takes the host {figure(causes[0].spent_ms)} ms a profiled step{rank}, so it falls behind the GPU."
    )


def place(profile: ProfileData, module: str | None, phase: Phase | None) -> str:
    if module is not None:
        return f"{profile.label(module)} ({phase})"
    return "code outside the model" if phase in ("other", None) else f"the {phase} phase"
