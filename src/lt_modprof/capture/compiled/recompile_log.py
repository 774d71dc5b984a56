"""Notes each time torch.compile compiles a function again, with the guard that failed and the time it took.

This leans on dynamo's internals. If they are missing, no recompile is reported.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.profiles.schema import Recompile, Recompiles

# Validation needs a version of its own, and no change to the model can spare it that.
_MODE_GUARD = re.compile(r"grad_mode|\.training\b|___check_obj_id\(.*training|dispatch key set mismatch")
_LIMIT_REACHED = re.compile(r"recompile limit|recompile_limit reached", re.IGNORECASE)
_GUARD_LENGTH = 160
_MAX_CAUSES = 100


class RecompileLog:
    def __init__(self, steps_taken: Callable[[], int]) -> None:
        """Until the first step is over, compiling is start-up: blocks that differ each need a version."""
        self._steps_taken = steps_taken
        self._causes: dict[tuple[str, str], Recompile] = {}
        self._cause_of: dict[str, tuple[str, str]] = {}  # by compile id

    def install(self, patches: Patches) -> None:
        with suppress(ImportError, AttributeError):
            from torch._dynamo import convert_frame, utils

            _follow(patches, convert_frame, "get_and_maybe_log_recompilation_reasons", self._began)
            _follow(patches, utils, "add_compilation_metrics_to_chromium", self._ended)

    def so_far(self) -> Recompiles | None:
        causes = sorted(self._causes.values(), key=lambda cause: -cause.seconds)
        return Recompiles(steps=self._steps_taken(), causes=tuple(causes)) if causes else None

    def _began(self, reasons: list[str], versions: object, frame: Any, *args: Any, **kwargs: Any) -> None:
        """`reasons` has the guard that failed for each earlier version, the latest to be used first."""
        from torch._guards import CompileContext

        guards = [guard for guard in map(_tidy, reasons) if not _MODE_GUARD.search(guard)]
        if not guards or not self._steps_taken():
            return
        function = _function_name(frame)
        key = function, re.sub(r"[\d.]+", "", guards[0])
        if key in self._causes or len(self._causes) < _MAX_CAUSES:
            cause = self._causes.get(key) or Recompile(function=function, guard="", count=0, seconds=0.0)
            self._causes[key] = replace(cause, guard=guards[0], count=cause.count + 1)
            self._cause_of[str(CompileContext.current_compile_id())] = key

    def _ended(self, _: None, metrics: Any) -> None:
        """Comes for the forward graph, again for backward, and again for tuning at the first run."""
        key = self._cause_of.get(str(metrics.compile_id))
        if key is None:
            return
        cause = self._causes[key]
        if _LIMIT_REACHED.search(metrics.fail_reason or ""):
            self._causes[key] = replace(cause, count=cause.count - 1, gave_up=True)
        else:
            self._causes[key] = replace(cause, seconds=cause.seconds + (metrics.duration_us or 0) / 1e6)


def _follow(patches: Patches, owner: object, name: str, ours: Callable[..., None]) -> None:
    original = getattr(owner, name)

    def followed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with suppress(Exception):
            ours(result, *args, **kwargs)
        return result

    # A `backward()` in a compiled function gets here with dynamo on.
    patches.set(Patch.RECOMPILES, owner, name, torch.compiler.disable(followed))


def _function_name(frame: Any) -> str:
    code = frame.f_code
    file = os.path.basename(code.co_filename)
    # Dynamo compiles torch's own modules, such as Sequential, through a function of its own.
    if file == "external_utils.py":
        wrapped = frame.f_locals.get("fn")
        if isinstance(wrapped, torch.nn.Module):
            return f"{type(wrapped).__name__}.forward"
    return f"{code.co_name} ({file}:{code.co_firstlineno})"


def _tidy(reason: str) -> str:
    """Without the compile id in front, and the comment and stack behind."""
    guard = re.sub(r"^[\d/!_]+: ", "", reason).partition("\n")[0].partition("  # ")[0].strip().rstrip(".")
    return guard if len(guard) <= _GUARD_LENGTH else f"{guard[: _GUARD_LENGTH - 3]}..."
