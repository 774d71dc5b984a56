"""Which modules to checkpoint: the window's allocations, played again without what they keep inside."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import inf

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.memory.allocations import MemoryBlock, forward_calls_around
from lt_modprof.analysis.memory.memory_peak import highest_event
from lt_modprof.profiles.schema import CheckpointOption, ModuleRow
from lt_modprof.trace.names import Kind
from lt_modprof.trace.reader import MemoryEvent, Span

_TRIED = 16  # candidates, so that the time stays linear in the events
_LISTED = 3
_MIN_SHARE_OF_PEAK = 0.05
_Change = tuple[float, int]  # from this time on, so many bytes more


def checkpoint_options(
    attribution: Attribution,
    events: Sequence[MemoryEvent],
    blocks: Sequence[MemoryBlock],
    modules: Sequence[ModuleRow],
) -> tuple[CheckpointOption, ...]:
    """Alternatives, the largest saving first."""
    if not (candidates := _candidates(modules)):
        return ()
    highest = highest_event(events)
    device, peak = highest.device_index, highest.total_allocated
    events = [event for event in events if event.device_index == device]
    changes: dict[str, list[_Change]] = defaultdict(list)
    dropped = Counter[str]()
    for call, (start, end), size in _effects(attribution, [each for each in blocks if each.device == device]):
        changes[call.name] += [(start, size), (end, -size)]
        dropped[call.name] -= size
    options = []
    candidates.sort(key=lambda rows: -sum(dropped[row.name] for row in rows))
    for rows in candidates[:_TRIED]:
        saving = peak - _peak_with(events, sorted(change for row in rows for change in changes[row.name]))
        if saving >= _MIN_SHARE_OF_PEAK * peak:
            groups = tuple(dict.fromkeys(row.group for row in rows))
            added_ms = round(sum(row.times.forward_ms for row in rows), 6)
            options.append(CheckpointOption(groups, rows[0].type, len(rows), saving, added_ms))
    options.sort(key=lambda option: (-option.peak_saving_bytes, option.added_ms))
    listed: list[CheckpointOption] = []
    for option in options:  # one that saves less is of interest only if it costs less
        if not listed or option.added_ms < listed[-1].added_ms:
            listed.append(option)
    return tuple(listed[:_LISTED])


def _candidates(modules: Sequence[ModuleRow]) -> list[list[ModuleRow]]:
    """Each folded module, and all blocks of one class where they differ in size, as in a ResNet."""
    by_group: dict[str, list[ModuleRow]] = defaultdict(list)
    by_type: dict[str, list[ModuleRow]] = defaultdict(list)
    types_above: dict[str | None, frozenset[str]] = {None: frozenset()}
    nesting, parents = {""}, {row.parent for row in modules}
    for row in modules:
        above = types_above.get(row.parent, frozenset())
        types_above[row.name] = above | {row.type}
        if row.type in above:
            nesting.add(row.type)
        if row.parent is not None:
            by_group[row.group].append(row)
            by_type[row.type].append(row)
    classes = [
        rows
        for name, rows in by_type.items()
        if name not in nesting and rows[0].name in parents and len({row.group for row in rows}) > 1
    ]
    return [*by_group.values(), *classes]


def _effects(
    attribution: Attribution, blocks: Sequence[MemoryBlock]
) -> list[tuple[Span, tuple[float, float], int]]:
    """For each call of a module: when checkpointing it would change the memory in use, and by how much."""
    needed: dict[Span, int] = {}  # when its backward begins, and it would run again
    for node in attribution.of_kind(Kind.NODE):
        for call in forward_calls_around(node.forward):
            needed.setdefault(call, node.start)
    survivors: dict[Span, list[MemoryBlock]] = defaultdict(list)
    for block in blocks:
        for call in forward_calls_around(block.maker):
            if block.freed > call.end and call in needed:
                survivors[call].append(block)
    effects: list[tuple[Span, tuple[float, float], int]] = []
    for call, alive in survivors.items():
        output = _output(alive)
        # A checkpoint keeps the input, so nothing is gained on the copy that autocast made of it.
        staying = {output, *(b for b in alive if _operator(b) is _operator(alive[0]) and _is_cast(b))}
        inside = sum(block.size for block in alive if block not in staying and _is_saved_in(block, call))
        effects.append((call, (call.end, needed[call]), -inside))
        if output.saver is None and output.freed < needed[call]:  # the next block would keep it as its input
            effects.append((call, (output.freed, needed[call]), output.size))
    return effects


def _output(alive: Sequence[MemoryBlock]) -> MemoryBlock:
    """The largest block of the last operator. A trace does not say what a module returned."""
    last = _operator(alive[-1])
    return max((block for block in reversed(alive) if _operator(block) is last), key=lambda block: block.size)


def _operator(block: MemoryBlock) -> Span | None:
    return block.maker and (block.maker.operator or block.maker)


def _is_cast(block: MemoryBlock) -> bool:
    span = block.maker
    while span is not None and span.kind is not Kind.MODULE and span.name != "aten::_to_copy":
        span = span.parent
    return span is not None and span.kind is not Kind.MODULE


def _is_saved_in(block: MemoryBlock, call: Span) -> bool:
    forward = block.saver.forward if block.saver else None
    return forward is not None and call.start <= forward.start <= call.end


def _peak_with(events: Sequence[MemoryEvent], changes: Sequence[_Change]) -> int:
    peak = shift = 0
    upcoming = iter(changes)
    time, size = next(upcoming, (inf, 0))
    for event in events:
        while time <= event.start:
            shift += size
            time, size = next(upcoming, (inf, 0))
        if event.size > 0 and event.total_allocated + shift > peak:
            peak = event.total_allocated + shift
    return peak
