"""Memory by module: what forward allocates and keeps for backward, and the model's own state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.owners import Call
from lt_modprof.analysis.memory.allocations import (
    MemoryBlock,
    find_blocks,
    forward_calls_around,
    locate_blocks,
    memory_events,
)
from lt_modprof.analysis.memory.checkpointing import checkpoint_options
from lt_modprof.analysis.memory.memory_peak import blocks_that_bear_on, find_peak, highest_event
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.trace.metadata import ModelState
from lt_modprof.trace.names import Kind, is_graph_launch

_Column = dict[str, float]  # by module


def with_memory(attribution: Attribution, profile: ProfileData) -> ProfileData:
    metadata = attribution.trace.metadata
    columns: dict[str, _Column] = {}
    if metadata and metadata.peak_memory_bytes:
        profile = replace(profile, peak_memory_bytes=metadata.peak_memory_bytes)
    if state := metadata.state if metadata else None:
        columns |= _state_columns(attribution, state)
        if profile.totals.cpu.backward_ms:
            profile = replace(profile, gradients_estimated=state.gradients_estimated)
        elif state.gradients_estimated:
            del columns["gradient_bytes"]
    events = memory_events(attribution)
    if counted := attribution.steps.counted(events):
        blocks, highest = find_blocks(events), highest_event(counted)
        if not profile.modules:
            blocks = blocks_that_bear_on(highest, blocks)
        locate_blocks(attribution, blocks)
        columns |= _forward_columns(attribution, blocks)
        columns["saved_bytes"] = _saved(attribution, blocks)
        if peak := find_peak(attribution, highest, blocks, state):
            options = checkpoint_options(attribution, counted, blocks, profile.modules)
            profile = replace(profile, memory_peak=replace(peak, checkpointing=options))
    if not columns:
        return profile
    rows = (
        replace(row, **{field: column.get(row.name) for field, column in columns.items()})
        for row in profile.modules
    )
    return replace(profile, modules=tuple(rows))


def _forward_columns(attribution: Attribution, blocks: Sequence[MemoryBlock]) -> dict[str, _Column]:
    allocated = {span.name: 0.0 for span in attribution.of_kind(Kind.MODULE) if span.owner.phase == "forward"}
    held = dict(allocated)
    if allocated:
        for block in blocks:
            for call in forward_calls_around(block.maker):
                size = block.size * attribution.steps.weights[call.step]
                allocated[call.name] += size
                held[call.name] += size if block.freed > call.end else 0
    return {"allocated_bytes": allocated, "held_bytes": held}


def _saved(attribution: Attribution, blocks: Sequence[MemoryBlock]) -> _Column:
    """Like time, it adds up along the calls."""
    by_call: dict[Call | None, float] = defaultdict(float)
    for block in blocks:
        if node := block.saver:
            by_call[node.owner.call] += block.size * attribution.steps.weights[node.step]
    if not by_call.keys() - {None}:  # there was no backward pass, or it retained its graph
        return {}
    # The modules inside compiled code have no range, and the region's one node frees all.
    for span in attribution.of_kind(Kind.MODULE):
        by_call[span.owner.call] += 0.0
    saved: _Column = defaultdict(float)
    for call, size in by_call.items():
        for module in _modules_at_and_above(call):
            saved[module] += size
    # A CUDA graph's memory is allocated once, when it is captured.
    replays = {span.owner.call for span in attribution.launches.named(is_graph_launch)}
    unknown = {module for call in replays for module in _modules_at_and_above(call)}
    return {module: size for module, size in saved.items() if module not in unknown}


def _modules_at_and_above(call: Call | None) -> Iterator[str]:
    while call is not None:
        if not call.recursive:
            yield call.module
        call = call.above


def _state_columns(attribution: Attribution, state: ModelState) -> dict[str, _Column]:
    """It adds up along the tree, so a module that never ran still counts in its parent."""
    infos = {name: info for name, info in attribution.owners.modules.items() if info.in_model}
    fields = ["parameter_bytes", "gradient_bytes", *(["optimizer_bytes"] if state.has_optimizer else [])]
    columns = {field: dict.fromkeys(infos, 0.0) for field in fields}
    for field, column in columns.items():
        for row in state.modules:
            if row.module in column:
                column[row.module] += getattr(row, field)
        for info in reversed(infos.values()):
            if info.parent is not None:
                column[info.parent] += column[info.name]
    return columns
