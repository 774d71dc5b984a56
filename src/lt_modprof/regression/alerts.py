"""Alert rules, and what each finds in a window."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, get_args

from lt_modprof import options
from lt_modprof.analysis.step.step_quantities import step_quantities
from lt_modprof.profiles.folding import matches, select
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import ProfileData, Times
from lt_modprof.regression.changes import CLOCKED, STEP_QUANTITIES, Change, Key, ModulePhase, StepQuantity
from lt_modprof.regression.evidence import MOST_LOOKS, Evidence
from lt_modprof.regression.judge import Judgement

NEAR_LIMIT = 0.75  # of `increase_pct`, from which on a suspect is worth a confirming window
FAR_BELOW = 0.5  # and under which its slowdown is over


@dataclass(frozen=True)
class AlertEvent:
    """What an alert's function is called with. `module` is None for a quantity of the whole step."""

    message: str
    module: str | None
    quantity: str  # the module's phase, or the step quantity
    value_ms: float
    baseline_ms: float | None  # None for an absolute limit
    increase_pct: float | None  # None for that too, and for new time
    epoch: int | None
    step: int | None  # at which the trackers get the alert, and the window's metrics


@dataclass(frozen=True)
class Alert:
    """A rule that is checked against every window (docs/alerts.md).

    Args:
        module: A module's name or a glob. Its time includes its children's.
        step: Instead of `module`, a quantity of the whole step, such as "wall" or "data_wait".
        above_ms: Fire when the time per step is above this.
        increase_pct: Fire when the time is above the baseline by more than this, in several windows.
        phase: For a module: "forward", "backward" or "all".
        action: "warn", "stop" (training, on all ranks), or a function that rank 0 calls with the event.
    """

    module: str | None = None
    _: KW_ONLY
    step: StepQuantity | None = None
    above_ms: float | None = None
    increase_pct: float | None = None
    phase: ModulePhase = "all"
    action: Literal["warn", "stop"] | Callable[[AlertEvent], Any] = "warn"

    def __post_init__(self) -> None:
        if (self.module is None) == (self.step is None):
            raise ValueError("an Alert needs either module (a name or glob) or step (a quantity)")
        if self.module is not None and not isinstance(self.module, str):
            raise TypeError(f"module must be a name or glob, not {self.module!r}")
        if self.step is not None and self.step not in STEP_QUANTITIES:
            raise ValueError(f"step must be one of {', '.join(STEP_QUANTITIES)}, not {self.step!r}")
        if (self.above_ms is None) == (self.increase_pct is None):
            raise ValueError("an Alert needs either above_ms or increase_pct")
        limit = "increase_pct" if self.above_ms is None else "above_ms"
        options.amount(limit, getattr(self, limit))
        if self.phase not in get_args(ModulePhase):
            raise ValueError(f"phase must be 'forward', 'backward' or 'all', not {self.phase!r}")
        if self.step is not None and self.phase != "all":
            raise ValueError(f"phase is for modules; for the whole step use step={self.phase!r}")
        if self.action not in ("warn", "stop") and not callable(self.action):
            raise ValueError(f"action must be 'warn', 'stop' or a function, not {self.action!r}")


def as_rules(alerts: object) -> tuple[Alert, ...]:
    """Mappings are taken too, as configuration files give them."""
    items: list[Any] = (
        list(alerts) if isinstance(alerts, Iterable) and not isinstance(alerts, Mapping) else [alerts]
    )
    if not all(isinstance(item, Alert | Mapping) for item in items):
        raise TypeError(f"alerts must be a list of Alert, not {alerts!r}")
    return tuple(item if isinstance(item, Alert) else Alert(**item) for item in items)


def check(rule: Alert, profile: ProfileData, judgement: Judgement | None) -> list[AlertEvent]:
    """What fires the rule, the worst first."""
    if rule.above_ms is not None:
        over = sorted(_above_limit(rule, profile, rule.above_ms), key=lambda change: -change.after_ms)
        limit = f"above the limit of {figure(rule.above_ms, 6)} ms"
        return [
            replace(
                event(profile, c, f"{c.subject} takes {figure(c.after_ms, 4)} ms, {limit}"), baseline_ms=None
            )
            for c in over
        ]
    if judgement is None:
        return []
    return [event(profile, change, str(change)) for change in _firing(rule, judgement)]


