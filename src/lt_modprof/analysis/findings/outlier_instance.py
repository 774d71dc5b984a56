"""One of several equal blocks is much slower than the rest."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from lt_modprof.schema import Finding, ModuleRow, ProfileData

MIN_BLOCKS = 3
MIN_RATIO = 1.5
MIN_SHARE = 0.03


def find(profile: ProfileData) -> Iterator[Finding]:
    siblings: dict[tuple[str | None, str], list[ModuleRow]] = defaultdict(list)
    for row in profile.modules:
        # Without parameters, "equal" says nothing about size: two ReLUs may see very different inputs.
        if row.parameters:
            siblings[row.parent, row.group].append(row)
    sets = [rows for rows in siblings.values() if len(rows) >= MIN_BLOCKS]
    by_step = _subtree_times(profile) if sets else {}
    for rows in sets:
        # Judging a block by its best step keeps one hiccup from making it an outlier.
        slowest = max(rows, key=lambda row: min(by_step[row.name]) / _calls(row))
        usual = median(median(by_step[r.name]) / _calls(r) for r in rows if r is not slowest) * _calls(
            slowest
        )
        best, typical = min(by_step[slowest.name]), median(by_step[slowest.name])
        if best > MIN_RATIO * usual and best - usual > MIN_SHARE * profile.phases.total_ms:
            yield Finding(
                code="outlier-instance",
                module=slowest.name,
                count=len(rows),
                cost_ms=typical - usual,
                message=f"{slowest.name} takes {typical:.3g} ms a step, and the {len(rows) - 1} blocks equal "
                f"to it take {usual:.3g} ms. Compare their operators and input shapes with "
                "record_shapes=True and `lt-modprof report --module`.",
            )


def _calls(row: ModuleRow) -> float:
    return row.calls or 1.0  # a block may be a mere container


def _subtree_times(profile: ProfileData) -> dict[str | None, list[float]]:
    times: dict[str | None, list[float]] = defaultdict(lambda: [0.0] * profile.steps)
    for row in reversed(profile.modules):
        own = zip(times[row.name], row.forward_by_step_ms, row.backward_by_step_ms, strict=True)
        times[row.name] = [sum(parts) for parts in own]
        times[row.parent] = [a + b for a, b in zip(times[row.parent], times[row.name], strict=True)]
    return times
