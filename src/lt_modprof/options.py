"""Checks on what users pass in. Each error names the argument."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal, cast, get_args

from lt_modprof.profiles.schema import Stage

Ranks = Iterable[int] | Literal["all"]
TIMEOUT_VARIABLE = "LT_MODPROF_TIMEOUT_S"
MEMORY_VARIABLE = "LT_MODPROF_MAX_WINDOW_MIB"


def timeout_s() -> float:
    return _from_environment(TIMEOUT_VARIABLE, "seconds", 120)


def max_window_mib() -> float:
    return _from_environment(MEMORY_VARIABLE, "MiB", 2048)


def _from_environment(name: str, unit: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        value = float(text) if text else default
    except ValueError:
        value = -1
    if not 0 < value < 1e9:
        raise ValueError(f"{name} must be a number of {unit} above 0, not {text!r}")
    return value


def whole_number(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def amount(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be 0 or more, not {value}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def optional_path(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}")
    if not os.fspath(value):
        raise ValueError(f"{name} must not be empty")
    return os.path.expanduser(os.fspath(value))


def patterns(name: str, value: object) -> tuple[str, ...]:
    items = (value,) if isinstance(value, str) else tuple(value) if isinstance(value, Iterable) else (None,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} must hold module names or globs, not {value!r}")
    return tuple(map(str, items))


def stage_name(name: str, value: object) -> Stage:
    if value not in get_args(Stage):
        raise ValueError(f"{name} must be 'train', 'validate', 'test' or 'predict', not {value!r}")
    return cast("Stage", value)


def stage_names(value: object) -> tuple[Stage, ...]:
    if not isinstance(value, Iterable):
        raise TypeError(f"stages must be names such as ('train', 'validate'), not {value!r}")
    names = [stage_name("each of stages", each) for each in ([value] if isinstance(value, str) else value)]
    if not names:
        raise ValueError("stages must name at least one stage")
    return tuple(dict.fromkeys(names))


def rank_numbers(value: object) -> tuple[int, ...] | None:
    """None stands for all ranks."""
    if isinstance(value, str) and value == "all":
        return None
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"ranks must be 'all' or rank numbers such as (0,), not {value!r}")
    ranks = tuple(value)
    if not ranks:
        raise ValueError("ranks must name at least one rank")
    for rank in ranks:
        whole_number("each of ranks", rank, 0)
    return tuple(sorted(set(ranks)))


@dataclass(frozen=True, kw_only=True)
class RecordingOptions:
    """When and what to record. The arguments of `ModuleProfiler` and `profile` have the same names."""

    wait: int
    warmup: int
    active: int
    every_n_train_steps: int | None
    ranks: tuple[int, ...] | None
    keep_last: int | None
    record_shapes: bool
    profile_memory: bool
    with_stack: bool
    with_flops: bool
    dataloader_workers: bool
    force_eager: bool
    every_n_epochs: int | None = None
    profile_slowdowns: bool = False

    def __post_init__(self) -> None:
        whole_number("wait", self.wait, 0)
        whole_number("warmup", self.warmup, 0)
        whole_number("active", self.active, 1)
        if self.every_n_train_steps is not None:
            whole_number("every_n_train_steps", self.every_n_train_steps, 1)
        if self.every_n_epochs is not None:
            whole_number("every_n_epochs", self.every_n_epochs, 1)
        if self.every_n_train_steps is not None and self.every_n_epochs not in (None, 1):
            raise ValueError("every_n_epochs and every_n_train_steps exclude each other")
        timeout_s()
        max_window_mib()
        if self.keep_last is not None:
            whole_number("keep_last", self.keep_last, 0)
        for field in fields(self):
            if field.type is bool:
                flag(field.name, getattr(self, field.name))

    def check_ranks(self, world_size: int) -> None:
        if self.ranks and self.ranks[0] >= world_size:
            raise ValueError(f"ranks={self.ranks} names no rank of this run, which has {world_size}")

    def recording_ranks(self, world_size: int) -> list[int]:
        return [rank for rank in self.ranks or range(world_size) if rank < world_size]