def may_fire(rule: Alert, judgement: Judgement) -> bool:
    """Whether a suspect is near enough to the rule's limit to be worth a confirming window."""
    if rule.increase_pct is None or _firing(rule, judgement):
        return False
    evidence = judgement.comparison.evidence
    return any(evidence[key].windows < MOST_LOOKS for key in _above(NEAR_LIMIT, rule, evidence))


def still_slower(rule: Alert, suspects: Mapping[Key, Evidence]) -> set[str | None]:
    """The modules for which an alert would be no news."""
    return {key.module for key in _above(FAR_BELOW, rule, suspects)}


def _firing(rule: Alert, judgement: Judgement) -> list[Change]:
    """The printed figures must be above the limit too, and not through waits for a core."""
    limit_pct, excused_ms = rule.increase_pct or 0, judgement.comparison.conditions.excused_ms
    above = _above(1, rule, judgement.comparison.evidence)

    def over_limit(changes: Iterable[Change]) -> list[Change]:
        return [each for each in changes if each.key in above and each.exceeds(limit_pct, excused_ms)]

    slower = over_limit(judgement.confirmed)
    if rule.module is None:
        return slower
    # A parent is not blamed for a child that the next window may confirm.
    awaited = [each for each in over_limit(judgement.unconfirmed) if each.significant]
    if judgement.comparison.conditions.doubts:  # nor for one whose increase alone is small enough to excuse
        awaited += [each for each in judgement.comparison.changes["unclear"] if each.module is not None]
    culprits = judgement.comparison.tree.culprits
    unexplained = {each.module for each in culprits([*slower, *awaited])}
    return [each for each in culprits(slower) if each.module in unexplained or not each.with_children]


def _above(share: float, rule: Alert, suspects: Mapping[Key, Evidence]) -> set[Key]:
    """Those that the rule covers, if their pooled increase is above this share of its limit."""

    def is_covered(key: Key) -> bool:
        if rule.module is None or key.module is None:
            return rule.module is key.module and rule.step == key.quantity
        return matches(key.module, rule.module) and rule.phase in ("all", key.quantity)

    least_pct = share * (rule.increase_pct or 0)
    return {key for key, each in suspects.items() if each.increase_pct > least_pct and is_covered(key)}


def event(profile: ProfileData, change: Change, message: str) -> AlertEvent:
    return AlertEvent(
        message=message,
        module=change.module,
        quantity=change.quantity,
        value_ms=change.after_ms,
        baseline_ms=change.before_ms,
        increase_pct=change.increase_pct if change.before_ms else None,
        epoch=profile.run.epoch,
        step=profile.run.step if profile.logged_step is None else profile.logged_step,
    )


def _above_limit(rule: Alert, profile: ProfileData, limit_ms: float) -> Iterator[Change]:
    if profile.has_host_times_only and rule.step not in CLOCKED:
        return
    if rule.module is None:
        value = step_quantities(profile).get(rule.step or "", 0.0)
        if value > limit_ms:
            yield Change(module=None, quantity=rule.step or "", before_ms=0, after_ms=value)
        return
    over = [row for row in select(profile.modules, rule.module) if _time(row.times, rule.phase) > limit_ms]
    parents = {row.parent for row in over}  # over the limit only because a child is
    for row in over:
        if row.name not in parents:
            yield Change(
                module=row.name, quantity=rule.phase, before_ms=0, after_ms=_time(row.times, rule.phase)
            )


def _time(times: Times, phase: ModulePhase) -> float:
    if phase == "all":
        return times.total_ms
    return times.forward_ms if phase == "forward" else times.backward_ms + times.recompute_ms


def with_notes(found: AlertEvent, notes: Iterable[str]) -> AlertEvent:
    """Add what else differs from the baseline."""
    sentences = [f"{found.message}."]
    if found.baseline_ms is not None:
        sentences += notes
    return replace(found, message=" ".join(sentences))
