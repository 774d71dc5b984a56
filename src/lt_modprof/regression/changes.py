"""One time, before and after."""

from math import inf
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.profiles.labels import figure, label

ModulePhase = Literal["forward", "backward", "all"]
StepQuantity = Literal[
    "wall", "cuda", "forward", "backward", "optimizer", "communication", "data_wait", "preparation", "other"
]
STEP_QUANTITIES: tuple[StepQuantity, ...] = get_args(StepQuantity)
CLOCKED: tuple[StepQuantity, ...] = ("wall", "data_wait", "preparation")  # known of unrecorded steps too
MIN_CHANGE = 0.05
FACTOR_FROM_PCT = 1000  # percentages beyond this are hard to read


class Key(NamedTuple):
    """What is compared: a module in a phase or, with `module` None, a quantity of the whole step."""

    module: str | None
    quantity: str
    with_children: bool = False

    @property
    def subject(self) -> str:
        if self.module is None:
            return f"step {self.quantity.replace('_', ' ')} time"
        return label(self.module) + ("" if self.quantity == "all" else f" {self.quantity}")


class Change(Struct, frozen=True, kw_only=True):
    """Mean times per step. `before_ms` is what the earlier windows predict for the later one's batches."""

    module: str | None
    quantity: str
    with_children: bool = False
    before_ms: float
    after_ms: float
    significant: bool = True

    @property
    def key(self) -> Key:
        return Key(self.module, self.quantity, self.with_children)

    @property
    def increase_ms(self) -> float:
        return self.after_ms - self.before_ms

    @property
    def increase_pct(self) -> float:
        """Infinite for time that is all new."""
        if not self.before_ms:
            return inf if self.after_ms else 0.0
        return 100 * self.increase_ms / self.before_ms

    def exceeds(self, limit_pct: float, excused_ms: float) -> bool:
        """Even without that much of the later time."""
        return replace(self, after_ms=max(self.after_ms - excused_ms, 0.0)).increase_pct > limit_pct

    @property
    def subject(self) -> str:
        return self.key.subject

    def __str__(self) -> str:
        before, after = (figure(ms) if ms < 999.5 else f"{ms:.0f}" for ms in (self.before_ms, self.after_ms))
        if not self.before_ms:
            change = "new"
        elif not self.after_ms:
            change = "gone"
        elif self.increase_pct >= FACTOR_FROM_PCT:
            change = f"up {self.after_ms / self.before_ms:,.0f}x"
        else:
            change = f"{'up' if self.increase_ms >= 0 else 'down'} {abs(self.increase_pct):.0f}%"
        return f"{self.subject} is {change} ({before} to {after} ms)"
