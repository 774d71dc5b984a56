"""Which Trainer is in which of its calls. Callbacks are not told, and hear of no exception either."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from inspect import signature
from typing import Any

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches, once_for_the_process

_ENTRIES = ("train", "evaluate", "predict", "evaluation_loop")  # a subclass may replace one of them wholly


@dataclass(frozen=True)
class RunningCall:
    trainer: Any
    method: str
    arguments: dict[str, Any]  # those that were given, by name
    on_exit: ExitStack = field(default_factory=ExitStack)


_running: ContextVar[tuple[RunningCall, ...]] = ContextVar("running", default=())


def follow_calls(trainer_class: type) -> None:
    """From now on. It stays, since nothing tells that a callback's Trainer will not be called again."""

    def wrap_entries(patches: Patches) -> None:
        for name in _ENTRIES:
            patches.wrap(Patch.TRAINER_ENTRIES, trainer_class, name, partial(_followed, name))

    once_for_the_process(Patch.TRAINER_ENTRIES, wrap_entries)


def calls_with(callback: object) -> list[RunningCall]:
    """Those of the innermost Trainer that has this callback, the outermost first."""
    calls = [call for call in _running.get() if callback in call.trainer.callback_handler.callbacks]
    return [call for call in calls if call.trainer is calls[-1].trainer]


def _followed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(signature(method).parameters)[1:]

    @wraps(method)
    def followed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = RunningCall(self, name, dict(zip(parameters, args, strict=False)) | kwargs)
        token = _running.set((*_running.get(), call))
        try:
            with call.on_exit:
                return method(self, *args, **kwargs)
        finally:
            _running.reset(token)

    return followed
