"""Ends a run after an exception. If memory ran out, says where, and keeps the steps recorded so far."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import perf_counter

from lt_modprof.capture.model_state import measure_state
from lt_modprof.capture.module_tree import describe_shapes, walk
from lt_modprof.capture.oom_site import OomSite, find_place, out_of_memory_in
from lt_modprof.errors import describe, warn
from lt_modprof.profiles.folding import group_names, own_memory
from lt_modprof.profiles.labels import label
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.training_loop import TrainingLoop
from lt_modprof.reporters.sections.values import clipped, size
from lt_modprof.reporters.text.terminal import paragraph, sections, table
from lt_modprof.storage import filesystem
from lt_modprof.trace.metadata import HOST

_HOLDERS_SHOWN = 6
_NAME_WIDTH = 44
# From the exception until we stop waiting for the analysis. Writing the files comes on top.
_ALLOWANCE_S = 1.2
_HINT = "To see activations and what to checkpoint, run a smaller batch with profile_memory=True."


@dataclass
class _Facts:
    place: OomSite
    module_type: str | None
    batch: str | None
    is_validating: bool
    holders: dict[str, list[int]]  # by folded module: parameters with buffers, gradients, optimizer state
    has_optimizer: bool


def close_after(
    error: BaseException, recorders: Sequence[Recorder], running: Recorder | None, close: Callable[[], object]
) -> None:
    """The first recorder is the outermost loop's. The error is only read."""
    until, facts, kept = perf_counter() + _ALLOWANCE_S, None, ""
    try:
        with _only_warning():
            if recorders and (cause := out_of_memory_in(error)):
                with _only_warning():
                    facts = _gather(cause, (running or recorders[0]).loop, running)
                kept = " ".join(each.keep_whole_steps(until) for each in recorders)
    finally:
        close()
    if facts is not None:
        with _only_warning():
            report = _report(facts, (running or recorders[0]).loop, kept.strip())
            with suppress(OSError, ValueError):  # a closed stream
                print(f"\n{report}\n", file=sys.stderr, flush=True)


@contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"could not report where memory ran out ({describe(error)}).")


def _gather(error: BaseException, loop: TrainingLoop, running: Recorder | None) -> _Facts:
    tree = walk(loop.model)
    place, groups = find_place(error, loop.model, tree.paths), group_names(tree.infos)
    state = measure_state(loop.model, tree.paths, loop.optimizers, gradients="present")
    devices = {row.device for row in state.modules}
    full = {place.allocation.gpu} if place.allocation else devices - {HOST} or devices
    holders: dict[str, list[int]] = {}
    for row in (row for row in state.modules if row.device in full):
        sizes = (row.parameter_bytes + row.buffer_bytes, row.gradient_bytes, row.optimizer_bytes)
        sums = holders.get(groups[row.module], [0, 0, 0])
        holders[groups[row.module]] = [a + b for a, b in zip(sums, sizes, strict=True)]
    return _Facts(
        place,
        next((info.type for info in tree.infos if info.name == place.module), None),
        describe_shapes(running.batch_shapes) if running else None,
        loop.budget.phase.kind == "validation",
        holders,
        state.has_optimizer,
    )


def _report(facts: _Facts, loop: TrainingLoop, kept: str) -> str:
    place = facts.place
    rank = f" on rank {loop.rank.number}" if loop.rank.world_size > 1 else ""
    when = "in validation" if facts.is_validating else f"after {loop.step} batch{'es' * (loop.step != 1)}"
    lines = [f"lt_modprof: out of memory{rank}, {when}."]
    if failed := place.allocation:
        used, asked = size(failed.used_bytes), size(failed.asked_bytes)
        lines.append(f"GPU {failed.gpu} had {used} in use, and no room for {asked} more.")
    lines.append(f"Running: {_running(facts)}.")
    if facts.batch or place.model_inputs:
        lines.append(f"Batch: {facts.batch}" if facts.batch else f"The model's input: {place.model_inputs}")
    ending = [paragraph(each) for each in (_activations(loop), kept) if each]
    if loop.last_profile and loop.rank.number == 0:
        stage = "" if loop.stage == "train" else f" --stage {loop.stage}"
        ending.append(f"Details: lt-modprof report {shlex.quote(filesystem.shortest(loop.dirpath))}{stage}")
    return sections("\n".join(map(paragraph, lines)), _holders(facts), "\n".join(ending))


def _running(facts: _Facts) -> str:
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


def _holders(facts: _Facts) -> str:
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
    return table(["largest known holders", "parameters", "gradients", "optimizer", "together"], lines)


def _activations(loop: TrainingLoop) -> str:
    profile = loop.last_profile
    if profile is None or not (saved := own_memory(profile.modules, "saved_bytes")):
        return "" if loop.stage != "train" or (profile and "profile_memory" in profile.run.extras) else _HINT
    largest = sorted(filter(saved.__getitem__, saved), key=lambda name: -saved[name])[:3]
    listed = ", ".join(f"{label(name)} {size(saved[name])}" for name in largest)
    return f"The last recorded steps kept {size(sum(saved.values()))} for backward. The most: {listed}."
