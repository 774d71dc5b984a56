"""How much of a block's time may be due to larger inputs than its equals get, as an expert's or a VGG's."""

import re
from collections import defaultdict
from collections.abc import Sequence
from math import inf
from statistics import median

from lt_modprof.profiles.schema import ModuleRow, OperatorRow, ProfileData

_CONVOLUTION = re.compile(r"aten::\w*conv(\dd|_transpose|olution)")
_KERNEL_NUMBER = re.compile(r"_\d+$")  # compiled code has a kernel of its own for each size


class LargerInputs:
    """Operators that the equals run too may be slower for that reason, unless shapes or sizes rule it out."""

    def __init__(self, profile: ProfileData, block: ModuleRow, equals: Sequence[ModuleRow]) -> None:
        self._block, self._equals = block, equals
        self._operators_are_known = bool(profile.operators)  # ranks leave them out of what they share
        block_of: dict[str | None, str] = {row.name: row.name for row in (block, *equals)}
        # By block, and then by the module's name within it.
        self._elements: dict[str, dict[str, float]] = defaultdict(dict)
        for row in profile.modules:
            if row.parent in block_of:
                block_of[row.name] = block_of[row.parent]
            if row.name in block_of and row.input_elements and row.calls:
                top = block_of[row.name]
                self._elements[top][row.name.removeprefix(top)] = row.input_elements / row.calls
        # By block, and then by the operator's name.
        self._operators: dict[str, dict[str, list[OperatorRow]]] = defaultdict(lambda: defaultdict(list))
        for each in profile.operators:
            if each.module in block_of:
                self._operators[block_of[each.module]][_KERNEL_NUMBER.sub("", each.name)].append(each)

    @property
    def are_expected(self) -> bool:
        """Sizes or shapes were recorded, or the blocks are convolutions, which run at several resolutions."""
        own = self._operators[self._block.name]
        has_shapes = any(row.shapes for rows in own.values() for row in rows)
        return has_shapes or bool(self._growths()) or any(map(_CONVOLUTION.match, own))

    def most_added_ms(self, usual_ms: float) -> float:
        """`usual_ms` is what the block would take if it were like its equals."""
        with_shapes = without_shapes = 0.0
        for name, rows in self._operators[self._block.name].items():
            theirs = []
            for equal in self._equals:
                if name in self._operators[equal.name]:
                    theirs.append((equal, self._operators[equal.name][name]))
            if not theirs:
                continue
            per_call = median(sum(row.ms for row in found) / (each.calls or 1.0) for each, found in theirs)
            added_ms = max(sum(row.ms for row in rows) - per_call * (self._block.calls or 1.0), 0.0)
            shapes = {row.shapes for row in rows}
            if None in shapes:
                without_shapes += added_ms
            elif any(shapes != {row.shapes for row in found} for _, found in theirs):
                with_shapes += added_ms
        if not self._operators_are_known:
            without_shapes = inf
        growths = self._growths()
        if not growths:
            return with_shapes + without_shapes
        # Nothing grows faster than attention does. The block's own input may excuse its Python code too.
        inner_ms = usual_ms * (max(*growths.values(), 1.0) ** 2 - 1)
        own_ms = usual_ms * (max(growths.get("", 1.0), 1.0) ** 2 - 1)
        return max(with_shapes + min(without_shapes, inner_ms), own_ms)

    def _growths(self) -> dict[str, float]:
        """Each module's input over that of the same module in the equals, by its name within the block."""
        operators = [row for rows in self._operators[self._block.name].values() for row in rows]
        names = {row.name for row in operators} | {part.name for row in operators for part in row.inner}
        if "aten::nonzero" in names:  # it picks its work by a mask's values
            return {}
        growths = {}
        for name, elements in self._elements[self._block.name].items():
            of_equals = (self._elements[each.name] for each in self._equals)
            theirs = [sizes[name] for sizes in of_equals if name in sizes]
            if theirs:
                growths[name] = elements / median(theirs)
        return growths
