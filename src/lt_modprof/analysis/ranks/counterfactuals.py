"""What the job would gain without each possible straggler.

A rank's own time is a cycle's length less its waits, and the cycle lasts as long as the longest own time.
We split own time into causes, take one out, and see how much shorter the longest becomes.
"""

from collections.abc import Iterator
from math import log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lt_modprof.analysis.ranks.common_cycles import CommonCycles, Table
from lt_modprof.profiles.late_rank import Straggler, StragglerCause

MIN_SHARE = 0.05  # of a step
_MIN_UNEXPLAINED_SHARE = 0.075  # with neither a fixed rank nor a cause, it looks much like noise
_ONE_OFFS = 2  # so many cycles may hold a checkpoint, a compilation or a hang, which is no straggler
_CERTAINTY = 2.0  # standard errors, beyond what the latest of so many ranks shows by chance
_STEEPEST = 2.0  # attention's time grows with the square of the length
_WEIGHT_BETWEEN_RANKS = 0.01
_FIXED_PART, _MOST_OF_IT, _NEARLY_ALL = 0.6, 0.75, 0.9


class _Gain(NamedTuple):
    cause: StragglerCause
    ms: float  # in each cycle
    late: list[int]  # rows of the tables, the latest first. Empty if it rotates


def costliest(cycles: CommonCycles) -> Straggler | None:
    gains = {gain.cause: gain for gain in _gains(cycles)}
    best = max(gains.values(), key=lambda gain: gain.ms)
    # A collection in the middle of a fetch counts as both.
    if best.cause == "loading" and gains["garbage_collection"].ms > _MOST_OF_IT * best.ms:
        best = gains["garbage_collection"]
    cycle_ms = float(_usual_mean(cycles.wall))
    is_unexplained = best.cause == "slower" and not best.late
    if not best.ms > (_MIN_UNEXPLAINED_SHARE if is_unexplained else MIN_SHARE) * cycle_ms:
        return None
    steps_per_cycle = cycles.steps / len(cycles.wall)
    late = [cycles.ranks[row] for row in best.late]
    return Straggler(
        rank=late[0] if late else None,
        cause=best.cause,
        cost_ms=best.ms / steps_per_cycle,
        other_ranks=tuple(sorted(late[1:])),
        step_ms=cycle_ms / steps_per_cycle,
        steps=cycles.span,
        missing_ranks=cycles.missing_ranks,
        knows_batches=bool(np.isfinite(cycles.elements).any()),
    )


def _gains(cycles: CommonCycles) -> Iterator[_Gain]:
    """One for each cause: of some fixed ranks if they stand out, and else of whichever is late."""
    waited = cycles.waits.sum(axis=0)
    own = cycles.wall - waited
    longest = own.max(axis=0)
    computing = own - cycles.loading - cycles.collection
    # By a rank's own clock its times are less noisy, but do not line up with the other ranks'.
    sizes = _time_of_sizes(cycles.elements, computing + cycles.walls - cycles.wall)
    rest = computing - sizes
    # Each cause's time, and how much of it would go if the cause were removed on all ranks.
    causes: dict[StragglerCause, tuple[Table, Table]] = {
        "loading": (cycles.loading, np.maximum(cycles.loading - _typical(cycles.loading), 0)),
        "garbage_collection": (
            cycles.collection,
            np.maximum(cycles.collection - _typical(cycles.collection), 0),
        ),
        "larger_batches": (sizes, sizes - sizes.mean(axis=0)),
        "slower": (rest, _beyond_noise(rest)),
    }
    # Where ranks meet several times in a cycle, another may be last each time. Then even the latest waits.
    imbalance = float(_usual_mean(longest - own.mean(axis=0)))
    in_turns = float(_usual_mean(waited.min(axis=0) - cycles.waits.min(axis=1).sum(axis=0)))
    for cause, (times, excess) in causes.items():
        rotating = float(_usual_mean(longest - (own - excess).max(axis=0)))
        if rotating > 0 and imbalance > 0:
            rotating += in_turns * min(rotating / imbalance, 1.0)
        late = _standing_out(times, excess)
        fixed = float(_usual_mean(longest - _like_the_others(own, times, late).max(axis=0))) if late else 0.0
        yield (
            _Gain(cause, fixed, late)
            if late and fixed > _FIXED_PART * rotating
            else _Gain(cause, rotating, [])
        )


