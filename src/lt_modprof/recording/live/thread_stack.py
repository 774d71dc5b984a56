"""Where the training thread is, seen from another thread."""

import dis
import os
import re
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FrameType

from lt_modprof.collector import without_gc

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INSTALLED = f"-packages{os.sep}"
_MOST_LINES = 24
_COMPILERS = re.compile(
    r"(convert_frame|compile_fx|async_compile|cpp_extension|autotuner)\.py$|triton.compiler"
)
_COMPILING = re.compile(r"autotune_to_one_config|precompile")
_SAVING = re.compile(r"(^|_)save(?!_for_backward)(_|$)")
_EVALUATING = re.compile(r"evaluat|validat(?!e_args)|(^|_)eval(_|$)")
_COLLECTIVES = re.compile(r"torch.distributed.distributed_c10d\.py$")
_MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")

Anchor = list[tuple[CodeType, int]]  # each frame's code, and its place in that


def frames_of(thread: int) -> list[FrameType]:
    """The outermost first. On a GPU, backward runs on threads that Python did not start, so they follow."""
    # Before Python 3.12 a collection could let the thread run on in the middle of these calls, and crash.
    with without_gc():
        stacks = {ident: _chain(frame) for ident, frame in sys._current_frames().items()}
    frames = stacks.pop(thread, [])
    if frames and frames[-1].f_code.co_name == "_engine_run_backward":
        for other in stacks.values():
            if other[0].f_code.co_filename != threading.__file__:
                frames += other
    return frames


def anchor_here() -> Anchor:
    """For the training thread to call between two steps."""
    return [(frame.f_code, frame.f_lasti) for frame in _chain(sys._getframe())]


def fingerprint(frames: Sequence[FrameType]) -> int:
    return hash(tuple((id(frame.f_code), frame.f_lineno) for frame in frames))


def slow_work_in(frames: Sequence[FrameType], anchor: Anchor) -> str | None:
    """Work that is no step and may take long, as far as names tell. A loop need not announce it."""
    around_every_step = {code for code, _ in anchor}  # such as a function `train_and_evaluate`
    for frame in frames:
        code = frame.f_code
        if code in around_every_step:
            continue
        if _COMPILERS.search(code.co_filename) or _COMPILING.search(code.co_name):
            return "compilation"
        if _SAVING.search(code.co_name):
            return "checkpoint"
        if _EVALUATING.search(code.co_name):
            return "validation"
    return None


def has_left_its_loop(frames: Sequence[FrameType], anchor: Anchor) -> bool:
    """Nothing else tells that a script has finished training, and goes on with other work."""
    loops = {code: span for code, place in anchor if (span := _loop_around(code, place))}
    return bool(loops) and not any(frame.f_lasti in loops.get(frame.f_code, ()) for frame in frames)


def is_in_collective(frames: Sequence[FrameType]) -> bool:
    outside = [frame for frame in frames if not frame.f_code.co_filename.startswith(_OURS)]
    return bool(outside and _COLLECTIVES.search(outside[-1].f_code.co_filename))


def as_lines(frames: Sequence[FrameType]) -> tuple[str, ...]:
    lines = [
        f"{frame.f_code.co_filename.rpartition(_INSTALLED)[2]}:{frame.f_lineno} in {frame.f_code.co_name}"
        for frame in frames
        if frame.f_code.co_name not in _MODULE_CALLS and not frame.f_code.co_filename.startswith(_OURS)
    ]
    # A path that is not UTF-8 could not be encoded as JSON.
    return tuple(line.encode(errors="backslashreplace").decode() for line in lines[-_MOST_LINES:])


def _chain(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


@lru_cache(maxsize=256)
def _loop_around(code: CodeType, place: int) -> range | None:
    """The bytecode of the outermost loop that holds this place: a jump backwards ends it."""
    if code.co_filename.startswith(_OURS):
        return None
    jumps = [each for each in dis.get_instructions(code) if each.opcode in (*dis.hasjrel, *dis.hasjabs)]
    around = [each for each in jumps if each.argval <= place <= each.offset]
    if not around:
        return None
    return range(min(each.argval for each in around), max(each.offset for each in around) + 1)
