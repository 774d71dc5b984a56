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
        places[groups.get(sync.module), sync.phase, sync.op, sync.source].append(sync)
    for (module, phase, op, source), syncs in places.items():
        count, blocked = sum(sync.count for sync in syncs), sum(sync.blocked_ms for sync in syncs)
        if module is None and blocked < MIN_SHARE_OUTSIDE_MODULES * profile.totals.wall_ms:
            continue
        place = f"the {phase} phase" if module is None else f"{label(module)} ({phase})"
        yield Finding(
            code="host-sync",
            module=module,
            op=op,
            count=count,
            cost_ms=blocked,
            message=f"{op} in {place}{f' at {source}' if source else ''} makes the host wait for the GPU "
            f"{count:.3g}x a step, {blocked:.3g} ms in all. {_advice(op)}",
        )


def _advice(op: str) -> str:
    if op in ("aten::to", "aten::copy_", "aten::_to_copy"):
        return "Copy from pinned memory with non_blocking=True, or make the tensor on the GPU."
    if op in ("aten::nonzero", "aten::index", "aten::masked_select", "aten::index_put_"):
        return "The result's size depends on the data: use torch.where or multiply by the mask."
    if op.endswith("Synchronize"):
        return "Remove the explicit wait, or let a stream wait for an event instead."
    return "Keep the value in a tensor, and read it only when you log."
