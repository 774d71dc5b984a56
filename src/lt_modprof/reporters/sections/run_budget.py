"""Where the run's wall time went."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.profiles.schema import BudgetKind, ProfileData, Stage
from lt_modprof.reporters.sections.blocks import ReportBlock
from lt_modprof.reporters.sections.values import clipped, duration, printable

_NAME_LENGTH = 32
_REST = "rest"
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


class BudgetPart(Struct, frozen=True):
    kind: str
    label: str
    seconds: float
    duration: str
    share: float


class RunBudget(ReportBlock, frozen=True):
    duration: str
    parts: tuple[BudgetPart, ...]  # the steps, the others by size, and the rest
    part: str = ""  # of the run, if it does not cover all

    def phrases(self) -> list[str]:
        """Joined by spaces, they are one sentence."""
        phrases = [f"The {self.part or 'run'} took {self.duration}:"]
        for part in self.parts:
            end = "." if part is self.parts[-1] else ","
            phrases.append(f"{clipped(part.label, _NAME_LENGTH)} {part.duration} ({part.share:.0%}){end}")
        return phrases

    def shorter(self) -> "RunBudget":
        """The smallest part joins the rest."""
        named = [part for part in self.parts if part.kind != _REST]
        return replace(_naming(named[:-1], self.parts), part=self.part)


def run_budget(profile: ProfileData, min_share: float) -> RunBudget | None:
    labels = _LABELS | {"train": _STEPS[profile.budget_stage]}
    by_label: dict[tuple[BudgetKind, str], float] = defaultdict(float)
    for row in profile.budget:
        by_label[row.kind, printable(row.name) or labels.get(row.kind, row.kind)] += row.seconds
    spent = {key: seconds for key, seconds in by_label.items() if seconds > 0}
    if not spent:
        return None
    total = sum(spent.values())
    parts = [_part(kind, label, seconds, total) for (kind, label), seconds in spent.items()]
    parts.sort(key=lambda part: (part.kind != "train", -part.seconds, part.label))
    named = [part for part in parts if part.kind == "train" or part.seconds >= min_share * total]
    budget = _naming(named, parts)
    if not profile.budget_is_resumed:
        return budget
    covered = f"{profile.budget_steps:,} steps" if profile.budget_steps > 1 else "part"
    return replace(budget, part=f"{covered} since the resume")


def _naming(named: Sequence[BudgetPart], parts: Sequence[BudgetPart]) -> RunBudget:
    total = sum(part.seconds for part in parts)
    shown = list(named)
    if rest := [part.seconds for part in parts if part not in named]:
        shown.append(_part(_REST, "the rest", sum(rest), total))
    return RunBudget(duration(total), tuple(shown))


def _part(kind: str, label: str, seconds: float, total: float) -> BudgetPart:
    return BudgetPart(kind, label, seconds, duration(seconds), seconds / total)
