"""The host waits for the GPU, and cannot queue work meanwhile."""

from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.schema import Finding, Phase, ProfileData, Sync, label

# Every loop moves a batch and logs a loss, so a wait outside the model must cost something to be named.
MIN_SHARE_OUTSIDE_MODULES = 0.02


def find(profile: ProfileData) -> Iterator[Finding]:
    groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}
    places: dict[tuple[str | None, Phase, str, str | None], list[Sync]] = defaultdict(list)
    for sync in profile.syncs:
        if not sync.in_library:
            places[groups.get(sync.module), sync.phase, sync.op, sync.source].append(sync)
    for (module, phase, op, source), syncs in places.items():
        count, blocked = sum(sync.count for sync in syncs), sum(sync.blocked_ms for sync in syncs)
        if module is None and blocked < MIN_SHARE_OUTSIDE_MODULES * profile.totals.wall_ms:
            continue
        cost = _idle_caused(profile, syncs)
        place = f"the {phase} phase" if module is None else f"{label(module)} ({phase})"
        yield Finding(
            code="host-sync",
            module=module,
            op=op,
            count=count,
            cost_ms=cost,
            message=f"{op} in {place}{f' at {source}' if source else ''} makes the host wait for the GPU "
            f"{count:.3g}x a step, {blocked:.3g} ms in all, which leaves the GPU idle for {cost:.3g} ms. "
            f"{_advice(op)}",
        )


def _idle_caused(profile: ProfileData, syncs: list[Sync]) -> float:
    """Waiting for a busy GPU costs nothing. Only the idle time that follows does."""
    idle = profile.totals.gpu_idle.total_ms if profile.totals.gpu_idle else 0.0
    caused = min(sum(sync.blocked_ms if sync.idle_ms is None else sync.idle_ms for sync in syncs), idle)
    # Recording slows the host. What the unprofiled steps do not show is our doing.
    stretch = min(max(profile.totals.wall_ms - profile.wall_ms, 0.0), idle)
    return caused * (1 - stretch / idle) if idle else 0.0


def _advice(op: str) -> str:
    if op in ("aten::to", "aten::copy_", "aten::_to_copy"):
        return "Copy from pinned memory with non_blocking=True, or make the tensor on the GPU."
    if op in ("aten::nonzero", "aten::index", "aten::masked_select", "aten::index_put_"):
        return "The result's size depends on the data: use torch.where or multiply by the mask."
    if "Free" in op:
        return "Remove torch.cuda.empty_cache(). If there is none, the allocator is short of memory."
    if op.endswith("Synchronize"):
        return "Remove the explicit wait, or let a stream wait for an event instead."
    return "Keep the value in a tensor, and read it only when you log."
