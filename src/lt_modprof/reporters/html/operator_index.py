"""The operators and kernels behind each module and phase, cut to what a reader will look at."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from lt_modprof.profiles.schema import OperatorRow, ProfileData
from lt_modprof.reporters.html.view import Node, OperatorLine, OperatorList
from lt_modprof.reporters.sections.glossary import explain
from lt_modprof.reporters.sections.operator_tables import fused_modules, operator_title
from lt_modprof.reporters.sections.values import short, told_apart

_OPERATORS_SHOWN = 12
_PARTS_SHOWN = 8
_PART_NAME_LENGTH = 110
_WHOLE_STEP = "step"

_OperatorKey = tuple[str, str, str, str, str, str]  # name, title, phase, shapes, source, fused modules
_Key = TypeVar("_Key")
_Sums = dict[_Key, tuple[float, float, float]]  # calls, CPU ms, GPU ms


def _add(sums: _Sums[_Key], key: _Key, values: tuple[float, float, float]) -> None:
    old = sums.get(key)
    sums[key] = (old[0] + values[0], old[1] + values[1], old[2] + values[2]) if old else values


class _OperatorTotals:
    def __init__(self, rows: Iterable[OperatorRow], groups: Mapping[str | None, str]) -> None:
        self.operators: _Sums[_OperatorKey] = {}
        self.kernels: _Sums[str] = {}
        self.inner: _Sums[str] = {}
        for row in rows:
            fuses = fused_modules(row.fuses, groups) if row.fuses else ""
            title = operator_title(row, arrow="\N{LEFTWARDS ARROW}")
            key = (row.name, title, row.phase, row.shapes or "", row.source or "", fuses)
            _add(self.operators, key, (row.calls, row.cpu_ms, row.cuda_ms or 0.0))
            for sums, parts in ((self.kernels, row.kernels), (self.inner, row.inner)):
                for part in parts:
                    _add(sums, part.name, (part.calls, part.ms, 0.0))

    def include(self, other: "_OperatorTotals") -> None:
        pairs: list[tuple[_Sums[Any], _Sums[Any]]] = [
            (self.operators, other.operators),
            (self.kernels, other.kernels),
            (self.inner, other.inner),
        ]
        for ours, theirs in pairs:
            for key, values in theirs.items():
                _add(ours, key, values)


class OperatorIndex:
    """Collects `View.work` and `View.texts`. Nodes refer to them by position."""

    def __init__(self, profile: ProfileData) -> None:
        self._profile = profile
        self._groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}
        self._texts = {"": 0}
        self._places: dict[tuple[str | None, bool], int | None] = {}
        self.work: list[OperatorList] = []

    @property
    def texts(self) -> list[str]:
        return list(self._texts)

    def by_phase(self) -> dict[str, int]:
        rows: dict[str, list[OperatorRow]] = defaultdict(list)
        for row in self._profile.operators:
            rows["backward" if row.phase == "recompute" else row.phase].append(row)
        tallies = {phase: _OperatorTotals(members, self._groups) for phase, members in rows.items()}
        whole = _OperatorTotals((), self._groups)
        for tally in tallies.values():
            whole.include(tally)
        places = {phase: self._store(tally) for phase, tally in (tallies | {_WHOLE_STEP: whole}).items()}
        return {phase: place for phase, place in places.items() if place is not None}

    def attach(self, tree: list[Node], node_of: Mapping[str, str]) -> list[Node]:
        """`node_of` names the node that each module instance belongs to."""
        rows: dict[str | None, list[OperatorRow]] = defaultdict(list)
        for row in self._profile.operators:
            if row.module is not None and row.module in node_of:
                rows[node_of[row.module]].append(row)
        below: dict[int, _OperatorTotals] = {}
        attached = []
        for index in reversed(range(len(tree))):
            node = tree[index]
            tally = _OperatorTotals(rows[node.name], self._groups)
            own = total = self._once(node.name, False, tally)
            if index in below:
                below[index].include(tally)
                tally = below.pop(index)
                total = self._once(node.name, True, tally)
            if node.parent in below:
                below[node.parent].include(tally)
            else:
                below[node.parent] = tally
            attached.append(replace(node, own_work=own, total_work=total))
        return attached[::-1]

    def _once(self, name: str | None, with_children: bool, tally: _OperatorTotals) -> int | None:
        """A module that is not folded is in both trees."""
        if (name, with_children) not in self._places:
            self._places[name, with_children] = self._store(tally)
        return self._places[name, with_children]

    def _store(self, tally: _OperatorTotals) -> int | None:
        if not tally.operators:
            return None
        on_gpu, sums = self._profile.device == "cuda", tally.operators
        shown: dict[_OperatorKey, None] = {}
        cuts = {}
        # The page can show either device, and their costliest operators differ.
        for device, column in [("cuda", 2), ("cpu", 1)] if on_gpu else [("cpu", 1)]:
            ranked = sorted(sums.items(), key=lambda item: -item[1][column])
            shown |= dict.fromkeys(key for key, _ in ranked[:_OPERATORS_SHOWN])
            if rest := ranked[_OPERATORS_SHOWN:]:
                cuts[device] = (_OPERATORS_SHOWN, len(rest), short(sum(times[column] for _, times in rest)))
        lines = []
        for key in shown:
            name, title, phase, shapes, source, fuses = key
            calls, cpu_ms, cuda_ms = map(short, sums[key])
            texts = tuple(map(self._text, (title, phase, explain(name) or "", shapes, source, fuses)))
            lines.append(OperatorLine(texts, calls, cpu_ms, cuda_ms if on_gpu else None))
        kernels, inner = self._parts(tally.kernels), self._parts(tally.inner)
        self.work.append(OperatorList(operators=lines, cuts=cuts, kernels=kernels, inner=inner))
        return len(self.work) - 1

    def _parts(self, sums: _Sums[str]) -> tuple[tuple[int, float, float, int], ...]:
        largest = heapq.nlargest(_PARTS_SHOWN, sums.items(), key=lambda item: item[1][1])
        cut = told_apart((name for name, _ in largest), _PART_NAME_LENGTH)
        return tuple(
            (self._text(name), short(calls), short(ms), self._text(cut[name]))
            for name, (calls, ms, _) in largest
        )

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))
