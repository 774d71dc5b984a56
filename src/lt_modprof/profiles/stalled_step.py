"""A hang inside one rank's window, which would pass for a part of every step in the window's means."""

from collections import defaultdict

from lt_modprof.profiles.schema import ProfileData

MIN_RATIO = 3.0
MIN_MS = 50.0


def stalled_step(profile: ProfileData) -> int | None:
    """Its place in the window. A wait in a collective is another rank's doing, so it does not count."""
    rows = profile.step_rows
    if len(rows) < 2:
        return None
    work = [row.wall_ms - row.phases.communication_ms for row in rows]
    usual_ms, longest_ms = sorted(work)[-2:]
    place = work.index(longest_ms)
    sizes = [row.batch.elements for row in rows if row.batch and row.batch.elements]
    if len(sizes) == len(rows):  # a larger batch may take longer by the square
        size = sizes.pop(place)
        usual_ms *= max(size / max(sizes), 1) ** 2
    return place if longest_ms > max(MIN_RATIO * usual_ms, usual_ms + MIN_MS) else None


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