def _typical(table: Table) -> Table:
    """Over the ranks. The lower median, since one of two ranks may be late, or one of two nodes."""
    middle = (len(table) - 1) // 2
    return np.asarray(np.sort(table, axis=0)[middle])


def _usual_mean(table: NDArray[np.float32]) -> NDArray[np.float32]:
    """Over the cycles, with the few highest and lowest brought in to the next."""
    ordered = np.sort(table, axis=-1)
    ordered[..., -_ONE_OFFS:] = ordered[..., -_ONE_OFFS - 1, None]
    ordered[..., :_ONE_OFFS] = ordered[..., _ONE_OFFS, None]
    return np.asarray(ordered.mean(axis=-1))


def _time_of_sizes(elements: Table, computing: Table) -> Table:
    """The time that a batch's size explains.

    A rank's own variation tells the time for each element best. Only where there is next to none do we go
    by the differences between ranks, which a slower rank could cause too.
    """
    is_known = np.isfinite(elements)
    if not is_known.any(axis=1).all():
        return np.zeros_like(computing)
    usual = np.where(is_known, elements, 0).sum(axis=1, keepdims=True) / is_known.sum(axis=1, keepdims=True)
    sizes = np.where(is_known, elements, usual) / max(usual.mean(), 1.0)
    size_excess = sizes - sizes.mean()
    usual_ms = max(float(np.median(computing)), 0.0)
    limit = _STEEPEST * usual_ms
    weighted = size_excess - (1 - _WEIGHT_BETWEEN_RANKS) * size_excess.mean(axis=1, keepdims=True)
    spread = float((weighted * size_excess).sum())
    if spread <= 0:
        return np.zeros_like(computing)
    # One long stall in a cycle with a large batch would set the slope.
    reach = 2 * limit * float(np.abs(size_excess).max())
    slope = float((weighted * np.clip(computing - usual_ms, -reach, reach)).sum()) / spread
    return np.asarray(min(max(slope, 0.0), limit) * sizes, np.float32)


def _beyond_noise(times: Table) -> Table:
    """A rank's excess in those cycles in which the noise of so many ranks does not reach that far.

    The noise is judged by the lower values, which no straggler touches, and given an exponential tail.
    """
    ranks = len(times)
    low, high = 0.1, min(0.75, 1 - 1.3 / ranks)
    ordered = np.sort(times, axis=None)
    spread = ordered[int(high * times.size)] - ordered[int(low * times.size)]
    reach = spread / log((1 - low) / (1 - high)) * (log(ranks) + 1)
    excess = times - _typical(times)
    return np.where(excess > reach, excess, np.float32(0))


def _standing_out(times: Table, removable: Table) -> list[int]:
    """The ranks that take longer than chance allows, and at least half as much longer as the latest."""
    ranks, cycles = times.shape
    excess = _usual_mean(times - _typical(times))
    excess = excess - _typical(excess)
    is_late = excess > excess.max() / 2
    if not is_late.any():
        return []
    late = sorted(np.flatnonzero(is_late).tolist(), key=lambda row: -excess[row])
    # A few stalls prove little. But if no other rank had any, it has not been seen to rotate.
    stalls = np.maximum(removable, 0)
    if _usual_mean(stalls[late[0]]) > _NEARLY_ALL * _usual_mean(stalls.sum(axis=0)):
        return late
    # By its own variation, or by that which it would have if lateness were dealt to the ranks at random.
    lead = times[late[0]] - times[~is_late].mean(axis=0)
    at_random = sqrt(float(times.var(axis=0).mean())) * ranks / (ranks - 1)
    error = min(float(lead.std(ddof=1)), at_random) / sqrt(cycles)
    return late if _usual_mean(lead) > (sqrt(2 * log(ranks)) + _CERTAINTY) * error else []


def _like_the_others(own: Table, times: Table, late: list[int]) -> Table:
    """Own times, if the late ranks' times for one cause were spread as the other ranks' are."""
    cycles = times.shape[1]
    others = np.sort(np.delete(times, late, axis=0), axis=None)
    quantiles = others[((np.arange(cycles) + 0.5) / cycles * len(others)).astype(int)]
    mended = own.copy()
    mended[late] += quantiles[times[late].argsort(axis=1).argsort(axis=1)] - times[late]
    return mended
