"""Estimates that a few changes or outliers leave as they are."""

import numpy as np

from lt_modprof.regression.ancova import Array

DEVIATIONS_PER_MEDIAN = 1.4826  # of the distances in a normal distribution
# The noise within runs and that of the typical row are well known, and count as this many differences,
FLOOR_FREEDOM = 24
_NOISIER_ROW = 2.5  # unless a row has so many times their variance
_JUMP_DEVIATIONS = 3.5
_ENOUGH_DIFFERENCES = 4  # for their median to outvote a run that went up and came down again


def median_of(values: Array, used: Array) -> Array:
    """Over the last axis. 0 where nothing is used."""
    if not values.shape[-1]:
        return np.zeros(values.shape[:-1])
    ordered = np.sort(np.where(used, values, np.inf), axis=-1)
    count = used.sum(axis=-1, keepdims=True)
    low, high = (np.take_along_axis(ordered, place, axis=-1) for place in ((count - 1) // 2, count // 2))
    return np.asarray(np.where(count > 0, (low + high) / 2, 0)[..., 0])


def variance_factors(logs: Array, variance: Array, used: Array) -> tuple[Array, Array]:
    """By row: how much more runs vary than `variance` says, and from how many differences that is known.

    Neighbouring runs are compared, so that a lasting change spoils only one difference.
    """
    distances = abs(np.diff(logs)) / np.sqrt(variance[:, 1:] + variance[:, :-1])
    pairs = used[:, 1:] & used[:, :-1]
    rough = DEVIATIONS_PER_MEDIAN * median_of(distances, pairs)
    counts = pairs.sum(axis=1)
    # Several rows can outvote one that changed, and so can several differences.
    is_shared = (counts > 0).sum() >= _ENOUGH_DIFFERENCES
    typical = max(float(np.median(rough[counts > 0])), 1.0) if is_shared else 1.0
    rough = np.where(counts > _ENOUGH_DIFFERENCES, np.maximum(rough, typical), typical)
    calm = pairs & (distances <= _JUMP_DEVIATIONS * rough[:, None])
    squares, counts = (calm * distances**2).sum(axis=1), calm.sum(axis=1)
    own = squares / np.maximum(counts, 1)
    mixed = (squares + FLOOR_FREEDOM * typical**2) / (counts + FLOOR_FREEDOM)
    return np.maximum(np.where(own > _NOISIER_ROW * typical**2, own, mixed), 1.0), counts
