"""Keeps our code out of torch.compile's way, and tells what it has compiled."""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import nn

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

CALL_OVERRIDE = "_compiled_call_impl"  # what `module.compile()` sets
_Function = TypeVar("_Function", bound=Callable[..., Any])
_eval_frame = getattr(torch._C._dynamo, "eval_frame", None)

is_compiling = torch.compiler.is_compiling
uncompiled: Callable[[_Function], _Function] = torch.compiler.disable
# True in the plain parts of a compiled function, where dynamo would compile what we call. Without it, it may.
dynamo_is_watching: Callable[[], object] = getattr(_eval_frame, "get_eval_frame_callback", bool)


def has_compiled() -> bool:
    """In this process. If dynamo does not say, it may have."""
    from torch._dynamo import convert_frame

    return bool(getattr(convert_frame, "FRAME_COUNTER", True))


def around_compilation(patches: Patches, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Has dynamo call these two whenever it compiles."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler is None:
        return

    def remove(name: str, callback: object) -> None:
        with suppress(ValueError):  # `torch._dynamo.reset()` has cleared them
            getattr(handler, name).remove(callback)

    # A `backward()` in a compiled function calls these with dynamo on, under a lock that compiling takes.
    ours = {
        "start_callbacks": uncompiled(lambda *_: before()),
        "end_callbacks": uncompiled(lambda *_: after()),
    }
    for name, callback in ours.items():
        patches.add(Patch.COMPILE_CALLBACKS, name, partial(remove, name, callback))
        getattr(handler, name).append(callback)


def hide_from_dynamo(code: CodeType) -> None:
    """After a graph break, dynamo would compile our function as a frame of its own."""
    skip = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    if skip is not None:
        skip(code)


def unseen_by_dynamo(function: _Function) -> _Function:
    """With all that it calls. If dynamo is not loaded nothing is compiled, and loading it takes a second."""
    return uncompiled(function) if "torch._dynamo" in sys.modules else function


def dynamo_entry_file() -> str | None:
    """It has a frame on the stack whenever compiled code or its guards run."""
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "__file__", None)


def is_guarded(function: Callable[..., Any]) -> bool:
    """Whether some compiled code may check that this function is still in its place.

    Dynamo puts a finalizer on all that it checks by identity. Without that, a window recompiles such code.
    """
    references = weakref.getweakrefs(function.__code__)
    return any(isinstance(getattr(each, "__callback__", None), weakref.finalize) for each in references)


def compiled_in_place(module: nn.Module) -> bool:
    """By `module.compile()`, by compiling its `forward`, or by Lightning for a compiled LightningModule."""
    own = vars(module)
    if own.get(CALL_OVERRIDE) is not None or own.get("_compiler_ctx") is not None:
        return True
    forward = own.get("forward")
    return hasattr(forward, "_torchdynamo_orig_callable") and not hasattr(forward, "_torchdynamo_disable")


def is_compilers_own(module: nn.Module) -> bool:
    """A backend other than Inductor runs its graphs as modules. Without this, they get rows."""
    kind = type(module)
    if isinstance(module, torch.fx.GraphModule):
        return kind.__name__ in ("GraphModule", "<lambda>")  # one that a user has traced keeps its name
    return kind.__module__.startswith("torch._")
