"""The options, declared once with their defaults and checks. Each error names the argument."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

from lt_modprof.profiles.stage import Stage

if TYPE_CHECKING:
    from lt_modprof.profiles.job_status import CaptureRequest

Ranks = Iterable[int] | Literal["all"]
TIMEOUT_VARIABLE = "LT_MODPROF_TIMEOUT_S"
MEMORY_VARIABLE = "LT_MODPROF_MAX_WINDOW_MIB"
STALL_VARIABLE = "LT_MODPROF_STALL_S"
# The two arguments that hold objects, and so are no options.
ALERTS_HELP = "Rules to check against every window of training."
BASELINE_HELP = "A profile, or anything `load` takes, to compare with. Default: the run's first windows."


def timeout_s() -> float:
    return _from_environment(TIMEOUT_VARIABLE, "seconds", 120)


def max_window_mib() -> float:
    return _from_environment(MEMORY_VARIABLE, "MiB", 2048)


def stall_s() -> float | None:
    """None if the run's own history decides."""
    return _from_environment(STALL_VARIABLE, "seconds", 1) if os.environ.get(STALL_VARIABLE) else None


def _from_environment(name: str, unit: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        value = float(text) if text else default
    except ValueError:
        value = -1
    if not 0 < value < 1e9:
        raise ValueError(f"{name} must be a number of {unit} above 0, not {text!r}")
    return value


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def _optional_number(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)


def amount(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be 0 or more, not {value}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def optional_path(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}")
    if not os.fspath(value):
        raise ValueError(f"{name} must not be empty")
    return os.path.expanduser(os.fspath(value))


def patterns(name: str, value: object) -> tuple[str, ...]:
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    items = tuple(cast("Iterable[object]", value)) if is_several else (value,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} must hold module names or globs, not {value!r}")
    return tuple(map(str, items))


def stage_name(name: str, value: object) -> Stage:
    if value not in get_args(Stage):
        raise ValueError(f"{name} must be 'train', 'validate', 'test' or 'predict', not {value!r}")
    return cast("Stage", value)


def _stage_names(name: str, value: object) -> tuple[Stage, ...]:
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be names such as ('train', 'validate'), not {value!r}")
    given = [value] if isinstance(value, str) else value
    stages = [stage_name(f"each of {name}", each) for each in given]
    if not stages:
        raise ValueError(f"{name} must name at least one stage")
    return tuple(dict.fromkeys(stages))


def _rank_numbers(name: str, value: object) -> tuple[int, ...] | Literal["all"]:
    if isinstance(value, str) and value == "all":
        return "all"
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be 'all' or rank numbers such as (0,), not {value!r}")
    ranks = {whole_number(f"each of {name}", rank, 0) for rank in value}
    if not ranks:
        raise ValueError(f"{name} must name at least one rank")
    return tuple(sorted(ranks))


def _option(default: object, check: Callable[..., object], help: str, **limits: int) -> Any:
    """`check` takes the name and what the user gave, and returns that in the field's type."""
    return field(default=default, metadata={"check": partial(check, **limits), "help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    """`ModuleProfiler` and `profile` spell out their arguments, with these defaults. The flags follow."""

    dirpath: str | None = _option(
        None,
        optional_path,
        "Folder or fsspec URL for traces and profiles. Default: `modprof/` in the run's folder.",
    )
    wait: int = _option(3, whole_number, "Batches to let pass before each window.", least=0)
    warmup: int = _option(
        2, whole_number, "Batches for which the profiler runs and its events are thrown away.", least=0
    )
    active: int = _option(3, whole_number, "Batches to record.", least=1)
    top_k: int = _option(10, whole_number, "How many modules to log and print.", least=1)
    every_n_epochs: int | None = _option(
        None,
        _optional_number,
        "Record in every n-th epoch, beginning with the first. Default: in every epoch, except where "
        "epochs are so short that this would take over 5% of the run's time.",
        least=1,
    )
    every_n_train_steps: int | None = _option(
        None,
        _optional_number,
        "Record every n training batches instead, and log as soon as possible.",
        least=1,
    )
    watch: tuple[str, ...] = _option(
        (), patterns, "Module names or globs whose time with children is always logged."
    )
    ranks: tuple[int, ...] | Literal["all"] = _option((0,), _rank_numbers, 'The ranks that record, or "all".')
    keep_last: int | None = _option(
        5,
        _optional_number,
        "How many traces to keep for each rank; None keeps all. Saved profiles are always kept.",
        least=0,
    )
    record_shapes: bool = _option(False, flag, "Record the operators' input shapes.")
    profile_memory: bool = _option(False, flag, "Record each module's memory, and what the peak consists of.")
    with_stack: bool = _option(False, flag, "Record Python stacks.")
    with_flops: bool = _option(False, flag, "Count FLOPs, which records shapes too.")
    dataloader_workers: bool = _option(False, flag, "Record ranges inside DataLoader workers.")
    force_eager: bool = _option(
        False, flag, "Run compiled code eagerly in the window. This can change the numerics."
    )
    profile_slowdowns: bool = _option(
        True, flag, "Open an extra window when the step time changes lastingly, and name the culprit."
    )
    log_report: bool = _option(False, flag, "Put the HTML report into W&B or MLflow when the run ends.")
    stages: tuple[Stage, ...] = _option(
        ("train",), _stage_names, 'The loops to profile, of "train", "validate", "test" and "predict".'
    )

    @classmethod
    def checked(cls, arguments: Mapping[str, object]) -> "Options":
        """From a function's arguments, as `locals()` gives them. It passes over any that is no option."""
        given = [each for each in fields(cls) if each.name in arguments]
        options = cls(
            **{each.name: each.metadata["check"](each.name, arguments[each.name]) for each in given}
        )
        if options.every_n_train_steps is not None and options.every_n_epochs not in (None, 1):
            raise ValueError("every_n_epochs and every_n_train_steps exclude each other")
        timeout_s()  # so that a bad environment variable is an error now too, and not a warning later
        max_window_mib()
        stall_s()
        return options

    def for_stage(self, stage: Stage) -> "Options":
        if stage not in self.stages:  # training that is only timed, around a validation that is profiled
            return replace(self, dataloader_workers=False, profile_slowdowns=False)
        if stage != "train":  # the session chooses the passes, and each gets one window
            return replace(self, every_n_epochs=1, every_n_train_steps=None, profile_slowdowns=False)
        return self

    def for_capture(self, request: "CaptureRequest") -> "Options":
        return replace(
            self,
            ranks=request.ranks or self.ranks,
            record_shapes=request.record_shapes or self.record_shapes,
            with_stack=request.with_stack or self.with_stack,
            profile_memory=request.profile_memory or self.profile_memory,
            with_flops=request.with_flops or self.with_flops,
        )

    def check_ranks(self, world_size: int) -> None:
        if not self.recording_ranks(world_size):
            raise ValueError(f"ranks={self.ranks} names no rank of this run, which has {world_size}")

    def recording_ranks(self, world_size: int) -> tuple[int, ...]:
        if self.ranks == "all":
            return tuple(range(world_size))
        return tuple(rank for rank in self.ranks if rank < world_size)


def arguments_doc() -> str:
    """The `Args` section of a docstring."""
    texts = {each.name: each.metadata["help"] for each in fields(Options)}
    texts |= {"alerts": ALERTS_HELP, "baseline": BASELINE_HELP}
    return "\n".join(["", "Args:", *(f"    {name}: {text}" for name, text in texts.items())])
