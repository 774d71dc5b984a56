"""Puts together what one rank says of itself."""

import mmap
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from lt_modprof.profiles.job_facts import JobState
from lt_modprof.recording.live import thread_stack
from lt_modprof.recording.live.beat import Beat
from lt_modprof.recording.live.progress import ProgressWatch
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.timing.clock import RECENT_STEPS
from lt_modprof.recording.timing.stretch import Sample

_RECENT_MS = 2000.0  # of steps, or `RECENT_STEPS` if those are more
_STALL = 20  # times the median step, from which on one says nothing of the pace
_PHASES = {"optimizer": "the optimizer's step"}


def own_beat(recorder: Recorder, progress: ProgressWatch, rank: int, state: JobState) -> Beat:
    clock = recorder.parts.clock
    beat = Beat(
        rank,
        state,
        recorder.step,
        host_bytes=_resident_bytes(),
        host=socket.gethostname(),
        epoch=recorder.epoch,
        phase=progress.phase if state == "running" else "",
        since_step_s=round(progress.since_step_s, 1),
        in_collective=progress.is_in_collective,
        fetches=progress.fetched,
        is_overdue=progress.is_overdue and state == "running",
        patience_s=progress.patience_s,
        collectives=progress.collectives,
    )
    steps = _recent(list(clock.recent))
    if not steps or (recorder.is_closed and state == "running"):  # after a failure of ours, they are old
        return beat
    sized = [(each.wall_ms / 1e3, each.size) for each in steps if each.size]
    sized_s = sum(seconds for seconds, _ in sized) or float("inf")
    return replace(
        beat,
        step_ms=round(sum(each.wall_ms for each in steps) / len(steps), 3),
        data_wait_ms=round(sum(each.data_wait_ms for each in steps) / len(steps), 3)
        if clock.sees_fetches
        else None,
        samples_per_s=round(sum(size.samples for _, size in sized) / sized_s, 3) or None,
        tokens_per_s=round(sum(size.tokens or 0.0 for _, size in sized) / sized_s, 3) or None,
    )


def with_place(beat: Beat, recorder: Recorder, progress: ProgressWatch) -> Beat:
    """For a rank that stands still. It walks the whole model."""
    frames = progress.frames()
    phase, module = None, None
    with suppress(Exception):  # the thread may go on meanwhile, and change what is read
        phase, module = recorder.parts.capture.locate(frames)
    name = beat.phase
    if phase is not None and name == "training":
        name = _PHASES.get(phase, phase)
    return replace(beat, phase=name, module=module, stack=thread_stack.as_lines(frames))


def _recent(steps: Sequence[Sample]) -> list[Sample]:
    count, total_ms = 0, 0.0
    while count < len(steps) and (count < RECENT_STEPS or total_ms < _RECENT_MS):
        count += 1
        total_ms += steps[-count].wall_ms
    recent = sorted(steps[len(steps) - count :], key=lambda each: each.wall_ms)
    if len(recent) > 2 and recent[-1].wall_ms > max(
        _STALL * median(each.wall_ms for each in recent), _RECENT_MS
    ):
        recent.pop()
    return recent


def _resident_bytes() -> int | None:
    with suppress(OSError):  # not Linux
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return None
