"""Keeps our profiler apart from the user's. Two at once crash the process, even while one only warms up.

torch tells of a profiler that records, but not of one that warms up. So a run notes those that it sees.
"""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches, once_for_the_process

_STEP_COUNTER = "ProfilerStep"

_seen: "weakref.WeakSet[autograd_profiler.profile]" = weakref.WeakSet()
_holder: int | None = None  # the id of our profiler, if nobody has prepared Kineto since it did


def watch_other_profilers(patches: Patches) -> None:
    """Notes those that are made from now on, and earlier ones at their next step."""

    def noting_new(init: Callable[..., None]) -> Callable[..., None]:
        @wraps(init)
        def __init__(self: autograd_profiler.profile, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            _seen.add(self)

        return __init__

    def noting_stepped(original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def step(self: torch.profiler.profile, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if self.profiler is not None:
                _seen.add(self.profiler)

        return step

    patches.wrap(Patch.PROFILERS_IN_USE, autograd_profiler.profile, "__init__", noting_new)
    patches.wrap(Patch.PROFILERS_IN_USE, torch.profiler.profile, "step", noting_stepped)


def another_profiler_is_open() -> bool:
    if getattr(torch.autograd, "_profiler_enabled", bool)():
        return True
    return any(getattr(each, "entered", False) and each.kineto_results is None for each in _seen)


def before_another_profiler(patches: Patches, give_way: Callable[[], None]) -> None:
    """Has `give_way` called just before anyone else opens a profiler."""

    def preceded(original: Callable[..., Any]) -> Callable[..., Any]:
        def open_profiler(profiler: object, *args: Any, **kwargs: Any) -> Any:
            if getattr(profiler, "enabled", True):
                give_way()
            return original(profiler, *args, **kwargs)

        return open_profiler

    for owner, name in (
        (autograd_profiler.profile, "_prepare_trace"),
        (autograd_profiler.emit_nvtx, "__enter__"),
        (autograd_profiler.emit_itt, "__enter__"),
    ):
        patches.set(Patch.OTHER_PROFILERS, owner, name, preceded(getattr(owner, name)))


def hide_own_profiler(make: Callable[[], torch.profiler.profile]) -> torch.profiler.profile:
    """Makes a profiler without the step counter by which `took_kineto` knows of the user's."""
    had_counter = _STEP_COUNTER in _step_counters()
    profiler = make()
    if not had_counter:
        _step_counters().pop(_STEP_COUNTER, None)
    return profiler


def forget(ours: autograd_profiler.profile) -> None:
    """One of ours that could not be prepared would seem open for ever."""
    _seen.discard(ours)


def took_kineto(ours: autograd_profiler.profile) -> None:
    """Call when our profiler has been prepared.

    That cancels the warm-up of one which began before the run and has taken no step in it. Such a profiler
    would crash when it starts, which may be after the run. So it is prepared again then.
    """
    global _holder
    _holder = id(ours)
    if _STEP_COUNTER in _step_counters():  # some torch.profiler.profile has not left its `with` block
        once_for_the_process(Patch.CANCELLED_WARM_UP, _prepare_again_at_start)


def _prepare_again_at_start(patches: Patches) -> None:
    def releasing(original: Callable[..., None]) -> Callable[..., None]:
        def prepare(*args: Any, **kwargs: Any) -> None:
            global _holder
            original(*args, **kwargs)
            _holder = None

        return prepare

    def prepared(original: Callable[..., None]) -> Callable[..., None]:
        def start(profiler: autograd_profiler.profile) -> None:
            if _holder not in (None, id(profiler)):
                profiler._prepare_trace()
            original(profiler)

        return start

    patches.wrap(Patch.CANCELLED_WARM_UP, autograd_profiler, "_prepare_profiler", releasing)
    patches.wrap(Patch.CANCELLED_WARM_UP, autograd_profiler.profile, "_start_trace", prepared)


def _step_counters() -> dict[str, int]:
    """Without torch's own, we must assume that the user has a profiler."""
    tracker = getattr(autograd_profiler, "KinetoStepTracker", None)
    return getattr(tracker, "_step_dict", {_STEP_COUNTER: 0})
