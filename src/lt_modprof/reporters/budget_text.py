"""The run's budget in words."""

from collections import defaultdict
from typing import NamedTuple

from lt_modprof.profiles.schema import BudgetKind, ProfileData, Stage
from lt_modprof.reporters.terminal import WIDTH, clipped, printable

_LINES = 3
_NAME_LENGTH = 32
_MIN_SHARE = 0.01
_STEPS: dict[Stage, str] = {
    "train": "training steps",
    "validate": "validation steps",
    "test": "test steps",
    "predict": "prediction steps",
}
_LABELS: dict[BudgetKind, str] = {
    "data": "data wait",
    "checkpoint": "checkpoints",
    "start_up": "start-up",
    "profiler": "profiling",
}


class BudgetPart(NamedTuple):
    kind: BudgetKind
    label: str
    seconds: float


def budget_parts(profile: ProfileData) -> list[BudgetPart]:
    """The steps first, and then the others by size."""
    labels = _LABELS | {"train": _STEPS[profile.budget_stage]}
    seconds: dict[tuple[BudgetKind, str], float] = defaultdict(float)
    for row in profile.budget:
        seconds[row.kind, printable(row.name) or labels.get(row.kind, row.kind)] += row.seconds
    parts = [BudgetPart(kind, label, value) for (kind, label), value in seconds.items() if value > 0]
    return sorted(parts, key=lambda part: (part.kind != "train", -part.seconds, part.label))


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 600:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.{2 if seconds < 1 else 1}f} s"


def budget_lines(profile: ProfileData) -> str:
    """As many of the largest parts as three lines hold, and the sum of the others."""
    parts = budget_parts(profile)
    total = sum(part.seconds for part in parts)
    if not parts:
        return ""
    named = [part for part in parts if part.kind == "train" or part.seconds >= _MIN_SHARE * total]
    while True:
        sizes = [(clipped(part.label, _NAME_LENGTH), part.seconds) for part in named]
        if len(named) < len(parts):
            sizes.append(("the rest", sum(part.seconds for part in parts if part not in named)))
        lines = [f"The run took {duration(total)}:"]
        for index, (label, seconds) in enumerate(sizes, 1):
            item = f"{label} {duration(seconds)} ({seconds / total:.0%}){',' if index < len(sizes) else '.'}"
            if len(lines[-1]) + len(item) < WIDTH:
                lines[-1] += f" {item}"
            else:
                lines.append(item)
        if len(lines) <= _LINES:
            return "\n".join(lines)
        named.pop()
