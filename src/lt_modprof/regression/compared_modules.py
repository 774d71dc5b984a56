"""The modules of all compared windows as one tree, and which of them a change is best named by."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lt_modprof.profiles.schema import ROOT, ModuleRow, ProfileData
from lt_modprof.regression.ancova import Array
from lt_modprof.regression.changes import MIN_CHANGE, Change, Key

# How much of a change something more specific must hold to be named in its place.
EXPLAINS = 0.6
# Time counts as having moved between a module and its children if the gain and the loss are this close.
MOVED = 0.2


class _Node(NamedTuple):
    name: str
    parent: str | None


class ComparedModules:
    def __init__(self, profiles: Sequence[ProfileData]) -> None:
        self._before = {row.name: row for profile in profiles[:-1] for row in profile.modules}
        self._after = {row.name: row for row in profiles[-1].modules}
        self._rows: dict[str, ModuleRow] = self._after | {
            name: row for name, row in self._before.items() if name not in self._after
        }
        self.names = list(self._rows)  # parents first
        self._instances = [_Node(row.name, row.parent) for row in self._rows.values()]
        groups: dict[str | None, str] = {row.name: row.group for row in self._rows.values()}
        folded = {row.group: groups.get(row.parent) for row in self._rows.values()}
        self._folded = [_Node(*pair) for pair in folded.items()]
        self._members: dict[str, list[str]] = defaultdict(list)
        for row in self._rows.values():
            self._members[row.group].append(row.name)
        self._on_both_sides = self._before.keys() & self._after.keys()
        old, new = map(_compiled_modules, profiles[-2:])
        self._recompiled = {
            row.name
            for row in profiles[-2].modules
            if row.name in self._after and old.get(row.name) != new.get(row.name)
        }
        self._parents = {node.parent for node in (*self._instances, *self._folded)}

    def series(self, self_times: Array) -> tuple[list[Key], Array]:
        """From values by module, phase and column: a row for each instance and group, in each phase."""
        own = dict(zip(self.names, self_times, strict=True))
        groups: dict[str, Array] = {}
        for name, row in self._rows.items():
            groups[row.group] = groups.get(row.group, 0) + own[name]
        found: dict[tuple[str, bool], Array] = {}
        for nodes, times in ((self._folded, groups), (self._instances, own)):
            below: dict[str | None, Array] = {}
            for name, parent in reversed(nodes):
                found[name, False] = total = times[name]
                if name in below:
                    found[name, True] = total = total + below[name]
                below[parent] = below.get(parent, 0) + total
        keys = [Key(name, phase, whole) for name, whole in found for phase in ("forward", "backward", "all")]
        phases = np.array(list(found.values())).reshape(len(found), 2, self_times.shape[2])
        rows = np.concatenate([phases, phases.sum(axis=1, keepdims=True)], axis=1)
        return keys, rows.reshape(len(keys), self_times.shape[2])

    def moved(self, before_ms: Array, after_ms: Array) -> set[str]:
        """Modules, and their groups, whose self time means something else now.

        Compiling a module, or renaming or inlining a child, moves time between a module and its children.
        Then only their sum can be compared.
        """
        change = dict(zip(self.names, after_ms - before_ms, strict=True))
        anchors: dict[str | None, str | None] = {}  # for a module with no counterpart, the nearest with one
        families: dict[str | None, list[str]] = defaultdict(list)
        top = ROOT if ROOT in self._on_both_sides else None
        for name, parent in self._instances:
            if name not in self._on_both_sides or {name, parent} <= self._recompiled:
                # One that lies outside the model was a part of the root before it had a row.
                anchors[name] = anchors.get(parent, parent) if parent is not None or name == ROOT else top
                families[anchors[name]].append(name)
        moved = set()
        for anchor, family in families.items():
            members = family if anchor is None else [anchor, *family]
            gain, loss = (sum(max(sign * change[name], 0) for name in members) for sign in (1, -1))
            if anchor in self._recompiled or min(gain, loss) > MOVED * max(gain, loss):
                moved.update(members)
        return moved | {self._rows[name].group for name in moved}

    def can_name(self, key: Key, moved: set[str]) -> bool:
        """Below a module that is new, gone or reshaped, nothing can be compared."""
        name = key.module or ROOT
        is_whole = key.with_children or name not in self._parents
        if name not in self._rows:  # a group
            kept = self._on_both_sides.intersection(self._members[name])
            return any(self.can_name(key._replace(module=each), moved) for each in kept)
        parent = self._rows[name].parent
        if name in self._on_both_sides:
            return name not in moved or (is_whole and not {name, parent} <= self._recompiled)
        return name not in moved and is_whole and (parent is None or parent in self._on_both_sides)

    def culprits(self, changes: Iterable[Change]) -> list[Change]:
        """Of changes in one direction, those that no other explains better. The largest comes first."""
        by_module: dict[str, list[Change]] = defaultdict(list)
        for change in changes:
            by_module[change.module or ROOT].append(change)
        named = {name: _most_telling(found) for name, found in by_module.items()}
        explained = _explained_by_children(self._instances, named) | _explained_by_children(
            self._folded, named
        )
        members: dict[str, list[str]] = defaultdict(list)
        came_or_went: set[str | None] = set()
        for name, row in self._rows.items():
            if row.parent in came_or_went or (name in named and name not in self._on_both_sides):
                came_or_went.add(name)
                explained.update({row.group} - {name})  # more blocks are not slower blocks
            elif name != row.group and name in named:
                members[row.group].append(name)
        for group, names in members.items():
            if group in named:
                largest = max(_size(named[name]) for name in names)
                explained.update([group] if largest >= EXPLAINS * _size(named[group]) else names)
        return sorted(
            (each for name, each in named.items() if name not in explained), key=_size, reverse=True
        )


def _compiled_modules(profile: ProfileData) -> dict[str, bool]:
    """Those with compiled code, and for each whether the modules inside it have rows of their own."""
    opaque = {region.module for region in profile.opaque_regions}
    return {
        row.name: row.region_forward_ms is not None and row.name not in opaque
        for row in profile.modules
        if row.compiled or row.fused_ms is not None
    }


def _size(change: Change) -> float:
    return abs(change.increase_ms)


def _explained_by_children(tree: Sequence[_Node], named: dict[str, Change]) -> set[str]:
    explained = set()
    below: dict[str | None, float] = defaultdict(float)
    for name, parent in reversed(tree):
        size = below[name]
        if change := named.get(name):
            if change.with_children and size >= EXPLAINS * _size(change):
                explained.add(name)
            size = _size(change) + (0 if change.with_children else size)
        below[parent] += size
    return explained


def _most_telling(changes: list[Change]) -> Change:
    """Of a module's changes: its own time before its children's, and one phase if only one has changed."""
    largest = max(map(_size, changes))
    own = [change for change in changes if not change.with_children]
    if not any(_size(change) >= EXPLAINS * largest for change in own):
        own = [change for change in changes if change.with_children]
    widest = max(own, key=lambda change: (change.quantity == "all", _size(change)))
    # Caches that a slow forward has left cold can slow backward too, by next to nothing.
    least = MIN_CHANGE * _size(widest)
    phases = [change for change in own if change.quantity != "all" and _size(change) >= least]
    return phases[0] if len(phases) == 1 and _size(phases[0]) >= EXPLAINS * _size(widest) else widest
