"""A hang inside one rank's window, which would pass for a part of every step in the window's means."""

from collections import defaultdict

from lt_modprof.profiles.long_step import long_step
from lt_modprof.profiles.schema import ProfileData


def stalled_step(profile: ProfileData) -> int | None:
    """Its place in the window. A wait in a collective is another rank's doing, so it does not count."""
    return long_step(profile, [row.wall_ms - row.phases.communication_ms for row in profile.step_rows])


def stalled_work_ms(profile: ProfileData) -> float | None:
    """What a stall adds to the mean of forward, backward and optimizer together. None without a stall."""
    place = stalled_step(profile)
    if place is None:
        return None
    phases = [row.phases for row in profile.step_rows]
    work = [each.forward_ms + each.backward_ms + each.optimizer_ms for each in phases]
    stalled_ms = work.pop(place)
    return profile.step_rows[place].weight * max(stalled_ms - max(work), 0.0)


def usual_self_by_group(profile: ProfileData) -> dict[str, float]:
    """Each folded module's mean self time, without a stalled step."""
    place = stalled_step(profile)
    weight = 0.0 if place is None else profile.step_rows[place].weight
    times: dict[str, float] = defaultdict(float)
    for row in profile.modules:
        ms = row.times.self_ms
        if place is not None and weight < 1 and row.forward_by_step_ms:
            stalled_ms = row.forward_by_step_ms[place] + row.backward_by_step_ms[place]
            ms = (ms - weight * stalled_ms) / (1 - weight)
        times[row.group] += ms * row.rank_share
    return dict(times)
