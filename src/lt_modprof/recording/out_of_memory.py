"""After running out of memory: says where, and keeps the steps that an open window has recorded."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from lt_modprof.errors import describe, warn
from lt_modprof.profiles.folding import own_memory
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import ProfileData, Stage
from lt_modprof.recording import late
from lt_modprof.recording.job import Job
from lt_modprof.recording.recorder import Recorder
from lt_modprof.reporters.sections.values import clipped, size
from lt_modprof.storage import filesystem

if TYPE_CHECKING:
    from lt_modprof.capture.oom_facts import MemoryFacts

_HOLDERS_SHOWN = 6
_NAME_WIDTH = 44
# From the exception until we stop waiting for the analysis. Writing the files comes on top.
_ALLOWANCE_S = 1.2
_HINT = "To see activations and what to checkpoint, run a smaller batch with profile_memory=True."


def salvage(error: BaseException, job: Job, recorders: Sequence[Recorder]) -> Callable[[], None] | None:
    """Call before closing the recorders, of which the running one comes first.

    If memory ran out, it returns a function that prints the report. That is for when they have closed.
    """
    running, facts, when, kept = recorders[0], None, "", ""
    with _only_warning():
        if not running.parts.capture.ran_out_of_memory(error):
            return None
        for recorder in recorders:
            recorder.parts.deadline.hurry(_ALLOWANCE_S)
        with _only_warning():
            facts = running.parts.capture.memory_facts(error, running.parts.step_parts.in_batch)
            when = _when(running)
        kept = " ".join(filter(None, map(_keep_whole_steps, recorders)))
    if facts is None:
        return None

    def print_report() -> None:
        with _only_warning():
            report = _report(facts, job, running, when, kept)
            with suppress(OSError, ValueError):  # a closed stream
                print(f"\n{report}\n", file=sys.stderr, flush=True)

    return print_report


@contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"could not report where memory ran out ({describe(error)}).")


def _when(recorder: Recorder) -> str:
    if recorder.parts.budget.phase.kind == "validation":
        return "in validation"
    return "after 1 batch" if recorder.step == 1 else f"after {recorder.step} batches"


def _keep_whole_steps(recorder: Recorder) -> str:
    """Returns what became of its open window."""
    runner = recorder.parts.runner
    window = runner.window
    if window is None or not runner.is_recording or not window.stepped:
        return ""
    count = len(window.stepped)
    steps = "1 whole step of the open window" if count == 1 else f"{count} whole steps of the open window"
    if not recorder.parts.capture.is_quick_to_export():
        return f"Not kept, since saving would take seconds: {steps}."
    recorder.end_window(window)
    return f"Kept {steps}." if window.run else ""


def _report(facts: MemoryFacts, job: Job, recorder: Recorder, when: str, kept: str) -> str:
    place, stage, profile = facts.place, recorder.loop.stage, recorder.parts.publisher.last_profile
    rank = f" on rank {job.rank.number}" if job.rank.world_size > 1 else ""
    lines = [f"lt_modprof: out of memory{rank}, {when}."]
    if failed := place.allocation:
        used, asked = size(failed.used_bytes), size(failed.asked_bytes)
        lines.append(f"GPU {failed.gpu} had {used} in use, and no room for {asked} more.")
    lines.append(f"Running: {_running(facts)}.")
    if facts.batch:
        lines.append(f"Batch: {facts.batch}")
    elif place.model_inputs:
        lines.append(f"The model's input: {place.model_inputs}")
    ending = [late.terminal.paragraph(each) for each in (_activations(profile, stage), kept) if each]
    if profile and job.rank.number == 0:
        flag = "" if stage == "train" else f" --stage {stage}"
        ending.append(f"Details: lt-modprof report {shlex.quote(filesystem.shortest(job.dirpath))}{flag}")
    return late.terminal.sections(
        "\n".join(map(late.terminal.paragraph, lines)), _holders(facts), "\n".join(ending)
    )


def _running(facts: MemoryFacts) -> str:
    place = facts.place
    node = place.allocation.node if place.allocation and place.phase == "backward" else None
    what: str = "the optimizer's step" if place.phase == "optimizer" else place.phase or "no module"
    what += f" ({node})" if node else ""
    if place.module is None:
        return what
    module = f"{label(place.module)} ({facts.module_type})"
    if not place.is_exact:
        return f"{what} of an operator in or soon after {module}"
    return f"{what} of {module}" + (f", on {place.inputs}" if place.inputs else "")


def _holders(facts: MemoryFacts) -> str:
    def line(name: str, sizes: Sequence[int]) -> list[str]:
        optimizer = size(sizes[2]) if facts.has_optimizer else ""
        return [clipped(name, _NAME_WIDTH), size(sizes[0]), size(sizes[1]), optimizer, size(sum(sizes))]

    if not facts.holders:
        return ""
    largest = sorted(facts.holders.items(), key=lambda item: -sum(item[1]))
    lines = [line(label(name), sizes) for name, sizes in largest[:_HOLDERS_SHOWN]]
    if others := [sizes for _, sizes in largest[_HOLDERS_SHOWN:]]:
        lines.append(line(f"({len(others)} more)", [sum(column) for column in zip(*others, strict=True)]))
    if failed := facts.place.allocation:
        rest = max(failed.used_bytes - sum(map(sum, facts.holders.values())), 0)
        lines.append(["activations, and all else", "", "", "", size(rest)])
    return late.terminal.table(
        ["largest known holders", "parameters", "gradients", "optimizer", "together"], lines
    )


def _activations(profile: ProfileData | None, stage: Stage) -> str:
    saved = own_memory(profile.modules, "saved_bytes") if profile else {}
    if not saved:
        has_measured = profile is not None and "profile_memory" in profile.run.extras
        return _HINT if stage == "train" and not has_measured else ""
    largest = sorted(filter(saved.__getitem__, saved), key=lambda name: -saved[name])[:3]
    listed = ", ".join(f"{label(name)} {size(saved[name])}" for name in largest)
    return f"The last recorded steps kept {size(sum(saved.values()))} for backward. The most: {listed}."
