"""Tells a `WaitTimer` of each call in which a rank may wait for others.

It changes methods of torch's classes, and not `torch.distributed.all_reduce` and its like. Dynamo knows
those by their identity, and would compile again or break a graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lt_modprof.capture import torch_internals
from lt_modprof.capture.dynamo import dynamo_is_watching, hide_from_dynamo, is_compiling, uncompiled
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.waits.wait_timer import WaitTimer

# Methods of `ProcessGroup`, some under the names of several versions. No rank ends these before all began.
_ALIGNING = (
    "allreduce",
    "allreduce_coalesced",
    "allgather",
    "_allgather_base",
    "all_gather_single",
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "barrier",
)
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_EXCHANGES = ("send", "recv", "recv_anysource")

_Before = Callable[[tuple[Any, ...], dict[str, Any]], bool]  # returns whether `_After` is to be called
_After = Callable[[object], None]  # gets the result


def follow_collectives(patches: Patches, timer: WaitTimer) -> None:
    def safely(call: Callable[..., Any], *args: object) -> Any:
        try:
            return call(*args)
        except Exception as error:
            timer.fail(error)
            return None

    unseen = uncompiled(safely)

    # Dynamo may be watching, and only this frame is hidden from it. So it calls nothing of ours directly.
    def followed_by(before: _Before, after: _After, original: Callable[..., Any]) -> Callable[..., Any]:
        def followed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not timer.is_on:
                return original(*args, **kwargs)
            call = unseen if dynamo_is_watching() else safely
            if not call(before, args, kwargs):
                return original(*args, **kwargs)
            result = None
            try:
                result = original(*args, **kwargs)
            finally:
                call(after, result)
            return result

        hide_from_dynamo(followed.__code__)
        return followed

    def follow_method(owner: type, name: str, before: _Before, after: _After) -> None:
        original = vars(owner).get(name)
        if original is not None:
            followed = followed_by(before, after, getattr(owner, name))
            patches.set(Patch.COLLECTIVES, owner, name, _FollowedWhileOn(timer, owner, original, followed))

    def waited(result: object) -> None:
        timer.wait_ended()

    def waited_unless_started(work: object) -> None:
        timer.wait_ended(has_waited=work is None)

    def backward_computed() -> None:
        if timer.is_on:
            (unseen if dynamo_is_watching() else safely)(timer.wait_began)

    def first_hook(gradients: object) -> None:
        torch_internals.after_backward_pass(backward_computed)

    def backward_began(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        # Without `accumulate_grad` it is `autograd.grad`, as for a gradient penalty.
        return bool(kwargs.get("accumulate_grad")) and timer.backward_began(args[0], first_hook)

    for code in (backward_computed.__code__, first_hook.__code__, _FollowedWhileOn.__get__.__code__):
        hide_from_dynamo(code)
    group = dist.ProcessGroup
    for name in _ALIGNING:
        follow_method(
            group, name, lambda args, _: timer.collective_began(args[0], True), waited_unless_started
        )
    for name in _ROOTED:
        follow_method(
            group, name, lambda args, _: timer.collective_began(args[0], False), waited_unless_started
        )
    for name in _EXCHANGES:
        follow_method(group, name, lambda *_: timer.exchange_began(), waited)
    follow_method(dist.Work, "wait", lambda *_: timer.wait_began(), waited)
    follow_method(torch.cuda.Stream, "wait_event", lambda args, _: timer.stream_wait_began(args[0]), waited)
    of_buffers = partial(followed_by, lambda args, _: timer.blocking_collective_began(args[0]), waited)
    patches.wrap(Patch.COLLECTIVES, dist, "_broadcast_coalesced", of_buffers)
    of_backward = partial(followed_by, backward_began, lambda _: timer.backward_ended())
    patches.wrap(Patch.COLLECTIVES, torch.autograd, "_engine_run_backward", of_backward)


class _FollowedWhileOn:
    """A method. A subclass gets torch's own: C++ would take ours for an override, and call it without end."""

    def __init__(self, timer: WaitTimer, owner: type, original: Any, followed: Callable[..., Any]) -> None:
        self._timer = timer
        self._owner = owner
        self._original = original
        self._followed = followed

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # Dynamo can trace ours, and breaks its graph at the call as it would for torch's own.
        if type(instance) is self._owner and (is_compiling() or self._timer.is_on):
            return partial(self._followed, instance)
        return self._original.__get__(instance, owner)
