"""Module rows as the nodes of one tree, parents first."""

from collections.abc import Mapping, Sequence

from lt_modprof.profiles.labels import is_numbered, typed_label
from lt_modprof.profiles.schema import ModuleRow, Times
from lt_modprof.reporters.html.view import Node, NodeTimes, Split
from lt_modprof.reporters.sections.values import printable


def tree_nodes(rows: Sequence[ModuleRow], measures: Mapping[str, Mapping[str, Times]]) -> list[Node]:
    """`measures` holds, for each measure, the times of the modules that it has."""
    found = []
    places: dict[str | None, int] = {None: -1}
    if sum(row.parent is None for row in rows) > 1:
        found.append(Node(name=None, label="All modules", leaf="All modules", type="", parent=-1, times={}))
        places[None] = 0
    for row in rows:
        places[row.name] = len(found)
        found.append(_node(row, places[row.parent]))
    rank_shares = {row.name: row.rank_share for row in rows}
    for key, times in measures.items():
        _add_times(found, key, times, rank_shares)
    return found


def _node(row: ModuleRow, parent: int) -> Node:
    return Node(
        name=row.name,
        label=printable(typed_label(row.name, row.type)),
        leaf=printable(_leaf(row)),
        type=printable(row.type),
        parent=parent,
        times={},
        group=None if row.group == row.name else row.group,
        instances=row.instances,
        rank_share=row.rank_share,
        compiled=row.compiled,
        fused_ms=row.fused_ms,
        parameters=row.parameters,
        calls=row.calls,
        kernels=row.kernels,
        gpu_idle_ms=row.gpu_idle_ms,
        saved_bytes=row.saved_bytes,
        parameter_bytes=row.parameter_bytes,
        gradient_bytes=row.gradient_bytes,
        optimizer_bytes=row.optimizer_bytes,
        allocated_bytes=row.allocated_bytes,
        held_bytes=row.held_bytes,
        flops=row.flops,
        flops_per_second=row.flops_per_second,
        slowest_rank=row.slowest_rank,
        slowest_rank_ms=row.slowest_rank_ms,
    )


def _leaf(row: ModuleRow) -> str:
    """A number says nothing on its own. `layers.3` does, and so does `3 (Linear)`."""
    name = row.name
    if row.parent and name.startswith(f"{row.parent}."):
        name = name.removeprefix(f"{row.parent}.")
        if is_numbered(name):
            name = f"{row.parent.rpartition('.')[2]}.{name}"
    return typed_label(name, row.type)


def _add_times(
    tree: list[Node], key: str, measured: Mapping[str, Times], rank_shares: Mapping[str, float]
) -> None:
    """Areas are parts of the mean rank's step."""
    areas = [[0.0, 0.0, 0.0] for _ in tree]
    for index in reversed(range(len(tree))):
        node, area = tree[index], areas[index]
        if node.name is None:
            node.times[key] = NodeTimes(Split.of(0, 0, 0), Split.of(*area), Split.of(*area))
        elif times := measured.get(node.name):
            own = (times.self_forward_ms, times.self_backward_ms, times.self_recompute_ms)
            area = [below + ms * rank_shares[node.name] for below, ms in zip(area, own, strict=True)]
            total = Split.of(times.forward_ms, times.backward_ms, times.recompute_ms)
            node.times[key] = NodeTimes(Split.of(*own), total, Split.of(*area))
        if node.parent >= 0:
            areas[node.parent] = [a + b for a, b in zip(areas[node.parent], area, strict=True)]
