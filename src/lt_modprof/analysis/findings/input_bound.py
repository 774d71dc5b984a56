"""The step waits for its batch."""

from collections.abc import Iterator

from lt_modprof.schema import Finding, ProfileData
from lt_modprof.trace.names import WORKER_BATCH, WORKER_ITEMS

MIN_SHARE = 0.1
MIN_MS = 1.0


def find(profile: ProfileData) -> Iterator[Finding]:
    waited = profile.data_wait_ms or 0.0
    cost = waited
    if profile.totals.gpu_idle:  # a wait costs nothing while the GPU still has work queued
        busy = profile.totals.wall_ms - profile.totals.gpu_idle.total_ms
        cost = min(waited, profile.wall_ms - busy if profile.clock else profile.totals.gpu_idle.data_ms)
    if cost < max(MIN_SHARE * profile.wall_ms, MIN_MS):
        return
    ranges = sorted((r for r in profile.loader_ranges if r.name != WORKER_BATCH), key=lambda r: -r.ms)
    # Fetching items contains the user's own ranges, and those say more.
    if len(ranges) > 1 and ranges[0].name == WORKER_ITEMS and ranges[1].ms > ranges[0].ms / 2:
        del ranges[0]
    if ranges:
        advice = (
            f"The slowest range in loading is {ranges[0].name}, at {ranges[0].ms:.3g} ms a batch. "
            "Make it cheaper, or raise num_workers."
        )
    else:
        advice = "Raise num_workers, and pass dataloader_workers=True to see where the workers' time goes."
    yield Finding(
        code="input-bound",
        op=ranges[0].name if ranges else None,
        cost_ms=cost,
        message=f"Each step waits {waited:.3g} ms of its {profile.wall_ms:.3g} ms for data. {advice}",
    )
