"""How evenly the work is shared among ranks that hold different parts of the model."""

from statistics import fmean
from typing import NamedTuple

from lt_modprof.profiles.schema import ProfileData, RankRow

_MAX_COMMON_SHARE = 0.25  # of each rank's forward and backward, in modules that all ranks have


class Imbalance(NamedTuple):
    """In ms of forward, backward and optimizer, without stalls."""

    slowest: RankRow
    slowest_ms: float
    quickest: RankRow
    quickest_ms: float
    mean_ms: float


def stage_imbalance(profile: ProfileData) -> Imbalance | None:
    """None unless the merged ranks are a pipeline's stages, by torch's word or by their modules."""
    if not profile.ranks or (len(profile.run.pipeline_stages) < 2 and not _has_different_parts(profile)):
        return None
    slowest, quickest = max(profile.ranks, key=_work_ms), min(profile.ranks, key=_work_ms)
    mean_ms = fmean(map(_work_ms, profile.ranks))
    return Imbalance(slowest, _work_ms(slowest), quickest, _work_ms(quickest), mean_ms) if mean_ms else None


def _has_different_parts(profile: ProfileData) -> bool:
    """Replicas are no stages, however slow a module is that only some of them run beside the model."""
    own_ms = sum(row.mean_rank_ms for row in profile.modules if row.rank_share < 1)
    common_ms = sum(row.mean_rank_ms for row in profile.modules) - own_ms
    phases = [row.totals.cuda or row.totals.cpu for row in profile.ranks]
    least_ms = min(each.forward_ms + each.backward_ms for each in phases)
    return own_ms > common_ms and common_ms < _MAX_COMMON_SHARE * least_ms


def _work_ms(row: RankRow) -> float:
    phases = row.totals.cuda or row.totals.cpu
    return phases.forward_ms + phases.backward_ms + phases.optimizer_ms - (row.stalled_work_ms or 0.0)
